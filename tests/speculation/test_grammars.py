"""Each position of a draft has a mask of its own, and a grammar rolls back over rejected draft tokens."""

import json
import re

import pytest

from monoserve.core.errors import GrammarFailed
from monoserve.text.grammars.masks import MaskWriter
from tests.checkpoints import EOS, random_tokens
from tests.engines import load, run
from tests.speculation.steps import LETTERS, LURE, SMALL, drafting, record_runs
from tests.test_engine import assert_same
from tests.test_grammars import compiled

A, B, C = LETTERS
# Grammars do not bind drafts, so only a bias makes a drafter propose what they allow.
USUAL = {"prompt": random_tokens(12) + LETTERS * 2, "max_tokens": 50, "logit_bias": dict.fromkeys(LURE, 7.0)}
USUAL |= {"logprobs": 4, "ignore_eos": False}
CYCLE = "([ab][bc][ac][0-9]?){8}"  # a mask one position early or late allows other letters
WORDS = {"type": "array", "items": {"type": "string", "pattern": "^[a-c]{5}$"}, "minItems": 3, "maxItems": 3}


def compare(tiny, settings, *cases):
    """Each case is a grammar's fields, or None, and a job's. Processed logprobs show the mask of each position."""
    both = []
    for each in (SMALL, settings):
        model = load(tiny, logprobs_mode="processed_logprobs", **each)
        jobs = [USUAL | job | {"grammar": grammar and compiled(model, **grammar)} for grammar, job in cases]
        runs = record_runs(model.engine)
        both += run(model.engine, jobs)
    for plain, output in zip(*both, strict=True):
        if isinstance(plain, GrammarFailed):
            assert isinstance(output, GrammarFailed)
        else:
            assert_same(output, plain)
    runs = [each for each in runs if each.sequence.request.grammar]
    assert any(len(each.tokens) > 1 for each in runs) and any(len(each.tokens) <= each.depth for each in runs)
    return model, both[1], runs


@pytest.mark.parametrize(
    "settings",
    [{}, {"engine_loop": "tests.loops:DeepLoop", "num_gpu_blocks_override": 8, "max_num_batched_tokens": 24}],
    ids=["crowd", "preemption"],
)
def test_each_draft_position_has_its_own_mask_and_the_grammar_rolls_back(tiny, drafter, device, settings):
    model, (_, greedy, drawn, words), runs = compare(
        tiny,
        drafting(drafter) | settings | {"device": device},
        (None, {"max_tokens": 30}),
        ({"regex": CYCLE}, {}),
        ({"regex": CYCLE}, {"temperature": 1.5, "seed": 1}),
        ({"json": WORDS, "disable_any_whitespace": True}, {"temperature": 1.0, "seed": 2}),
    )
    assert all(re.fullmatch(CYCLE, model.tokenizer.decode(output.tokens[:-1])) for output in (greedy, drawn))
    assert [len(word) for word in json.loads(model.tokenizer.decode(words.tokens[:-1]))] == [5, 5, 5]
    assert {1, 2} < {len(each.tokens) for each in runs}
    assert any(not member.request.grammar for each in runs for member in each.company)
    assert (model.engine.scheduler.table.num_preemptions > 0) == bool(settings)


def test_a_grammar_that_ends_inside_a_draft(tiny, drafter, device):
    job, lengths = {"prompt": [A] * 8, "logit_bias": {A: 50}}, range(5, 9)
    cases = [({"regex": f"a{{{length}}}"}, job) for length in lengths]
    _, outputs, runs = compare(tiny, drafting(drafter) | {"device": device}, *cases)
    assert [output.tokens for output in outputs] == [[A] * length + [EOS] for length in lengths]
    assert {len(each.tokens) for each in runs if each.tokens[-1] == EOS} == {1, 2, 3, 4}


def test_min_tokens_ignore_eos_and_stop_tokens_under_a_grammar(tiny, drafter, device):
    grammar, job = {"regex": "a{2,11}"}, {"prompt": [A] * 8, "logit_bias": {A: 50, EOS: 90}}
    own_stop = job | {"logit_bias": {A: 50, C: 90}, "stop_token_ids": [C]}
    toss_up = job | {"logit_bias": {A: 50, EOS: 50}, "temperature": 2.0, "min_tokens": 6}  # drafts are either, too
    _, outputs, runs = compare(
        tiny,
        drafting(drafter) | {"device": device, "max_num_seqs": 16},
        *((grammar, job | {"min_tokens": count}) for count in (6, 7, 8, 20)),
        (grammar, job | {"ignore_eos": True}),
        (grammar, own_stop | {"min_tokens": 7}),
        ({"regex": "a{6,}"}, own_stop | {"ignore_eos": True}),
        *((grammar, toss_up | {"seed": seed}) for seed in range(6)),
    )
    endings = [(6, EOS), (7, EOS), (8, EOS), (11, EOS), (11, EOS), (7, C), (6, C)]
    assert [output.tokens for output in outputs[:7]] == [[A] * count + [last] for count, last in endings]
    assert min(output.tokens.index(EOS) for output in outputs[7:]) == 6
    assert any(len(each.tokens) > 1 and each.tokens[-1] in (EOS, C) for each in runs)


@pytest.mark.parametrize("option", ['stop="c"', "max_tokens=6"])
def test_a_grammar_that_llguidance_cannot_roll_back(tiny, drafter, device, monkeypatch, option):
    states, write = set(), MaskWriter.write

    def note_and_write(writer, due):
        states.update(each.state for each in due)
        return write(writer, due)

    monkeypatch.setattr(MaskWriter, "write", note_and_write)
    grammar = {"grammar": f'start: word "!" word "?" /{CYCLE}/\nword[{option}]: /[ab]*/'}
    cases = [(grammar, {"temperature": 1.5, "seed": seed}) for seed in range(3)]
    _, outputs, runs = compare(tiny, drafting(drafter) | {"device": device}, *cases)
    assert [output.finish_reason for output in outputs] == ["stop"] * len(cases)
    assert sum(not state.can_roll_back for state in states) == len(cases)
    assert {1, 2} <= {len(each.tokens) for each in runs}


def test_a_dead_end_fails_the_request_that_gets_there_and_not_one_whose_drafts_do(tiny, drafter, device):
    job, loop = {"prompt": [A] * 8, "logit_bias": {A: 50}}, '\nloop: loop "x"'
    _, (failed, cut_short, other), _ = compare(
        tiny,
        drafting(drafter) | {"device": device},
        ({"grammar": 'start: "aaaaaaa" loop' + loop}, job),
        ({"grammar": 'start: "aaaaaaa" loop' + loop}, job | {"max_tokens": 7}),
        ({"regex": CYCLE}, {}),
    )
    assert isinstance(failed, GrammarFailed)
    assert (cut_short.tokens, other.finish_reason) == ([A] * 7, "stop")
