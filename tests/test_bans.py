"""`allowed_token_ids` and `bad_words`, against transformers and with drafts."""

import pytest

from monoserve.core.errors import InvalidRequest
from monoserve.core.sampling import SamplingParams
from tests.checkpoints import EOS, VOCAB, random_tokens
from tests.engines import load, run
from tests.speculation.steps import LETTERS, SMALL, assert_some_accepted_and_some_rejected, drafting, make_drafter
from tests.test_grammars import compiled

A, B, C = LETTERS
PROMPT = [*random_tokens(20), A]
WORDS = {"aa": [A, A], "bb": [B, B], "cc": [C, C], "abca": [A, B, C, A], "d": [C + 1]}


@pytest.fixture
def model(tiny):
    return load(tiny, **SMALL)


def greedy(reference, allowed, words, count):
    output = []
    while len(output) < count:
        banned = {last for *first, last in words if output[len(output) - len(first) :] == first}
        scores = reference.logprobs(PROMPT + output)[-1]
        output.append(max(set(allowed) - banned, key=scores.__getitem__))
    return output


@pytest.mark.parametrize("method", [None, "draft_model"])
def test_bans_hold_at_every_draft_position_and_after_a_preemption(tiny, reference, tmp_path, device, method):
    settings = drafting(make_drafter(method, tiny, tmp_path)) if method else SMALL
    engine = load(tiny, **settings | {"device": device, "num_gpu_blocks_override": 9}).engine
    few, most = [*LETTERS, C + 1], sorted(set(range(VOCAB)) - set(reference.greedy(PROMPT, 30)))
    jobs = [{"allowed_token_ids": few, "bad_words": list(WORDS)}, {"allowed_token_ids": most}, {}]
    jobs = [job | {"prompt": PROMPT, "max_tokens": 30, "cache_salt": str(i)} for i, job in enumerate(jobs)]
    first, second = run(engine, jobs, jobs[::-1])  # the second round takes over the first one's rows
    wanted = [greedy(reference, few, WORDS.values(), 30), greedy(reference, most, [], 30), reference.greedy(PROMPT, 30)]
    assert [each.tokens for each in first] == [each.tokens for each in second[::-1]] == wanted
    assert engine.scheduler.table.num_preemptions
    if method:
        assert_some_accepted_and_some_rejected(engine)


def test_a_word_is_banned_with_a_leading_space_too_and_the_prompt_is_no_part_of_it(model):
    [request] = model.engine.admission.admit([PROMPT], SamplingParams(bad_words=["  ab", "ab"]))
    [space] = model.tokenizer.encode(" ", False)
    assert list(request.bans.bad_words) == [A, ~B, space, A, ~B] and request.first_token_params() is None
    job = {"prompt": PROMPT, "max_tokens": 4, "bad_words": ["ab", "bb"], "logit_bias": {B: 100, A: 50}}
    assert run(model.engine, [job])[0][0].tokens == [B, A, A, A]


def test_a_request_that_has_no_token_left_fails_alone(model):
    job, regex = {"prompt": PROMPT, "max_tokens": 4}, compiled(model, regex="[ab]c+")
    jobs = [
        job | {"allowed_token_ids": [A], "bad_words": ["aa"]},
        job | {"allowed_token_ids": [A, B], "grammar": regex},
        job | {"allowed_token_ids": [B, C], "grammar": regex},
    ]
    [[*failed, spared]] = run(model.engine, jobs)
    assert all(isinstance(each, InvalidRequest) and "no token was left" in str(each) for each in failed)
    assert spared.tokens == [B, C, C, C]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"allowed_token_ids": []}, "is empty"),
        ({"allowed_token_ids": [VOCAB]}, f"has token id {VOCAB}"),
        ({"allowed_token_ids": [-1]}, "has token id -1"),
        ({"allowed_token_ids": [1] * (VOCAB + 1)}, "longer than the vocabulary"),
        ({"allowed_token_ids": [A, EOS], "bad_words": ["a"], "min_tokens": 1}, "no token is left"),
        ({"bad_words": [""]}, "1 to 4096 characters"),
        ({"bad_words": ["\ud800"]}, "surrogate"),
        ({"bad_words": ["a"] * 513}, "at most 512"),
        ({"bad_words": ["a" * 1024]}, "over 2048 tokens"),
        ({"thinking_token_budget": -2}, "at least -1"),
    ],
)
def test_refusals(model, fields, message):
    with pytest.raises(InvalidRequest, match=message) as raised:
        model.engine.admission.admit([PROMPT], SamplingParams(**fields))
    assert raised.value.field == next(iter(fields))
