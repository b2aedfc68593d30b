"""Where a query's window begins. A sliding window ends with the query, and a chunked one is the query's own chunk."""

from __future__ import annotations

from typing import TypeVar

from torch import Tensor

from monoserve_kernels.operation import Value, jit, tl

Position = TypeVar("Position", int, Tensor)


@jit()
def last_hidden(position: Value, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> Value:
    """Returns the last position before the window of a query at `position`. It may be negative."""
    return position // WINDOW * WINDOW - 1 if CHUNKED else position - WINDOW


def first_seen(position: Position, window: int, chunked: bool) -> Position:
    """Returns the position after `last_hidden`. For twins."""
    return position // window * window if chunked else position - window + 1
