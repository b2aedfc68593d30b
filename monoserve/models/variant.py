"""How an architecture departs from the plain decoder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from monoserve.core.errors import StartupError
from monoserve_kernels.products.projection import Gate

RawConfig = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class Mixture:
    """Experts in the place of the MLP."""

    experts: int
    top_k: int
    inner_size: int
    renormalize: bool  # the shares of a token's experts add up to one
    layers: tuple[int, ...]
    module: str = "mlp"  # these two as the checkpoint names them
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Variant:
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    gate: Gate = "silu"
    norm_offset: float = 0.0  # added to the weight of every norm
    output_norms: bool = False  # attention's and the MLP's results are normalised before they are added
    embedding_scale: float | None = None
    attention_scale: float | None = None  # None is one over the root of the head size
    window: int | None = None  # the tokens that one sees in a sliding layer, itself included
    sliding_layers: tuple[int, ...] = ()
    sliding_rope_theta: float | None = None  # if those layers have a rope of their own, which is never scaled
    mixture: Mixture | None = None
    length_is_scaled: bool = False  # max_position_embeddings already counts the rope's scaling
    overflows_float16: bool = False


@dataclass(frozen=True)
class Architecture:
    variant: Callable[[RawConfig], Variant]
    defaults: RawConfig  # for what config.json may leave out


def convert(value: Any, kind: type[T], problem: str = "config.json is not usable") -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{problem}: {error}") from None


def sliding_layers(config: RawConfig, otherwise: Callable[[int], bool]) -> tuple[int, ...]:
    """By `layer_types`, which older configs lack."""
    layers = range(config["num_hidden_layers"])
    if not (kinds := config.get("layer_types")):
        return tuple(filter(otherwise, layers))
    kinds = convert(kinds, list[str], "layer_types is not usable")
    known = {"full_attention", "sliding_attention", "attention"}  # the last is an older name for the first
    if len(kinds) < len(layers) or set(kinds) - known:
        raise StartupError("layer_types must say full_attention or sliding_attention for each layer")
    return tuple(layer for layer in layers if kinds[layer] == "sliding_attention")
