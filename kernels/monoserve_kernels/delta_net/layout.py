"""A delta net layer's sizes and weights, and where its state lies in the pool.

A *cell* is the state of one value head of one layer. A row has three lists of pages, each filled with cells:

- Its *checkpoint* has the matrix after `checkpoint_at` tokens, and the convolution's last inputs before that position.
  It moves in multiples of FOLD tokens, so most steps only read it. At position 0 it is zero, whatever its pages hold.
- Its *log* has what each later token adds to the matrix: a decay, a key and an update. It also has the convolution's
  recent inputs. Both are rings, indexed by position, so a rejected draft's entry is overwritten like its KV.
- Its *snapshot* gets a copy of the checkpoint as that passes `snapshot_at`. A row can resume from those bytes alone.

Each cell has its own copy of its key head's inputs, so no two heads write to the same place.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.operation import ceil_div, power_of_2

FOLD = 16
TAPS = 4  # the width of the convolution

Fields = list[tuple[tuple[int, ...], torch.dtype]]  # the shapes and types of a cell's contents, in their order


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype  # of the activations
    max_depth: int = 0  # the most draft tokens of a member. The checkpoint's layout does not depend on it

    def __post_init__(self) -> None:
        for size in (self.key_size, self.value_size):
            if size != power_of_2(size) or not 16 <= size <= 128:
                raise ValueError(f"A delta net's head size must be 16, 32, 64 or 128, not {size}.")
        if self.value_heads % self.key_heads:
            raise ValueError("A delta net's value heads must be a multiple of its key heads.")

    @property
    def channels(self) -> int:
        """The convolution's inputs for one value head: a query, a key and a value."""
        return 2 * self.key_size + self.value_size

    @property
    def operand_dtype(self) -> torch.dtype:
        """The type of keys, updates and whatever else enters a product.

        It is never bfloat16, because rounding errors add up along a run of equal tokens. These values are about as
        large as the convolution's outputs, which come from a norm and not from the residual, so float16 holds them.
        """
        return torch.float32 if self.dtype == torch.float32 else torch.float16

    @property
    def log_entries(self) -> int:
        """Up to FOLD - 1 tokens lie between the checkpoint and a drafting member, whose own tokens follow."""
        return FOLD + self.max_depth

    @property
    def log_inputs(self) -> int:
        return TAPS + self.max_depth

    @property
    def checkpoint_fields(self) -> Fields:
        """The matrix, and the inputs."""
        return [((self.value_size, self.key_size), torch.float32), ((TAPS - 1, self.channels), self.dtype)]

    @property
    def log_fields(self) -> Fields:
        """The keys, the updates, the inputs, and the logarithms of the decays."""
        return [
            ((self.log_entries, self.key_size), self.operand_dtype),
            ((self.log_entries, self.value_size), self.operand_dtype),
            ((self.log_inputs, self.channels), self.dtype),
            ((self.log_entries,), torch.float32),
        ]

    @property
    def checkpoint_bytes(self) -> int:
        """The size of a cell of a checkpoint or a snapshot."""
        return cell_bytes(self.checkpoint_fields)

    @property
    def log_bytes(self) -> int:
        return cell_bytes(self.log_fields)


def field_bounds(fields: Fields) -> list[int]:
    return [0, *itertools.accumulate(math.prod(shape) * dtype.itemsize for shape, dtype in fields)]


def cell_bytes(fields: Fields) -> int:
    """Cells begin on cache lines, if their page does."""
    return ceil_div(field_bounds(fields)[-1], 128) * 128


class DeltaRows(NamedTuple):
    """Columns beside the request table, contiguous and int32. The host writes them between steps.

    With `n = usable bytes // a cell's bytes`, cell `layer * value heads + head` is in page `cell // n` of its list.
    """

    checkpoint_pages: Tensor  # [rows, pages]
    log_pages: Tensor  # [rows, pages]
    snapshot_pages: Tensor  # the shape of `checkpoint_pages`
    checkpoint_at: Tensor  # [rows]: `num_computed` at arrival, a multiple of FOLD. `cut_delta_work` advances it
    snapshot_at: Tensor  # [rows]: a multiple of FOLD, or 0 for none


class LayerState(NamedTuple):
    shape: DeltaShape
    pool: Tensor  # [pages, bytes] uint8. Each page begins at a multiple of 16 bytes
    usable: int  # the bytes at the start of each page that cells may fill
    rows: DeltaRows
    layer: int  # among the delta net layers


class DeltaWeights(NamedTuple):
    """All are contiguous."""

    convolution: Tensor  # [the width of `qkv`, TAPS]
    a_log: Tensor  # [value heads] float32
    dt_bias: Tensor  # [value heads] float32
    norm: Tensor  # [value size]
    eps: float


class DeltaInputs(NamedTuple):
    """A step's projected tokens. Each may be a range of columns of a wider matrix."""

    qkv: Tensor  # [tokens, all queries, then all keys, then all values], before the convolution
    z: Tensor  # [tokens, value heads * value size]
    b: Tensor  # [tokens, value heads]
    a: Tensor  # [tokens, value heads]
