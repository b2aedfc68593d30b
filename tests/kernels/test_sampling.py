"""The kernels after the output head against their twins, and the twins against what they should mean."""

import pytest
import torch

from monoserve_kernels.sampling.adjust import adjust_logits
from monoserve_kernels.sampling.logprobs import top_logprobs
from monoserve_kernels.sampling.mask import mask_logits
from monoserve_kernels.sampling.process import process_scores
from monoserve_kernels.sampling.sample import NO_TOKEN, NOT_FINITE, Segments, sample
from monoserve_kernels.state import MASKED, PENALIZED
from tests.kernels.cases import assert_agree, ints, make_step, run_both

VOCAB = 5003  # more than one pass of the kernels, and a ragged end


def sampling_case(logits, **settings):
    """Arguments for `sample`, with one row of padding."""
    count, vocab = logits.shape
    batch, table = make_step([(3 + i % 5, 1) for i in range(count)], vocab=vocab)
    table.seed_low.random_(-(2**31), 2**31)
    table.seed_high.random_(-(2**31), 2**31)
    for name, value in settings.items():
        getattr(table, name).fill_(value)
    logits = torch.cat([logits, logits[:1]])
    segments = Segments.allocate(lambda shape, dtype: torch.full(shape, 77, dtype=dtype), count + 1, vocab)
    return logits, torch.randn(count + 1, vocab), batch, table, segments, *ints(2, count + 1, fill=-7)


def test_adjust_logits(device, dtype):
    batch, table = make_step([(4200, 1), (50, 1), (9, 1), (30, 1)], vocab=40)
    rows = batch.rows[:4].long()
    table.adjusted[rows] = torch.tensor([PENALIZED, PENALIZED + MASKED, MASKED, PENALIZED]).int()
    table.num_prompt[rows] = torch.tensor([20, 45, 3, 31]).int()
    table.repetition_penalty[rows] = torch.tensor([1.3, 0.7, 2, 1])
    table.frequency_penalty.uniform_(-1, 1)
    table.presence_penalty.uniform_(-1, 1)
    table.num_biases[rows] = torch.tensor([16, 3, 2, 0]).int()
    table.bias_tokens[:] = torch.randperm(50)[:16]
    table.bias_values.uniform_(-5, 5)
    table.min_tokens[rows] = torch.tensor([0, 6, 9, 1]).int()
    table.num_stops.fill_(3)
    table.stop_tokens[:] = table.bias_tokens[:, :8]
    _, scores, *_ = assert_agree(
        adjust_logits, device, torch.randn(5, VOCAB).to(dtype), torch.zeros(5, VOCAB), batch, table
    )
    assert scores.isinf().sum(1).tolist() == [0, 0, 0, 3, 0]


def test_adjust_logits_bans_tokens(device, dtype):
    batch, table = make_step([(9, 1)] * 5)
    rows = batch.rows[:5].long()
    table.adjusted.fill_(PENALIZED)
    table.tokens[:, :10] = torch.tensor([9, 9, 9, 9, 9, 9, 1, 2, 0, 3])
    table.num_prompt[rows] = torch.tensor([2, 8, 11, 2, 2]).int()  # the third is still inside its prompt
    words = [[0], [3, 20], [2, 21], [2, 0, 3, 22], [1, 1, 0, 3, 23], [0, 3, VOCAB - 1], [3, 24]]
    flat = [token for *first, last in words for token in (*first, ~last)]
    table.bad_tokens[:, : len(flat)] = torch.tensor(flat)
    table.num_bad_tokens[rows[:3]] = len(flat) - 2  # the last word is left over from an earlier request
    table.allowed.random_(-(2**31), 2**31)
    table.has_allowed[rows[3]] = table.num_biases[rows[3]] = 1
    table.allowed[rows[3], 0] = 4  # so the bias of token 0 and the NaN of token 1 are on banned tokens
    logits = torch.randn(6, VOCAB).to(dtype)
    logits[3, 1] = torch.nan
    _, scores, *_ = assert_agree(adjust_logits, device, logits, torch.zeros(6, VOCAB), batch, table)
    bits = table.allowed[rows[3]].tolist()
    others = [token for token in range(VOCAB) if not bits[token // 32] >> token % 32 & 1 and token != 1]
    banned = [row.isinf().nonzero()[:, 0].tolist() for row in scores]
    assert banned == [[0, 20, 22, VOCAB - 1], [0, 20, VOCAB - 1], [0], others, [], []]


def test_mask_logits(device, dtype):
    vocab = 9003  # two programs for each member
    batch, table = make_step([(4, 1)] * 5)
    rows = batch.rows[:5].long()
    table.adjusted[rows] = torch.tensor([MASKED, MASKED + PENALIZED, PENALIZED, 0, MASKED]).int()
    table.num_tokens[rows[4]] += 1  # still inside its prompt
    masks = torch.randint(-(2**31), 2**31, (len(table.adjusted), -(-vocab // 32))).int()
    logits, before = torch.randn(6, vocab).to(dtype), torch.randn(6, vocab)
    _, scores, *_ = assert_agree(mask_logits, device, logits, before.clone(), batch, table, masks)
    for member, source in enumerate([logits.float(), before]):
        words = masks[member].tolist()
        allowed = torch.tensor([bool(words[token // 32] >> token % 32 & 1) for token in range(vocab)])
        assert torch.equal(scores[member], source[member].where(allowed, -torch.inf))
    assert torch.equal(scores[[2, 3, 5]], before[[2, 3, 5]]) and torch.equal(scores[4], logits[4].float())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1.0},
        {"temperature": 2.0, "top_k": 7},
        {"temperature": 0.7, "top_p": 0.6},
        {"temperature": 1.5, "min_p": 0.2},
        {"temperature": 1.7, "top_p": 0.8, "top_k": 50, "min_p": 0.01, "adjusted": 1, "num_logprobs": 2},
        {"temperature": 1.0, "top_k": VOCAB + 5, "min_p": 1.0},
    ],
    ids=str,
)
def test_sample(device, dtype, settings):
    logits = (2 * torch.randn(6 if device == "cpu" else 200, VOCAB)).to(dtype)
    logits[:, ::9] = -torch.inf
    assert_agree(sample, device, *sampling_case(logits, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0, "top_k": 3},
        {"temperature": 0.05},
        {"temperature": 2.0, "top_k": 1},
        {"temperature": 2.0, "top_k": 7, "adjusted": 1},
        {"temperature": 0.7, "top_p": 0.6},
        {"temperature": 0.7, "top_p": 1e-9},
        {"temperature": 1.5, "min_p": 0.2},
    ],
    ids=str,
)
def test_processed_scores_keep_what_the_sampler_kept(device, dtype, settings):
    args = sampling_case((2 * torch.randn(3, VOCAB)).to(dtype), num_logprobs=1, **settings)
    args[3].num_logprobs[args[2].rows[1]] = -1
    processed = []
    for logits, scores, batch, table, segments, _, wanted in run_both(sample, device, *args):
        processed.append(assert_agree(process_scores, device, logits, scores, batch, table, segments.floors, wanted)[1])
    torch.testing.assert_close(*processed)


@pytest.mark.parametrize("spread", [0.5, 8])
@pytest.mark.parametrize("settings", [{}, {"top_k": 50, "top_p": 0.9}, {"top_k": 200}, {"top_p": 0.9}], ids=str)
def test_sample_from_more_segments_than_a_tile(device, settings, spread):
    logits = spread * torch.randn((2, 20011) if device == "cpu" else (40, 151936))
    assert_agree(sample, device, *sampling_case(logits.half(), temperature=0.7, **settings))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 1e-30}, {"top_p": 0.0}, {"top_k": 1}], ids=str)
def test_the_greedy_token_is_the_first_of_equals(device, settings):
    logits = torch.randn(4, VOCAB)
    logits[:, [4500, 404, 4501]] = 9
    *_, sampled, _ = assert_agree(sample, device, *sampling_case(logits, **{"temperature": 1, **settings}))
    assert sampled[:4].tolist() == [404] * 4


@pytest.mark.filterwarnings("ignore:invalid value")
def test_bad_rows_and_rows_inside_their_prompt(device):
    logits = torch.randn(6, VOCAB)
    logits[0, 4999] = logits[4, 7] = torch.nan
    logits[1, 3] = torch.inf
    logits[2] = -torch.inf
    logits[5, 77] = 50
    args = sampling_case(logits, temperature=1, top_p=0.9, top_k=5)
    args[3].num_tokens[args[2].rows[3:5].long()] += 1
    *_, sampled, wanted = assert_agree(sample, device, *args)
    assert sampled[:6].tolist() == [NOT_FINITE, NOT_FINITE, NOT_FINITE, NO_TOKEN, NOT_FINITE, 77]
    assert wanted.tolist() == [-1, -1, -1, -1, -1, 0, -1]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, [8, 1, 4, 2, 5]),
        ({"temperature": 0.5}, [64, 1, 16, 4, 25]),
        ({"temperature": 1, "top_k": 4}, [8, 0, 4, 2, 5]),
        ({"temperature": 1, "top_p": 0.7}, [8, 0, 4, 0, 5]),
        ({"temperature": 1, "top_p": 0.7, "top_k": 3}, [8, 0, 0, 0, 5]),
        ({"temperature": 1, "min_p": 0.3}, [8, 0, 4, 0, 5]),
    ],
    ids=str,
)
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_samples_follow_the_distribution(settings, weights, varying):
    torch.manual_seed(0)
    draws = 1500
    args = sampling_case(torch.tensor([8.0, 1, 4, 2, 5]).log().expand(draws, 5), **settings)
    logits, scores, batch, table, segments, sampled, wanted = args
    table.seed_high.zero_()
    table.seed_low[:] = torch.arange(len(table.seed_low)) if varying == "seed" else 0
    batch.lengths[:draws] = 4 if varying == "seed" else torch.arange(draws)
    table.num_tokens[batch.rows[:draws].long()] = batch.lengths[:draws]
    sample.twin(logits, scores, batch, table._replace(tokens=ints(draws + 3, draws)), segments, sampled, wanted)
    seen, expected = torch.bincount(sampled[:draws], minlength=5), torch.tensor(weights) / sum(weights) * draws
    assert seen[expected == 0].sum() == 0
    assert ((seen - expected) ** 2 / expected)[expected > 0].sum() < 18.5  # chi-squared, 4 degrees, p = 0.001


@pytest.mark.parametrize("normalize", [True, False])
def test_top_logprobs(device, dtype, normalize):
    logits = (3 * torch.randn(4, VOCAB)).to(dtype)
    logits[0, [4800, 12, 704]] = 20
    args = (logits, torch.tensor([704, 5, 5002, 0]).int(), torch.tensor([5, -1, 0, 2]).int(), ints(4, 2, 6))
    (*_, got, _), (*_, want, _) = run_both(top_logprobs, device, *args, normalize)
    assert got[0, 0, :4].tolist() == [1, 12, 704, 4800]
    assert torch.equal(got[:, 0], want[:, 0])
    torch.testing.assert_close(got[:, 1].view(torch.float32), want[:, 1].view(torch.float32), atol=2e-5, rtol=0)
