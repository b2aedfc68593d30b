"""What a model declares about each layer's state. The runner derives the cache groups from it."""

from dataclasses import dataclass

import torch

from monoserve.models.rope import Rope
from monoserve_kernels.attention.form import HeadForm
from monoserve_kernels.delta_net.layout import DeltaShape


@dataclass(frozen=True)
class AttentionSpec:
    """Describes one attention layer: the KV that it keeps, and how it reads that KV."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rope: Rope
    window: int | None = None  # how many tokens a query sees, itself included; None for all
    chunked: bool = False  # the windows do not slide: a query sees back to the last multiple of `window`
    rotates: bool = True  # False for a layer without rope
    adjacent_pairs: bool = False  # rope pairs each even element with the next, and not the two halves of a head
    gated: bool = False  # q_proj follows each query head with a gate, whose sigmoid multiplies that head's result
    norms_values: bool = False  # by an RMS norm without a weight
    keys_as_values: bool = False  # there is no v_proj: the values are k_proj's result, before its norm and rope
    kv_from: int | None = None  # the earlier layer whose KV this one reads, if it has none of its own
    sees_images_whole: bool = False  # an image's tokens also attend to its later ones, so no chunk may end inside it

    @property
    def form(self) -> HeadForm:
        return HeadForm(
            query_step=1 + self.gated,
            kv_parts=0 if self.kv_from is not None else 1 if self.keys_as_values else 2,
            pairs=self.rope.rotated(self.head_size) // 2,
            distance=1 if self.adjacent_pairs else self.rope.span(self.head_size) // 2,
            norms_values=self.norms_values,
        )

    @property
    def qkv_size(self) -> int:
        """The outputs of the projection before attention."""
        return (self.form.query_step * self.heads + self.form.kv_parts * self.kv_heads) * self.head_size


@dataclass(frozen=True)
class DeltaNetSpec:
    """Describes all gated delta net layers of a model. Each keeps a matrix for each value head, in place of KV."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def convolved_width(self) -> int:
        """The width of the queries, the keys and the values together."""
        return 2 * self.key_heads * self.key_size + self.value_width

    @property
    def projected_width(self) -> int:
        """The width of those, the output gate, and each head's rates of learning and of decay."""
        return self.convolved_width + self.value_width + 2 * self.value_heads

    def shape(self, dtype: torch.dtype, max_depth: int = 0) -> DeltaShape:
        return DeltaShape(self.key_heads, self.value_heads, self.key_size, self.value_size, dtype, max_depth)
