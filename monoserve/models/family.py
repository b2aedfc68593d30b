"""The base class of the files in `families/`. A family reads its keys of config.json, and builds its layers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args, get_type_hints

from msgspec import Meta, Struct, structs

from monoserve.core.errors import StartupError
from monoserve.core.settings import Count
from monoserve.models.decoder import Decoder, Layer
from monoserve.models.feed_forward import FeedForwardSpec
from monoserve.models.layer_state import AttentionSpec, DeltaNetSpec
from monoserve.models.layers import Embedding, LMHead
from monoserve.models.linear import Builder
from monoserve.models.raw_config import RawConfig, convert
from monoserve.models.rope import Rope

T = TypeVar("T")
_IN_SPECS = object()

# Marks a field that only the methods that return specs read. Two checkpoints are then compared by those specs in place
# of the field, so they may spell one layout in different ways.
InSpecs = Annotated[T, _IN_SPECS]
Window = Annotated[int, Meta(ge=0)] | None  # 0 and None both mean that there is no window


class Family(Struct, frozen=True, kw_only=True):
    """Each field is a key of config.json. A subclass adds the keys of its own, and may give these ones defaults.

    Every field that a subclass adds must match in a weight update and in a NIXL peer.
    """

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    rms_norm_eps: float
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    tie_word_embeddings: bool = False
    rope_parameters: RawConfig = {}
    sliding_window: Window = None
    layer_types: Any = None  # `read_sliding_layers` checks it

    default_rope_theta: ClassVar[float | None] = None
    default_partial_rotary_factor: ClassVar[float | None] = None  # None if the family rotates whole heads alone
    overflows_float16: ClassVar[bool] = False

    @classmethod
    def read(cls, raw: RawConfig, path: Path) -> Self:
        """Converts the config. Override this to rename keys, or to refuse what the family does not compute."""
        nulls = {field.name for field in structs.fields(cls) if field.default is False and not raw.get(field.name)}
        return convert({key: value for key, value in raw.items() if key not in nulls}, cls, f"{path} is not usable")

    def sliding_layers(self) -> Sequence[int]:
        """Returns the layers whose attention sees only the last `sliding_window` tokens."""
        return ()

    def attention_specs(self, rope: Rope) -> list[AttentionSpec]:
        heads, sliding = self.num_attention_heads, self.sliding_layers()
        kv_heads, size = self.num_key_value_heads or heads, self.head_dim or self.hidden_size // heads
        windows = [self.sliding_window if layer in sliding else None for layer in range(self.num_hidden_layers)]
        return [AttentionSpec(heads, kv_heads, size, max(size, 1) ** -0.5, rope, window) for window in windows]

    def delta_net_spec(self) -> DeltaNetSpec | None:
        return None

    def feed_forward_specs(self) -> list[FeedForwardSpec]:
        return [FeedForwardSpec(self.intermediate_size)] * self.num_hidden_layers

    def max_positions(self, rope: Rope) -> int:
        return rope.max_positions(self.max_position_embeddings)

    def model(self, build: Builder) -> Decoder:
        """Declares all weights. Override this if the embedding or the head is not the usual one."""
        embedding, layers = Embedding(build), self.layers(build)
        return Decoder(embedding, layers, LMHead(build, embedding, build.norm("model.norm")), build.linears)

    def layers(self, build: Builder) -> list[Layer]:
        layers, held = [], build.share.layers(self.num_hidden_layers)
        for index in range(self.num_hidden_layers):
            with build.weights.only_if(index in held):
                layers.append(self.layer(build, f"model.layers.{index}", index))
        return layers

    def layer(self, build: Builder, name: str, index: int) -> Layer:
        """Declares one layer, whose tensors' names start with `name`."""
        raise NotImplementedError

    def options(self) -> dict[str, object]:
        """Returns the fields that the subclass adds, except those marked `InSpecs`."""
        hints = get_type_hints(type(self), include_extras=True)
        added = [name for name in self.__struct_fields__ if name not in Family.__struct_fields__]
        return {name: getattr(self, name) for name in added if _IN_SPECS not in get_args(hints[name])}


def read_sliding_layers(layer_types: object, num_layers: int, otherwise: Callable[[int], bool]) -> list[int]:
    """Returns the layers that `layer_types` says slide. For older configs, which lack the key, `otherwise` decides."""
    if not layer_types:
        return list(filter(otherwise, range(num_layers)))
    kinds = convert(layer_types, list[str], "layer_types is not usable")
    known = {"full_attention", "sliding_attention", "attention"}  # the last is an older name for the first
    if len(kinds) < num_layers or set(kinds) - known:
        raise StartupError("layer_types must say full_attention or sliding_attention for each layer")
    return [layer for layer in range(num_layers) if kinds[layer] == "sliding_attention"]
