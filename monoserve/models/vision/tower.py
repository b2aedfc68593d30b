"""What all towers have in common: their settings, the order of their patches, and their parts.

A tower has a row for each patch. The patches that become one token lie in consecutive rows, which attention does not
notice, and which turns every merger, pixel shuffle and pooling into a view of the rows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from msgspec import Meta, Struct
from numpy.typing import NDArray
from torch import Tensor

from monoserve.core.images import ImageShape
from monoserve.core.settings import Count
from monoserve.models.rope import Positive
from monoserve.models.vision.layers import Activations, Linear, Store
from monoserve_kernels.vision.embed import sum_rows
from monoserve_kernels.vision.patches import PatchForm, cut_patches

Indices = NDArray[np.int64]
Terms = list[tuple[Indices, NDArray[np.float32] | float]]  # rows of a table, and the share of each
Width = Annotated[int, Meta(ge=8, multiple_of=8)]  # so that every row starts on 16 bytes

# The columns of the patch table. It is int32, and the positions and shares are the bits of float32 values.
SOURCES, POSITIONS, INDICES, SHARES, COLUMNS = 0, 2, 4, 8, 12


class AxialRope(Struct, frozen=True):
    """Half of a head's pairs turn with each of a patch's two coordinates."""

    rope_type: Literal["default", "axial"] = "default"
    rope_theta: Positive | None = None


class Patches(NamedTuple):
    pixels: Tensor  # the bytes of all images
    table: Tensor  # [rows, COLUMNS]

    @property
    def positions(self) -> Tensor:
        return self.table[:, POSITIONS:INDICES].view(torch.float32)

    def cut(self, form: PatchForm, state: Activations) -> Tensor:
        """Returns the normalised patches, in the scratch memory."""
        [out] = state.take(form.width)
        cut_patches(self.pixels, self.table[:, SOURCES:POSITIONS], form, out)
        return out

    def look_up(self, embeddings: Tensor, terms: int, out: Tensor) -> Tensor:
        """Writes each patch's position embedding, which is the sum of that many terms."""
        indices, shares = self.table[:, INDICES:SHARES], self.table[:, SHARES:].view(torch.float32)
        sum_rows(embeddings.flatten(0, -2), indices[:, :terms], shares[:, :terms], out)
        return out


@dataclass(frozen=True)
class PatchEmbedding:
    """x = projection(patch) + the patch's position embedding."""

    form: PatchForm
    projection: Linear
    positions: Tensor
    terms: int = 1

    def __call__(self, patches: Patches, state: Activations) -> None:
        self.projection(patches.cut(self.form, state), state.branch)
        patches.look_up(self.positions, self.terms, state.residual)


class Output(NamedTuple):
    """Projects the hidden state after a block to [tokens, text width]. It may change that state if none follows."""

    block: int
    project: Callable[[Activations], Tensor]


@dataclass(frozen=True)
class Tower:
    spec: "TowerSpec"
    dtype: torch.dtype
    embed: Callable[[Patches, Activations], None]
    blocks: Sequence[Callable[[Activations], None]]
    outputs: Sequence[Output]  # the embeddings of the tokens, and then DeepStack's additions
    scratch_width: int  # the most that any part takes of the scratch memory, for each row


class TowerSpec(Struct, frozen=True, kw_only=True):
    """A checkpoint's `vision_config`. Each subclass has the keys and defaults of its class in transformers."""

    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Count
    num_attention_heads: Count
    patch_size: Count
    text_width: Width  # the decoder's hidden size
    num_channels: Literal[3] = 3

    has_class_token: ClassVar[bool] = False  # it follows a tile's patches, and fills the rows of one more token

    def __post_init__(self) -> None:
        if self.head_size % 8 or self.head_size > 128:
            raise ValueError(f"its heads have the size {self.head_size}, which must be a multiple of 8 up to 128")

    def build(self, weights: Store, mean: Sequence[float], std: Sequence[float]) -> Tower:
        """Declares the weights. The tower's input is (byte / 255 - mean) / std, for each channel."""
        raise NotImplementedError

    @property
    def merge(self) -> int:
        """A token stands for this many patches squared."""
        raise NotImplementedError

    def position_terms(self, y: Indices, x: Indices, height: int, width: int) -> Terms:
        """Returns what the position embeddings are sums of. `y` is a column, `x` a row, and all count patches."""
        return [(y * width + x, 1.0)]

    def rope_positions(self, y: Indices, x: Indices) -> tuple[Indices, Indices]:
        """Returns the positions by which the first half of a head's pairs turn, and those for the second half."""
        return y, x

    @property
    def rope_base(self) -> float | None:
        """None if the tower has no rope."""
        return None

    @property
    def tile_size(self) -> int | None:
        """The side of a tile in pixels, if the tower takes no other."""
        return None

    @property
    def longest_side(self) -> float:
        """The most pixels along a side that the tower has positions for."""
        return math.inf

    @property
    def num_blocks(self) -> int:
        return self.num_hidden_layers

    @property
    def outputs(self) -> int:
        return 1

    @property
    def head_size(self) -> int:
        size, rest = divmod(self.hidden_size, self.num_attention_heads)
        if rest:
            raise ValueError("its hidden_size must be a multiple of its number of heads")
        return size

    @property
    def patch_side(self) -> int:
        """The side in pixels of what a row stands for."""
        return self.patch_size

    @property
    def block_weights(self) -> int:
        return self.hidden_size * (4 * self.hidden_size + 2 * self.intermediate_size)

    def token_grid(self, shape: ImageShape) -> tuple[int, int]:
        """Returns the rows and columns of a tile's tokens."""
        return shape.height // (self.patch_side * self.merge), shape.width // (self.patch_side * self.merge)

    def takes(self, shape: ImageShape) -> bool:
        """Returns whether the tower can see tiles of this size, and makes that many tokens of them."""
        (rows, columns), side = self.token_grid(shape), self.patch_side * self.merge
        is_whole = (rows * side, columns * side) == (shape.height, shape.width)
        has_size = not self.tile_size or shape.height == shape.width == self.tile_size
        has_positions = max(shape.height, shape.width) <= self.longest_side
        return is_whole and has_size and has_positions and shape.tiles * rows * columns == shape.num_tokens

    def flops(self, shape: ImageShape) -> float:
        """Estimates the work for an image. The embedding and each projector count as one matrix."""
        rows = shape.num_pixels / self.patch_side**2
        block = self.block_weights + 2 * rows / shape.tiles * self.num_attention_heads * self.head_size
        ends = self.hidden_size * (3 * self.patch_side**2 + self.outputs * self.text_width)
        return 2 * rows * (self.num_blocks * block + ends)

    def lay_out(self, pixels_down: int, pixels_across: int) -> NDArray[np.int32]:
        """Returns the patch table of a tile whose first byte is at offset 0."""
        side, merge, line = self.patch_side, self.merge, 3 * pixels_across
        height, width = pixels_down // side, pixels_across // side
        # A class token counts as the first patch of one more line, and its pixels do not matter.
        y, x = np.arange(height + merge * self.has_class_token)[:, None], np.arange(width)
        table = np.zeros((COLUMNS, len(y), width), np.int32)
        floats = table.view(np.float32)
        table[SOURCES], table[SOURCES + 1] = y % height * line * side + x * 3 * side, line
        floats[POSITIONS], floats[POSITIONS + 1] = self.rope_positions(y, x)
        for term, (indices, shares) in enumerate(self.position_terms(y, x, height, width)):
            table[INDICES + term], floats[SHARES + term] = indices, shares
        by_token = table.reshape(COLUMNS, -1, merge, width // merge, merge).transpose(1, 3, 2, 4, 0)
        return by_token.reshape(-1, COLUMNS)[: height * width + merge**2 * self.has_class_token]
