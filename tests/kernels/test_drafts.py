"""The kernels that make and verify drafts, against their twins and against what they should mean."""

import pytest
import torch

from monoserve_kernels.sampling.drafting import aim_pass, carry_over
from monoserve_kernels.sampling.lookup import look_up_drafts
from monoserve_kernels.sampling.sample import NO_TOKEN, NOT_FINITE, sample
from monoserve_kernels.sampling.verify import NO_DRAFT, accept_drafts, list_verified
from monoserve_kernels.state import MASKED, PENALIZED, Drafts
from tests.kernels.cases import assert_agree, ints, make_step
from tests.kernels.test_sampling import VOCAB, sampling_case


def drafting_step(members, depth, others=((5, 1), (2, 6), (0, 3))):
    """The last of the others is still inside its prompt."""
    batch, table = make_step([(10 + 3 * i, depth + 1) for i in range(members)] + list(others), padding=2)
    rows = batch.rows.long()
    table.num_tokens[rows[:members]] -= depth
    table.num_drafted[rows[:members]] = depth
    table.num_tokens[rows[members + len(others) - 1]] += 4
    return batch, Drafts(ints(1, fill=members), ints(1, fill=depth)), table


@pytest.mark.parametrize(
    ("tokens", "sizes", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 2, 7, 1, 2], (1, 4), [3, 4, 5]),  # the longest match, though a shorter one is later
        ([1, 2, 3, 4, 5, 6, 9, 2, 7, 1, 2], (1, 1), [7, 1, 2]),
        ([1, 2, 3, 0, 1, 2, 4, 5, 6, 1, 2], (2, 5), [4, 5, 6]),  # the latest of equals
        ([7, 8, 9, 8, 9], (2, 2), [8, 9, 8]),
        ([4, 4], (1, 5), [4, 4, 4]),
        ([1, 2, 3, 9, 2], (2, 5), None),
        ([5], (1, 5), None),
    ],
)
def test_look_up_drafts(device, tokens, sizes, expected):
    batch, table = make_step([(30, 1)])
    row, length = int(batch.rows[0]), len(tokens)
    table.tokens[row, :length], table.num_tokens[row] = torch.tensor(tokens), length
    drafts = Drafts(ints(1, fill=1), ints(1, fill=3))
    table = assert_agree(look_up_drafts, device, batch.rows[:2], drafts, table, *sizes, 5)[2]
    assert table.num_drafted[row] == (3 if expected else 0)
    assert table.tokens[row, length : length + 3].tolist() == (expected or tokens[-1:] * 3)


def test_look_up_drafts_in_long_rows(device):
    batch, table = make_step([(9000, 1), (4096, 1), (4100, 1), (700, 1)], block_size=128, vocab=12)
    table.num_tokens[batch.rows[0]] -= 8
    assert_agree(look_up_drafts, device, batch.rows[:4], Drafts(ints(1, fill=3), ints(1, fill=8)), table, 2, 6, 8)


@pytest.mark.parametrize(("members", "depth"), [(1, 1), (3, 4)])
def test_list_verified(device, members, depth):
    batch, drafts, table = drafting_step(members, depth)
    verified = batch._replace(size=ints(1), **{name: ints(24, fill=-7) for name in ("rows", "lengths", "last")})
    verified = assert_agree(list_verified, device, verified.last, verified, batch, drafts)[1]
    first = int(table.num_tokens[batch.rows[0]])
    assert verified.lengths[: depth + 1].tolist() == list(range(first, first + depth + 1))
    assert verified.lengths[int(verified.size) - 3 : int(verified.size)].tolist() == [6, 8, 3]


def test_accept_drafts(device):
    batch, drafts, table = drafting_step(5, 4)
    rows = batch.rows[:8].long()
    sampled = torch.cat([batch.tokens[1:26], ints(1, fill=7), ints(1, fill=8), ints(1, fill=NO_TOKEN)])
    sampled[20] += 1
    sampled[5 + 2] += 1  # the third draft is rejected, though the fourth is right
    sampled[10] = NOT_FINITE
    sampled[15 + 3] = NOT_FINITE
    table.num_drafted[rows[4]] = 0
    before = table.num_tokens[rows]
    sampled, _, _, table, _ = assert_agree(accept_drafts, device, sampled, batch, drafts, table, 4)
    assert (table.num_tokens[rows] - before).tolist() == [5, 3, 0, 3, 1, 1, 1, 0]
    assert (sampled[:25].view(5, 5) >= 0).sum(1).tolist() == [5, 3, 0, 3, 1]
    assert sampled[21:25].tolist() == [NO_DRAFT] * 4 and (sampled == NOT_FINITE).nonzero().tolist() == [[10]]
    assert (table.num_tokens - table.num_computed)[rows].tolist() == [1] * 7 + [4]


def test_sampling_without_advancing_writes_each_token_at_its_own_position(device):
    logits, scores, batch, table, *rest = sampling_case(torch.randn(3, VOCAB), temperature=1)
    batch.rows[:3], batch.lengths[:3] = (row := int(batch.rows[0])), torch.tensor([4, 5, 6])
    table = table._replace(tokens=ints(len(table.tokens), 9))
    *_, after, _, sampled, _, _ = assert_agree(sample, device, logits, scores, batch, table, *rest, False)
    assert torch.equal(after.tokens[row, 4:7], sampled[:3]) and torch.equal(after.num_tokens, table.num_tokens)


@pytest.mark.parametrize("shift", [0, 1])
def test_aim_pass(device, shift):
    batch, drafts, table = drafting_step(2, 1)
    table.adjusted.fill_(PENALIZED + MASKED)
    own = table._replace(num_computed=ints(len(batch.rows), fill=-7), adjusted=ints(len(batch.rows)))
    lengths, *_, own, _ = assert_agree(aim_pass, device, ints(4, fill=-7), batch, drafts, table, own, shift)
    assert lengths.tolist() == [12, 15, -7, -7]
    assert own.num_computed[batch.rows[:3].long()].tolist() == [10 - shift, 13 - shift, -7]


def test_carry_over(device, dtype):
    batch, _, table = drafting_step(2, 3)
    rows = batch.rows[:5].long()
    table.num_computed[rows] = batch.lengths[:5] - torch.tensor([4, 1, 0, 0, 0]).int()
    states, carried = torch.randn(len(batch.tokens), 72).to(dtype), torch.zeros(len(batch.rows), 72, dtype=dtype)
    *_, carried = assert_agree(carry_over, device, states, batch, table, ints(len(batch.rows)), carried)
    assert not carried[rows[0]].any() and torch.equal(carried[rows[1:]], states[[6, 8, 14, 17]])
