"""Reads config.json, in its older and its newer form, and refuses what monoserve would get wrong."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import asdict

from monoserve.core.errors import StartupError
from monoserve.core.files import read_json
from monoserve.core.settings import Count
from monoserve.models import gemma3, llama, mistral, mixtral, qwen2, qwen3, qwen3_moe
from monoserve.models.layer_state import AttentionSpec
from monoserve.models.quantization import Quantization, read_quantization
from monoserve.models.rope import One, Rope, read_rope
from monoserve.models.variant import RawConfig, Variant, convert, sliding_layers
from monoserve_kernels.fp8 import BLOCK

log = logging.getLogger(__name__)

ARCHITECTURES = {
    "Gemma3ForCausalLM": gemma3.ARCHITECTURE,
    "Gemma3ForConditionalGeneration": gemma3.ARCHITECTURE,
    "LlamaForCausalLM": llama.ARCHITECTURE,
    "MistralForCausalLM": mistral.ARCHITECTURE,
    "MixtralForCausalLM": mixtral.ARCHITECTURE,
    "Qwen2ForCausalLM": qwen2.ARCHITECTURE,
    "Qwen3ForCausalLM": qwen3.ARCHITECTURE,
    "Qwen3MoeForCausalLM": qwen3_moe.ARCHITECTURE,
}
_OUTER_KEYS = {
    *("architectures", "model_type", "dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings"),
    *("quantization_config", "transformers_weights", "is_causal"),
}


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    variant: Variant
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_eps: float
    tied: bool
    rope: Rope
    max_positions: int
    dtype: str | None  # of the checkpoint, if it says
    eos_tokens: frozenset[int]
    quantization: Quantization | None  # of the checkpoint

    @property
    def attention(self) -> tuple[AttentionSpec, ...]:
        """Declares the state of each layer."""
        variant, scale = self.variant, self.variant.attention_scale or self.head_size**-0.5
        full = AttentionSpec(self.num_heads, self.num_kv_heads, self.head_size, scale, self.rope)
        rope = Rope("default", theta, self.max_positions) if (theta := variant.sliding_rope_theta) else self.rope
        sliding = replace(full, rope=rope, window=variant.window)
        return tuple(sliding if layer in variant.sliding_layers else full for layer in range(self.num_layers))


class _DualChunks(msgspec.Struct):
    chunk_size: Count  # up to this length, dual chunk attention is ordinary attention


class _Fields(msgspec.Struct):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    rms_norm_eps: float
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    sliding_window: Annotated[int, msgspec.Meta(ge=0)] | None = None
    tie_word_embeddings: bool = False
    dtype: str | None = None
    eos_token_id: int | list[int] | None = None
    dual_chunk_attention_config: _DualChunks | None = None
    # transformers or vLLM acts on these in any architecture. Only the values that change nothing are served.
    is_causal: bool | None = None
    logit_scale: One | None = None
    attention_chunk_size: None = None
    llama_4_scaling: None = None
    per_layer_config: Annotated[dict[str, Any], msgspec.Meta(max_length=0)] | None = None
    transformers_weights: Literal["model.safetensors", "model.safetensors.index.json"] | None = None

    def __post_init__(self) -> None:
        if self.is_causal is False:
            raise ValueError("is_causal is false, which is for embedding models")


def read_config(folder: Path, overrides: RawConfig) -> ModelConfig:
    return parse_config(read_raw_config(folder), overrides, folder / "config.json")


def read_raw_config(folder: Path) -> RawConfig:
    """config.json, with ModelOpt's hf_quant_config.json as its quantization_config if it has none of its own."""
    raw = read_json(folder / "config.json")
    if not raw.get("quantization_config") and (file := read_json(folder / "hf_quant_config.json", optional=True)):
        raw["quantization_config"] = {"quant_method": "modelopt"} | file
    return raw


def parse_config(raw: RawConfig, overrides: RawConfig, path: Path) -> ModelConfig:
    raw, overrides = _modernize(raw), _modernize(overrides)
    rope = _override_rope(raw["rope_parameters"], overrides["rope_parameters"])
    raw |= overrides

    named = convert(raw.get("architectures") or [], list[str], f"the architectures of {path} are not usable")
    kind = str(raw.get("model_type")).removesuffix("_text").title().replace("_", "")
    architecture = named[0] if named else f"{kind}ForCausalLM"
    if architecture not in ARCHITECTURES:
        raise StartupError(f"{architecture} is not supported; monoserve serves {', '.join(ARCHITECTURES)}")
    defaults = _modernize(ARCHITECTURES[architecture].defaults)
    raw, rope = defaults | raw, defaults["rope_parameters"] | rope
    fields = convert(raw, _Fields, f"{path} is not usable")
    variant = ARCHITECTURES[architecture].variant(raw)
    _check_sliding(raw, variant, architecture, path)
    heads = fields.num_attention_heads
    kv_heads = fields.num_key_value_heads or heads
    head_size = fields.head_dim or fields.hidden_size // heads
    if variant.gate == "silu" and fields.hidden_act not in ("silu", "swish"):
        raise StartupError(f"{path} has hidden_act {fields.hidden_act!r}; only silu is supported")
    if heads % kv_heads or head_size % 8 or not 0 < head_size <= 256:
        raise StartupError(
            f"{path} has {heads} heads of size {head_size} and {kv_heads} KV heads; the heads must be a multiple of "
            "the KV heads, and the size a multiple of 8 up to 256"
        )
    if (mixture := variant.mixture) and (
        mixture.top_k > mixture.experts or (fields.hidden_size | mixture.inner_size) % 8
    ):
        raise StartupError(
            f"{path} has {mixture.top_k} of {mixture.experts} experts of {fields.hidden_size} by {mixture.inner_size}; "
            "a token cannot take more than there are, and both sizes must be multiples of 8"
        )

    if "rope_theta" not in rope:  # Llama 2's configs predate the key
        log.warning("%s gives no rope_theta, so 10000 is used, as transformers does", path)
    length = "original_max_position_embeddings"  # as in transformers, one at the top level wins
    rope[length] = raw.get(length) or rope.get(length) or fields.max_position_embeddings
    rope = {"rope_type": "default", "rope_theta": 10000} | rope
    rope_config = read_rope(rope, f"the rope settings of {path} are not supported")
    eos, declared = fields.eos_token_id, fields.max_position_embeddings
    max_positions = declared if variant.length_is_scaled else rope_config.max_positions(declared)
    if chunks := fields.dual_chunk_attention_config:
        max_positions = min(max_positions, chunks.chunk_size)
    return ModelConfig(
        architecture=architecture,
        variant=variant,
        vocab_size=fields.vocab_size,
        hidden_size=fields.hidden_size,
        mlp_size=fields.intermediate_size,
        num_layers=fields.num_hidden_layers,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=head_size,
        norm_eps=fields.rms_norm_eps,
        tied=fields.tie_word_embeddings,
        rope=rope_config,
        max_positions=max_positions,
        dtype=fields.dtype,
        eos_tokens=frozenset([eos] if isinstance(eos, int) else eos or []),
        quantization=read_quantization(raw.get("quantization_config")),
    )


def arithmetic_of(config: ModelConfig) -> dict[str, Any]:
    """All of it that decides what given weights compute."""
    harmless = {"variant", "rope", "dtype", "eos_tokens", "max_positions", "quantization"}
    if config.rope.rope_type not in ("llama3", "yarn"):
        harmless.add("original_max_position_embeddings")
    if config.rope.rope_type == "dynamic":  # that is where the scaling begins
        harmless.remove("max_positions")
    values = vars(config) | vars(config.variant) | asdict(config.rope)
    return {name: value for name, value in values.items() if name not in harmless}


def check_same_model(served: ModelConfig, other: ModelConfig) -> None:
    """Weights can have the right shapes and still be meant for other arithmetic, such as another rope_theta."""
    theirs = arithmetic_of(other)
    for name, value in arithmetic_of(served).items():
        if (given := theirs.get(name)) != value:
            raise StartupError(f"the checkpoint's config.json gives {name} {given}, and the served one {value}")
    if new_ends := sorted(token for token in other.eos_tokens - served.eos_tokens if 0 <= token < other.vocab_size):
        raise StartupError(f"the checkpoint's config.json has the eos_token_id {new_ends[0]}, which ends no reply here")
    # An update's blocks are told from the shape of its scales, and only these sizes are tried.
    known_blocks = (None, (BLOCK, BLOCK), served.quantization and served.quantization.block)
    if other.quantization and (block := other.quantization.block) not in known_blocks:
        raise StartupError(f"the checkpoint's FP8 is in blocks of {block}, and the served model's is not")


def _check_sliding(raw: RawConfig, variant: Variant, architecture: str, path: Path) -> None:
    """Refuses a config that describes the sliding layers in a way that its architecture did not take up."""
    named = sliding_layers(raw, variant.sliding_layers.__contains__)
    if named != variant.sliding_layers:
        raise StartupError(
            f"the layer_types of {path} have the layers {list(named)} slide, but in {architecture} with these "
            f"sliding_window settings, {list(variant.sliding_layers) or 'none'} do; correct either with --hf-overrides"
        )
    if named and raw.get("rope_local_base_freq") and not variant.sliding_rope_theta:
        raise StartupError(
            f"{path} gives the sliding layers a rope of their own, in rope_parameters or as rope_local_base_freq, "
            f"which {architecture} does not have"
        )


def _modernize(config: RawConfig) -> RawConfig:
    """The newer form, so that an override in either form replaces a value in either form."""
    config = _flatten(config)
    if dtype := config.pop("torch_dtype", None):
        config["dtype"] = config.get("dtype") or dtype
    rope = {key: config.pop(key, None) for key in ("rope_theta", "partial_rotary_factor")}
    for key in ("rope_parameters", "rope_scaling"):
        given = convert(config.get(key) or {}, dict[str, Any], f"{key} is not usable")
        rope |= given
        if kind := given.get("rope_type") or given.get("type"):
            rope["rope_type"] = kind
        elif key in config and (not given or "factor" in given):  # null switches scaling off; a factor needs a kind
            rope.setdefault("rope_type", "missing" if given else "default")
    return config | {"rope_parameters": {key: value for key, value in rope.items() if value is not None}}


def _flatten(config: RawConfig) -> RawConfig:
    """A model with images nests its text model's values, and one that slides may have a rope for each kind of layer."""
    text = convert(config.get("text_config") or {}, dict[str, Any], "text_config is not usable")
    if text and config.get("model_type") == "gemma3":  # as in transformers, its text model sees no other outer key
        config = {key: value for key, value in config.items() if key in _OUTER_KEYS}
    config = text | {key: value for key, value in config.items() if value is not None or key not in text}
    ropes = config.get("rope_parameters")
    if isinstance(ropes, dict) and ropes.keys() & {"full_attention", "sliding_attention"}:
        sliding = convert(ropes.get("sliding_attention") or {}, dict[str, Any], "rope_parameters is not usable")
        kind = sliding.get("rope_type") or sliding.get("type") or "default"
        if kind != "default" or sliding.get("partial_rotary_factor") not in (None, 1):
            raise StartupError("rope scaling or a partial_rotary_factor in the sliding layers is not supported")
        config["rope_parameters"] = ropes.get("full_attention")
        config |= {"rope_local_base_freq": sliding["rope_theta"]} if "rope_theta" in sliding else {}
    return config


def _override_rope(rope: RawConfig, overrides: RawConfig) -> RawConfig:
    """An override that names a kind replaces the whole scaling, and any other changes single values."""
    if overrides.get("rope_type") == "missing" and rope.get("rope_type", "default") != "default":
        return rope | overrides | {"rope_type": rope["rope_type"]}
    if "rope_type" in overrides:
        return {key: value for key, value in rope.items() if key in ("rope_theta", "partial_rotary_factor")} | overrides
    return rope | overrides
