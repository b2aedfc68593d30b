"""The product of a packed matrix in plain Triton. It serves float32, and the interpreter can run it.

It is no match for the kernels in Gluon, since Triton passes the widened weights through shared memory.
"""

from __future__ import annotations

from typing import Any

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Pointer, Value, jit, tl
from monoserve_kernels.packed import tiles
from monoserve_kernels.packed.widen import factors_of
from monoserve_kernels.pairs import Routing, find_tile


@jit("count")
def _packed_plain(
    x: Pointer,
    weight: Value,
    bias: Pointer,
    routing: Routing,
    out: Pointer,
    count: Value,
    E: tl.constexpr,
    S: tl.constexpr,
) -> None:
    release_next()
    wait_for_previous()
    DTYPE: tl.constexpr = out.dtype.element_ty
    down, across = tl.program_id(0) // S.across, tl.program_id(0) % S.across
    if routing is None:
        expert, tokens = 0, down * S.tokens + tl.arange(0, S.tokens)
        tokens = tl.where(tokens < count, tokens, -1)
    else:
        expert, tokens = find_tile(routing, down, S.lists, S.experts, S.tokens)
    if expert >= 0:
        row = tiles.row_of(expert, across, tl.arange(0, S.rows)[:, None], S)
        words_at = tiles.first_word(weight, row, E, S) + tl.arange(0, 4)[None, :]
        inputs_at = x + (tokens // S.shared_by).to(tl.int64)[None, :] * S.inputs + tl.arange(0, 32)[:, None]
        sums = tl.zeros([S.rows, S.tokens], tl.float32)
        for first in range(0, S.inputs, S.columns):
            scales: Value = ()
            for n in tl.static_range(S.runs * (1 + E.has_zeros)):
                stored, at = weight[1 + n // S.runs], first + n % S.runs * (E.group * E.run)
                word_at = tiles.first_scale(stored, row, E, S) + tiles.scale_offset(stored, at, E)
                scales += (tl.load(word_at, at < S.inputs, 0),)
            for chunk in tl.static_range(S.columns // 32):
                at = first + 32 * chunk
                planes: Value = ()
                for plane in tl.static_range(E.planes):
                    planes += (tl.load(words_at + at * 2 * E.planes + 64 * plane, at < S.inputs, 0),)
                inputs = tl.load(inputs_at + at, (tokens >= 0)[None, :] & (at < S.inputs), 0.0)
                weights = tiles.widen_chunk(planes, scales, weight, row, first, chunk, (E, S, DTYPE))
                sums = tl.dot(weights, inputs, sums, input_precision="ieee")
        sums *= factors_of(weight, row, E, DTYPE)
        if bias is not None:
            sums += tl.load(bias + row)
        outputs = across * (S.rows // S.parts) + tl.arange(0, S.rows // S.parts)[None, :]
        tiles.write_tile(tiles.by_token(sums, S), tiles.targets_of(out, tokens[:, None], outputs, S), S)


def launch_plain(tasks: int, arguments: dict[str, Any]) -> None:
    launch(_packed_plain, (tasks,), **arguments, num_stages=2)
