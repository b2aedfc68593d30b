"""Scales each query by a factor that grows with its position, which keeps attention sharp in long contexts."""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl


@jit()
def _scale_queries(
    queries: Pointer,
    positions: Pointer,
    beta: Value,
    PERIOD: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    release_next()
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wait_for_previous()
    periods = (tl.load(positions + token) + FIRST) // PERIOD
    if periods > 0:  # otherwise the factor is exactly 1
        at, inside = queries + token * STRIDE + column, column < WIDTH
        factor = 1 + beta * tl.log(1 + periods.to(tl.float32))
        values = tl.load(at, mask=inside, other=0.0).to(tl.float32)
        tl.debug_barrier()  # several warps may hold copies of a narrow row, and all must read before any writes
        tl.store(at, values * factor, mask=inside)


def _launch(queries: Tensor, positions: Tensor, beta: float, period: int, first: int = 0) -> None:
    tokens, width = queries.shape
    launch(
        _scale_queries,
        (tokens,),
        queries=queries,
        positions=positions,
        beta=float(beta),
        PERIOD=period,
        FIRST=first,
        STRIDE=queries.stride(0),
        WIDTH=width,
        BLOCK=power_of_2(width),
    )


def _twin(queries: Tensor, positions: Tensor, beta: float, period: int, first: int = 0) -> None:
    """Multiplies `queries` in place by 1 + beta * ln(1 + (first + position) // period).

    queries: [tokens, heads * head size], which may be some columns of a wider matrix
    positions: [at least tokens]
    """
    periods = (first + positions[: len(queries), None]) // period
    queries.copy_(queries * (1 + beta * periods.float().log1p()))


scale_queries = Operation(_launch, _twin)
