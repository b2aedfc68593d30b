"""Carries what sampling or drafting has added to rows of the request table from one rank to the others.

A row's *tail* is its number, its three counts, and its tokens from `reach` before its end to `reach` - 1 after it. That
takes in all tokens that one step can accept, and all that it can draft.
"""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.launch import launch
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl
from monoserve_kernels.state import Batch, RequestTable, members

_HEADER = 4


def tail_width(max_depth: int) -> int:
    return _HEADER + 2 * (max_depth + 1)


@jit()
def _window(table: RequestTable, row: Value, end: Value, max_tokens: Value, REACH: tl.constexpr, i: Value) -> Value:
    position = end - REACH + i
    return table.tokens + row * max_tokens + position, (i < 2 * REACH) & (position >= 0) & (position < max_tokens)


@jit()
def _read_tails(
    tails: Pointer, batch: Batch, table: RequestTable, max_tokens: Value, REACH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    member, i = tl.program_id(0), tl.arange(0, BLOCK)
    tail = tails + member * (4 + 2 * REACH)
    if member < tl.load(batch.size):
        row = tl.load(batch.rows + member).to(tl.int64)
        computed = tl.load(table.num_computed + row)
        end = tl.load(table.num_tokens + row)
        tl.store(tail, tl.where(computed + 1 < end, -1, row))
        tl.store(tail + 1, computed)
        tl.store(tail + 2, end)
        tl.store(tail + 3, tl.load(table.num_drafted + row))
        tokens, inside = _window(table, row, end, max_tokens, REACH, i)
        tl.store(tail + 4 + i, tl.load(tokens, mask=inside), mask=inside)
    else:
        tl.store(tail, -1)


@jit()
def _write_tails(
    tails: Pointer, table: RequestTable, max_tokens: Value, REACH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    tail, i = tails + tl.program_id(0) * (4 + 2 * REACH), tl.arange(0, BLOCK)
    row = tl.load(tail).to(tl.int64)
    if row >= 0:
        end = tl.load(tail + 2)
        tl.store(table.num_computed + row, tl.load(tail + 1))
        tl.store(table.num_tokens + row, end)
        tl.store(table.num_drafted + row, tl.load(tail + 3))
        tokens, inside = _window(table, row, end, max_tokens, REACH, i)
        tl.store(tokens, tl.load(tail + 4 + i, mask=inside), mask=inside)


@jit()
def _advance_rows(rows: Pointer, batch: Batch, computed: Pointer, BLOCK: tl.constexpr) -> None:
    i = tl.arange(0, BLOCK)
    real = i < tl.load(batch.size)
    tl.store(computed + tl.load(rows + i, mask=real), tl.load(batch.lengths + i, mask=real), mask=real)


def _launch(kernel: Value, tails: Tensor, table: RequestTable, **others: object) -> None:
    count, width = tails.shape
    sizes = {"max_tokens": table.tokens.shape[1], "REACH": (width - _HEADER) // 2, "BLOCK": power_of_2(width - _HEADER)}
    launch(kernel, (count,), tails=tails, table=table, **others, **sizes, num_warps=1, pdl=False)


def _launch_read(tails: Tensor, batch: Batch, table: RequestTable) -> None:
    _launch(_read_tails, tails, table, batch=batch)


def _launch_write(tails: Tensor, table: RequestTable) -> None:
    _launch(_write_tails, tails, table)


def _launch_advance(rows: Tensor, batch: Batch, table: RequestTable) -> None:
    block = power_of_2(len(rows))
    launch(_advance_rows, (1,), rows=rows, batch=batch, computed=table.num_computed, BLOCK=block, pdl=False)


def _windows(tail: Tensor, table: RequestTable, row: int, end: int) -> tuple[Tensor, Tensor]:
    """Returns the same tokens in a tail and in its row."""
    reach = (len(tail) - _HEADER) // 2
    in_row = table.tokens[row, max(end - reach, 0) : end + reach]
    return tail.narrow(0, _HEADER + max(reach - end, 0), len(in_row)), in_row


def _read_twin(tails: Tensor, batch: Batch, table: RequestTable) -> None:
    """Fills a tail for each of the first members. Padding gets the row -1, and so does a prefill that is not done.

    Such a prefill has no new token, and by the time that its tail arrives, the receiver may have computed more of it.
    """
    tails[:, 0] = -1
    for tail, (row, _, _) in zip(tails, members(batch), strict=False):
        computed, end = int(table.num_computed[row]), int(table.num_tokens[row])
        tail[0], tail[1], tail[2], tail[3] = -1 if computed + 1 < end else row, computed, end, table.num_drafted[row]
        in_tail, in_row = _windows(tail, table, row, end)
        in_tail.copy_(in_row)


def _write_twin(tails: Tensor, table: RequestTable) -> None:
    for tail, (row, computed, end, drafted) in zip(tails, tails[:, :_HEADER].tolist(), strict=True):
        if row >= 0:
            table.num_computed[row], table.num_tokens[row], table.num_drafted[row] = computed, end, drafted
            in_tail, in_row = _windows(tail, table, row, end)
            in_row.copy_(in_tail)


def _advance_twin(rows: Tensor, batch: Batch, table: RequestTable) -> None:
    """Counts the batch's tokens as computed, on a rank that does not sample. `rows` is `batch.rows`."""
    size = int(batch.size)
    table.num_computed[rows[:size]] = batch.lengths[:size]


read_tails = Operation(_launch_read, _read_twin)
write_tails = Operation(_launch_write, _write_twin)
advance_rows = Operation(_launch_advance, _advance_twin)
