"""Updates a drafter's own view of the request table, from lengths that only the device knows."""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.launch import launch
from monoserve_kernels.operation import Operation, Pointer, jit, power_of_2, tl
from monoserve_kernels.state import PENALIZED, Batch, Drafts, RequestTable, members


@jit()
def _aim(
    lengths: Pointer,
    batch: Batch,
    drafts: Drafts,
    table: RequestTable,
    own: RequestTable,
    SHIFT: tl.constexpr,
    PENALIZED: tl.constexpr,
) -> None:
    member = tl.program_id(0)
    if member < tl.load(drafts.members):
        row = tl.load(batch.rows + member)
        drafted = tl.load(table.num_drafted + row)
        length = tl.load(table.num_tokens + row) + drafted
        count = tl.load(batch.starts + member + 1) - tl.load(batch.starts + member)
        tl.store(lengths + member, length)
        tl.store(own.num_computed + row, length - count - SHIFT)
        tl.store(own.adjusted + row, tl.load(table.adjusted + row) & PENALIZED)
        tl.store(table.num_drafted + row, drafted + 1)


def _launch_aim(
    lengths: Tensor, batch: Batch, drafts: Drafts, table: RequestTable, own: RequestTable, shift: int
) -> None:
    launch(
        _aim,
        (len(lengths),),
        lengths=lengths,
        batch=batch,
        drafts=drafts,
        table=table,
        own=own,
        SHIFT=shift,
        PENALIZED=PENALIZED,
        pdl=False,
        num_warps=1,
    )


def _aim_twin(
    lengths: Tensor, batch: Batch, drafts: Drafts, table: RequestTable, own: RequestTable, shift: int
) -> None:
    """Prepares a drafter's forward pass, which adds one draft token to each drafting member.

    It sets `own`, the drafter's table, so that the member's tokens in `batch` are the last tokens of its row. `lengths`
    gets the position of the new draft token. The drafter's own positions are `shift` lower. Drafts ignore grammars.
    """
    for member, (row, start, end) in enumerate(members(batch)[: int(drafts.members)]):
        lengths[member] = length = table.num_tokens[row] + table.num_drafted[row]
        own.num_computed[row] = length - (end - start) - shift
        own.adjusted[row] = table.adjusted[row] & PENALIZED
        table.num_drafted[row] += 1


aim_pass = Operation(_launch_aim, _aim_twin)


@jit()
def _carry_over(
    states: Pointer,
    batch: Batch,
    table: RequestTable,
    own_computed: Pointer,
    carried: Pointer,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    member = tl.program_id(0)
    if member < tl.load(batch.size):
        row = tl.load(batch.rows + member).to(tl.int64)
        start = tl.load(batch.starts + member)
        first = tl.load(batch.positions + start)
        end = tl.minimum(tl.load(table.num_computed + row), tl.load(batch.lengths + member))
        last = (start + end - 1 - first).to(tl.int64)
        column = tl.arange(0, BLOCK)
        inside = (column < WIDTH) & (last >= start)
        tl.store(carried + row * WIDTH + column, tl.load(states + last * WIDTH + column, mask=inside), mask=inside)
        tl.store(own_computed + row, first)


def _launch_carry(states: Tensor, batch: Batch, table: RequestTable, own_computed: Tensor, carried: Tensor) -> None:
    tokens, width = states.shape
    grid = (min(tokens, len(carried)),)
    launch(
        _carry_over,
        grid,
        states=states,
        batch=batch,
        table=table,
        own_computed=own_computed,
        carried=carried,
        WIDTH=width,
        BLOCK=power_of_2(width),
        pdl=False,
    )


def _carry_twin(states: Tensor, batch: Batch, table: RequestTable, own_computed: Tensor, carried: Tensor) -> None:
    """Saves, by row, the hidden state of each member's last accepted token and the position of its first token.

    It runs after sampling. In a pipeline, a prefill may have gone beyond this batch by then.
    """
    for member, (row, start, _) in enumerate(members(batch)):
        own_computed[row] = first = batch.positions[start]
        if (end := min(int(table.num_computed[row]), int(batch.lengths[member]))) > first:
            carried[row] = states[start + end - 1 - first]


carry_over = Operation(_launch_carry, _carry_twin)
