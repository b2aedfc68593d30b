"""What all kernels for packed matrices share: the order of a tile's rows, their addresses, and the end of a product.

The weights are the left operand, since the tensor cores take that one from registers, where it is widened. So a tile
of sums has a row for each output, and a column for each token. A program goes through the inputs in *steps*.
"""

from __future__ import annotations

from typing import NamedTuple

from monoserve_kernels.operation import Pointer, Value, jit, tl
from monoserve_kernels.packed.widen import widen_pair
from monoserve_kernels.products.activation import gated


class Sizes(NamedTuple):
    """The constants of a launch. Those from `tokens` to `slices` are its tile's."""

    inputs: int
    outputs: int
    parts: int  # 2 for a gated matrix
    gate: str | None
    added: bool
    tokens: int
    rows: int  # with both parts
    columns: int  # the inputs of one slice in one step
    stages: int
    slices: int
    sharers: int  # the slices that share an expert. If that is not all, the result is a token's sum over its experts
    steps: int
    across: int  # the tiles that cover the outputs
    runs: int  # the words of scales that a row has in `columns` inputs
    top_k: int
    lists: tuple[int, ...]  # the shape of the experts' lists of pairs, if the tokens come from those
    experts: int  # the number of those lists, rounded up to a power of two, or 0
    shared_by: int  # the rows of the result that read each row of the inputs


@jit()
def row_of(expert: Value, across: Value, i: Value, S: tl.constexpr) -> Value:
    """Returns the matrix's row at place i of a tile. A thread holds rows that are eight apart, so a gate's do too."""
    output = tl.minimum(across * (S.rows // S.parts) + i // (8 * S.parts) * 8, S.outputs - 8) + i % 8
    return (expert * S.parts + i // 8 % S.parts) * S.outputs + output


@jit()
def first_word(weight: Value, row: Value, E: tl.constexpr, S: tl.constexpr) -> Value:
    """Returns the address of a row's first word. Each further plane is 64 words on."""
    return weight[0] + (row // 16).to(tl.int64) * (S.inputs * 2 * E.planes) + row % 16 * 4


@jit()
def first_scale(stored: Pointer, row: Value, E: tl.constexpr, S: tl.constexpr) -> Value:
    """Returns the address of the word with a row's first scale or zero point. Less cannot be copied asynchronously."""
    RUNS: tl.constexpr = (S.inputs + E.group * E.run - 1) // (E.group * E.run)
    place = (row // 16 * (16 * RUNS) + row % 16) * E.run
    return stored.to(tl.pointer_type(tl.uint32)) + place // (32 // stored.dtype.element_ty.primitive_bitwidth)


@jit()
def scale_offset(stored: Pointer, first: Value, E: tl.constexpr) -> Value:
    """Returns how many words after `first_scale` the one for input `first` lies."""
    return first // (E.group * E.run) * (E.run * stored.dtype.element_ty.primitive_bitwidth // 2)


@jit()
def widen_chunk(
    planes: Value, scales: Value, weight: Value, row: Value, first: Value, CHUNK: tl.constexpr, KINDS: tl.constexpr
) -> Value:
    """Returns a chunk of the step that starts at input `first`, as [rows, 32].

    `scales` has the step's words of scales, and then those of any zero points. KINDS is the encoding, sizes and dtype.
    """
    E: tl.constexpr = KINDS[0]
    S: tl.constexpr = KINDS[1]
    pairs: Value = ()
    for pair in tl.static_range(4):
        group: Value = ()
        for kind in tl.static_range(1 + E.has_zeros):
            word = scales[kind * S.runs + (32 * CHUNK + 8 * pair) // (E.group * E.run)]
            if E.run == 1:  # neighbouring rows share the word
                word >>= (row * weight[1 + kind].dtype.element_ty.primitive_bitwidth % 32).to(tl.uint32)
            elif S.columns < E.group * E.run:
                word >>= tl.cast(first // E.group % E.run * 8, tl.uint32)
            group += (word,)
        pairs += (widen_pair(planes, group, (32 * CHUNK + 8 * pair) // E.group % E.run, pair, E, KINDS[2]),)
    joined = tl.join(tl.join(pairs[0], pairs[1]), tl.join(pairs[2], pairs[3]))
    return joined.permute(0, 4, 3, 1, 2).reshape(row.shape[0], 32)


@jit()
def by_token(sums: Value, S: tl.constexpr) -> Value:
    """Applies any gate, and returns [tokens, outputs]."""
    if S.gate is not None:
        gate, up = sums.reshape(sums.shape[0] // 16, 2, 8, sums.shape[1]).permute(0, 2, 3, 1).split()
        sums = gated(gate, up, S.gate).reshape(sums.shape[0] // 2, sums.shape[1])
    return sums.permute(1, 0)


@jit()
def targets_of(out: Pointer, tokens: Value, outputs: Value, S: tl.constexpr) -> Value:
    """Returns the addresses of a tile's results, and which of them exist. `tokens` has rows of `out`, or -1."""
    return out + tokens.to(tl.int64) * S.outputs + outputs, (tokens >= 0) & (outputs < S.outputs)


@jit()
def write_tile(result: Value, targets: Value, S: tl.constexpr) -> None:
    if S.added:
        result = result.to(tl.float32) + tl.load(targets[0], targets[1])
    tl.store(targets[0], result, targets[1])
