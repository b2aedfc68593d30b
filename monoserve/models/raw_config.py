"""Reads config.json as a dict, rewrites its older forms into the newest, and applies --hf-overrides."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from monoserve.core.errors import StartupError
from monoserve.core.files import read_json

RawConfig = dict[str, Any]
T = TypeVar("T")

# The keys outside `text_config` that apply to the text model.
_OUTER_KEYS = {
    *("architectures", "model_type", "dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings"),
    *("quantization_config", "transformers_weights", "is_causal"),
}
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_OLD_AWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


def convert(value: Any, kind: type[T], problem: str = "config.json is not usable") -> T:
    """Converts `value` to `kind`, or stops start-up with `problem` and the field at fault."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{problem}: {error}") from None


def read_raw_config(folder: Path) -> RawConfig:
    """Returns config.json. If it has no quantization_config, a file of the quantisation tool's may supply one."""
    raw = read_json(folder / "config.json")
    given = raw.get("quantization_config")
    is_mixed = isinstance(given, dict) and given.get("quant_algo") == "MIXED_PRECISION"
    if given and not (is_mixed and "quantized_layers" not in given):  # some releases of ModelOpt leave that key out
        return raw
    for name, method in _QUANTIZATION_FILES.items():
        if file := read_json(folder / name, optional=True):
            settings = {_OLD_AWQ_KEYS.get(key, key): value for key, value in file.items()}
            return raw | {"quantization_config": {"quant_method": method} | settings}
    return raw


def apply_overrides(raw: RawConfig, overrides: RawConfig) -> RawConfig:
    """Returns one flat config in the newest form. Either argument may be in an older form."""
    raw, overrides = _modernize(raw), _modernize(overrides)
    rope = _override_rope(raw["rope_parameters"], overrides["rope_parameters"])
    return raw | overrides | {"rope_parameters": rope}


def apply_nested_overrides(raw: RawConfig, overrides: RawConfig) -> RawConfig:
    """Returns the config in its own form. An override of `vision_config` replaces only the keys that it names."""
    own, given = raw.get("vision_config"), overrides.get("vision_config")
    merged = {"vision_config": own | given} if isinstance(own, dict) and isinstance(given, dict) else {}
    return raw | overrides | merged


def with_rope_defaults(raw: RawConfig, **defaults: object) -> RawConfig:
    """Fills in the keys that `rope_parameters` lacks, in a config that `apply_overrides` has returned."""
    return raw | {"rope_parameters": defaults | raw["rope_parameters"]}


def _modernize(config: RawConfig) -> RawConfig:
    """Renames `torch_dtype` to `dtype`, and gathers all rope settings in `rope_parameters`."""
    config = _separate_sliding_rope(_lift_text_config(config))
    if dtype := config.pop("torch_dtype", None):
        config["dtype"] = config.get("dtype") or dtype
    rope = {key: config.pop(key, None) for key in ("rope_theta", "partial_rotary_factor")}
    for key in ("rope_parameters", "rope_scaling"):
        given = convert(config.get(key) or {}, dict[str, Any], f"{key} is not usable")
        rope |= given
        if kind := given.get("rope_type") or given.get("type"):
            rope["rope_type"] = kind
        elif key in config and (not given or "factor" in given):  # null switches scaling off; a factor needs a type
            rope.setdefault("rope_type", "missing" if given else "default")
    return config | {"rope_parameters": {key: value for key, value in rope.items() if value is not None}}


def _lift_text_config(config: RawConfig) -> RawConfig:
    """Moves a multimodal model's `text_config` to the top level, where its `model_type` becomes `text_model_type`."""
    text = convert(config.get("text_config") or {}, dict[str, Any], "text_config is not usable")
    if text and config.get("model_type") not in (None, text.get("model_type")):
        config = {key: value for key, value in config.items() if key in _OUTER_KEYS}  # as in transformers
    if "model_type" in text:
        text = text | {"text_model_type": text["model_type"]}
    return text | {key: value for key, value in config.items() if value is not None or key not in text}


def _separate_sliding_rope(config: RawConfig) -> RawConfig:
    """Splits `rope_parameters` given by layer type into the full layers' parameters and `rope_local_base_freq`."""
    ropes = config.get("rope_parameters")
    if not isinstance(ropes, dict) or not ropes.keys() & {"full_attention", "sliding_attention"}:
        return config
    sliding = convert(ropes.get("sliding_attention") or {}, dict[str, Any], "rope_parameters is not usable")
    kind = sliding.get("rope_type") or sliding.get("type") or "default"
    if kind != "default" or sliding.get("partial_rotary_factor") not in (None, 1):
        raise StartupError("rope scaling or a partial_rotary_factor in the sliding layers is not supported")
    local = {"rope_local_base_freq": sliding["rope_theta"]} if "rope_theta" in sliding else {}
    return config | local | {"rope_parameters": ropes.get("full_attention")}


def _override_rope(rope: RawConfig, overrides: RawConfig) -> RawConfig:
    """Replaces the whole scaling if the override names a rope type, and otherwise replaces single values."""
    if overrides.get("rope_type") == "missing" and rope.get("rope_type", "default") != "default":
        return rope | overrides | {"rope_type": rope["rope_type"]}
    if "rope_type" in overrides:
        return {key: value for key, value in rope.items() if key in _BESIDE_SCALING} | overrides
    return rope | overrides
