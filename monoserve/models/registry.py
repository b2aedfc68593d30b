"""Finds a checkpoint's family, has it read config.json, and refuses what monoserve would compute wrongly."""

import logging
import pkgutil
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from monoserve.core.errors import StartupError
from monoserve.core.settings import Count
from monoserve.models import families
from monoserve.models.config import ModelConfig
from monoserve.models.decoder import Decoder
from monoserve.models.family import Family, read_sliding_layers
from monoserve.models.layer_state import AttentionSpec
from monoserve.models.linear import Builder
from monoserve.models.quantization_config import read_quantization
from monoserve.models.raw_config import RawConfig, apply_overrides, convert, read_raw_config
from monoserve.models.rope import One, Rope, read_rope
from monoserve.models.share import WHOLE, Share
from monoserve.models.weights import Weights

log = logging.getLogger(__name__)

_MROPE_KEYS = ("mrope_section", "mrope_interleaved")

# Joins the table of that name in every file of `families/`, so a new family needs no entry here.
ARCHITECTURES: dict[str, Callable[[RawConfig, Path], Family]] = {
    architecture: read
    for module in pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    for architecture, read in import_module(module.name).ARCHITECTURES.items()
}


class _DualChunks(Struct):
    chunk_size: Count  # up to this length, dual chunk attention is ordinary attention


class _Common(Struct):
    """The keys that mean the same in every family that has no field for them."""

    dtype: str | None = None
    eos_token_id: int | list[int] | None = None
    hidden_act: str = "silu"
    dual_chunk_attention_config: _DualChunks | None = None
    # transformers or vLLM acts on these in any architecture. Only the values that change nothing are served.
    is_causal: bool | None = None
    logit_scale: One | None = None
    attention_chunk_size: None = None
    llama_4_scaling: None = None
    per_layer_config: Annotated[dict[str, Any], Meta(max_length=0)] | None = None
    transformers_weights: Literal["model.safetensors", "model.safetensors.index.json"] | None = None

    def __post_init__(self) -> None:
        if self.is_causal is False:
            raise ValueError("is_causal is false, which is for embedding models")


def build_model(config: ModelConfig, weights: Weights, share: Share = WHOLE) -> Decoder:
    """Declares the model's tensors in `weights`, without reading them, and returns the rank's share of the model."""
    assert isinstance(config.family, Family)
    return config.family.model(Builder(config, weights, share)).stage(share.layers(config.num_layers))


def read_config(folder: Path, overrides: RawConfig) -> ModelConfig:
    return parse_config(read_raw_config(folder), overrides, folder / "config.json")


def parse_config(raw: RawConfig, overrides: RawConfig, path: Path) -> ModelConfig:
    raw = apply_overrides(raw, overrides)
    architecture = _find_architecture(raw, path)
    # A family that has M-RoPE supplies a default section. In any other, these keys change nothing.
    plain = {key: value for key, value in raw["rope_parameters"].items() if key not in _MROPE_KEYS}
    family = ARCHITECTURES[architecture](raw | {"rope_parameters": plain}, path)
    rest = {key: value for key, value in raw.items() if key not in family.__struct_fields__}
    common = convert(rest, _Common, f"{path} is not usable")
    rope = _read_rope(raw, family, path)
    max_positions, eos = family.max_positions(rope), common.eos_token_id
    if chunks := common.dual_chunk_attention_config:
        max_positions = min(max_positions, chunks.chunk_size)
    config = ModelConfig(
        architecture=architecture,
        vocab_size=family.vocab_size,
        hidden_size=family.hidden_size,
        norm_eps=family.rms_norm_eps,
        tied=family.tie_word_embeddings,
        attention=tuple(family.attention_specs(rope)),
        delta_net=family.delta_net_spec(),
        feed_forward=tuple(family.feed_forward_specs()),
        options=family.options(),
        max_positions=max_positions,
        dtype=common.dtype,
        overflows_float16=family.overflows_float16,
        eos_tokens=frozenset([eos] if isinstance(eos, int) else eos or []),
        quantization=read_quantization(raw.get("quantization_config")),
        family=family,
    )
    if not config.delta_net and not any(spec.chunked for spec in config.attention):  # else the family has checked
        _check_sliding(raw, family, config, path)
    _check_heads(config.attention, path)
    _check_feed_forward(config, common.hidden_act, path)
    return config


def _find_architecture(raw: RawConfig, path: Path) -> str:
    named = convert(raw.get("architectures") or [], list[str], f"the architectures of {path} are not usable")
    if not named and not raw.get("model_type"):
        raise StartupError(f"{path} has no architectures or model_type; monoserve reads the format of transformers")
    kind = str(raw.get("model_type")).removesuffix("_text").title().replace("_", "")
    by_type = (name for name in ARCHITECTURES if name.replace("_", "") == f"{kind}ForCausalLM")
    architecture = named[0] if named else next(by_type, f"{kind}ForCausalLM")
    if architecture not in ARCHITECTURES:
        raise StartupError(f"{architecture} is not supported; monoserve serves {', '.join(ARCHITECTURES)}")
    return architecture


def _read_rope(raw: RawConfig, family: Family, path: Path) -> Rope:
    given, length = family.rope_parameters, "original_max_position_embeddings"
    if "mrope_section" in given:
        given = given | {key: value for key, value in raw["rope_parameters"].items() if key in _MROPE_KEYS}
    if "rope_theta" not in given and not family.default_rope_theta:  # Llama 2's configs predate the key
        log.warning("%s gives no rope_theta, so 10000 is used, as transformers does", path)
    defaults = {"rope_type": "default", "rope_theta": family.default_rope_theta or 10000}
    defaults["partial_rotary_factor"] = family.default_partial_rotary_factor or 1
    original = raw.get(length) or given.get(length) or family.max_position_embeddings  # in transformers' order
    rope = read_rope(defaults | given | {length: original}, problem := f"the rope settings of {path} are not supported")
    if rope.partial_rotary_factor != 1 and not family.default_partial_rotary_factor:
        raise StartupError(f"{problem}: this architecture rotates whole heads, so its partial_rotary_factor must be 1")
    return rope


def _check_sliding(raw: RawConfig, family: Family, config: ModelConfig, path: Path) -> None:
    """Refuses settings for sliding layers that the family has not applied."""
    sliding = [layer for layer, spec in enumerate(config.attention) if spec.window]
    named = read_sliding_layers(raw.get("layer_types"), config.num_layers, sliding.__contains__)
    if named != sliding:
        raise StartupError(
            f"the layer_types of {path} have the layers {named} slide, but in {config.architecture} with these "
            f"sliding_window settings, {sliding or 'none'} do; correct either with --hf-overrides"
        )
    if named and raw.get("rope_local_base_freq") and not hasattr(family, "rope_local_base_freq"):
        raise StartupError(
            f"{path} gives the sliding layers a rope of their own, in rope_parameters or as rope_local_base_freq, "
            f"which {config.architecture} does not have"
        )


def _check_heads(specs: Sequence[AttentionSpec], path: Path) -> None:
    for spec in specs:
        if spec.heads % spec.kv_heads or spec.head_size % 8 or not 0 < spec.head_size <= 512:
            raise StartupError(
                f"{path} has {spec.heads} heads of size {spec.head_size} and {spec.kv_heads} KV heads; the heads must "
                "be a multiple of the KV heads, and the size a multiple of 8 up to 512"
            )
        if (rotated := spec.rope.rotated(spec.head_size)) % 2 or not rotated:
            raise StartupError(
                f"the partial_rotary_factor of {path} rotates {rotated} of a head's {spec.head_size} elements, which "
                "must be a positive, even number"
            )


def _check_feed_forward(config: ModelConfig, hidden_act: str, path: Path) -> None:
    if any(spec.gate == "silu" for spec in config.feed_forward) and hidden_act not in ("silu", "swish"):
        raise StartupError(f"{path} has hidden_act {hidden_act!r}; only silu is supported")
    mixture = config.mixture
    if mixture and (mixture.top_k > mixture.experts or (config.hidden_size | mixture.inner_size) % 8):
        raise StartupError(
            f"{path} has {mixture.top_k} of {mixture.experts} experts of {config.hidden_size} by {mixture.inner_size}; "
            "a token cannot take more than there are, and both sizes must be multiples of 8"
        )
