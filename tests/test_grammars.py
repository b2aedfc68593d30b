"""Grammars in the engine, on a CPU and, with graphs, on a GPU."""

import asyncio
import json
import re
import threading
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from llguidance import LLParserLimits

from monoserve import LLM, SamplingParams, StructuredOutputsParams
from monoserve.core.errors import GrammarFailed, InvalidRequest
from monoserve.text.grammars import compiler, masks, matchers
from monoserve.text.grammars.compiler import GrammarText
from monoserve.text.grammars.masks import MaskWriter
from monoserve.text.grammars.sources import source_of
from tests.checkpoints import EOS, edit_json, random_tokens
from tests.engines import generate, load, run
from tests.servers import wait_until

PROMPT = random_tokens(20)


def compiled(model, **fields):
    asked = StructuredOutputsParams(**fields)
    text = GrammarText.of([source_of(asked, "field", compact=False)], "field")
    return text.wait_for(model.grammars.submit(text))


def token_of(model, character):
    [token] = model.tokenizer.encode(character, add_special_tokens=False)
    return token


def greedy_within(reference, prompt, allowed):
    """transformers' choices, each among its own list of tokens."""
    tokens = list(prompt)
    for choices in allowed:
        tokens.append(choices[int(reference.logprobs(tokens)[-1, choices].argmax())])
    return tokens[len(prompt) :]


@pytest.fixture(scope="module")
def mixed(tiny, reference):
    """Regexes whose classes change with each position, so that a mask one step late or on another row shows."""
    model, cases = load(tiny), []
    for i, length in enumerate((1, 15, 16, 17, 33, 70, 100, 150)):
        prompt, classes = random_tokens(length, length), ["abcdef", "0123456", "UVWXYZ", "!#%&"][i % 3 :]
        if i % 4 == 3:
            cases.append((prompt, None, reference.greedy(prompt, 40)))
            continue
        allowed = [[token_of(model, c) for c in each] for each in classes] * (3 + i)
        regex = f"({''.join(f'[{each}]' for each in classes)}){{{3 + i}}}"
        cases.append((prompt, regex, [*greedy_within(reference, prompt, allowed), EOS]))
    return cases


@pytest.mark.parametrize("loop", ["overlap", "sync", "tests.loops:DeepLoop"])
@pytest.mark.parametrize("blocks", [512, 13], ids=["chunks", "preemption"])
def test_each_mask_follows_its_own_request(tiny, mixed, device, loop, blocks):
    model = load(tiny, device=device, engine_loop=loop, max_num_batched_tokens=24, num_gpu_blocks_override=blocks)
    jobs = [
        {"prompt": prompt, "max_tokens": 40, "grammar": regex and compiled(model, regex=regex)}
        for prompt, regex, _ in mixed
    ]
    drawn = {"prompt": PROMPT, "max_tokens": 70, "temperature": 1.1, "seed": 3, "top_k": 5, "frequency_penalty": 0.4}
    drawn["grammar"] = compiled(model, regex="([a-z][0-9]){30}")
    [alone], cold, warm = run(model.engine, [drawn], [*jobs, drawn], [drawn, *jobs])
    expected = [tokens for _, _, tokens in mixed]
    assert [output.tokens for output in cold] == [*expected, alone.tokens]
    assert [output.tokens for output in warm] == [alone.tokens, *expected]
    assert re.fullmatch("([a-z][0-9]){30}", model.tokenizer.decode(alone.tokens[:-1]))
    assert (model.engine.scheduler.table.num_preemptions > 0) == (blocks == 13)


def test_more_constrained_rows_than_are_sampled_at_a_time(tiny, device):
    model = load(tiny, device=device, max_num_seqs=300, max_num_batched_tokens=512)
    jobs = [{"prompt": [1], "grammar": compiled(model, choice=[f"x{i % 200}"])} for i in range(300)]
    [outputs] = run(model.engine, jobs)
    assert [model.tokenizer.decode(output.tokens[:-1]) for output in outputs] == [f"x{i % 200}" for i in range(300)]


def test_every_stop_token_is_masked_until_the_grammar_may_end(editable, device):
    edit_json(editable / "generation_config.json", eos_token_id=[EOS, 300])
    model = load(editable, device=device)
    a, b, grammar = token_of(model, "a"), token_of(model, "b"), compiled(model, regex="[ab]{4,9}")
    job = {"prompt": PROMPT, "ignore_eos": False, "grammar": grammar}
    [[first, second, own, letter, forced]] = run(
        model.engine,
        [
            job | {"logit_bias": {EOS: 100}},
            job | {"logit_bias": {300: 100}},
            job | {"logit_bias": {350: 100}, "stop_token_ids": [350]},
            job | {"logit_bias": {a: 100}, "stop_token_ids": [a]},
            job | {"stop_token_ids": [a, b]},
        ],
    )
    assert [output.tokens[4:] for output in (first, second, own)] == [[EOS], [300], [350]]
    assert letter.tokens == [b, b, b, b, a]
    assert forced.tokens in ([a], [b])  # with nothing else to take, no row is left empty
    assert {output.finish_reason for output in (first, second, own, letter, forced)} == {"stop"}


def test_the_grammar_wins_over_min_tokens_and_ignore_eos(tiny, device):
    model = load(tiny, device=device)
    job = {"prompt": PROMPT, "ignore_eos": False, "logit_bias": {EOS: 100}, "grammar": compiled(model, regex="a{2,7}")}
    [outputs] = run(
        model.engine, [job | more for more in ({}, {"min_tokens": 5}, {"min_tokens": 12}, {"ignore_eos": True})]
    )
    assert [output.tokens for output in outputs] == [[token_of(model, "a")] * count + [EOS] for count in (2, 5, 7, 7)]
    assert {output.finish_reason for output in outputs} == {"stop"}


def test_logprobs_are_raw_or_renormalised_as_the_mode_says(tiny, reference, device):
    raw = reference.logprobs(PROMPT)[-1]
    for mode in ("raw_logprobs", "processed_logprobs"):
        model = load(tiny, device=device, logprobs_mode=mode)
        job = {"prompt": PROMPT, "logprobs": 5, "temperature": 1.0, "grammar": compiled(model, choice=["a", "b"])}
        [[output]] = run(model.engine, [job])
        total = 0 if mode == "raw_logprobs" else raw[[token_of(model, c) for c in "ab"]].logsumexp(0)
        assert output.logprobs[0].logprob == pytest.approx(float(raw[output.tokens[0]] - total), abs=1e-4)
    assert len(output.logprobs[0].top_tokens) == 2


def test_nan_logits_fail_a_constrained_request_too(tiny, device):
    model = load(tiny, device=device)
    model.engine.store.write([("model.norm.weight", torch.full((64,), torch.nan))], is_checked=True)
    [[output]] = run(model.engine, [{"prompt": PROMPT, "grammar": compiled(model, regex="a+")}])
    assert (output.tokens, output.finish_reason) == ([], "error")


def test_a_grammar_that_fails_half_way_fails_alone(tiny, reference, device):
    model = load(tiny, device=device)
    dead_end = compiled(model, grammar='start: "abc" loop\nloop: loop "x"')
    jobs = [{"grammar": dead_end}, {"grammar": compiled(model, choice=["all is well"])}, {}]
    [[failed, constrained, free], [later]] = run(
        model.engine, [{"prompt": PROMPT} | job for job in jobs], [{"prompt": PROMPT}]
    )
    assert isinstance(failed, GrammarFailed)
    assert model.tokenizer.decode(constrained.tokens[:-1]) == "all is well"
    assert free.tokens == later.tokens == reference.greedy(PROMPT, 16)


@pytest.fixture
def small_lexer(tiny, monkeypatch):
    """A model, jobs whose texts keep adding states to their grammar's lexer, and that grammar's fields."""
    monkeypatch.setattr(matchers, "LLParserLimits", partial(LLParserLimits, max_lexer_states=400))
    model, fields = load(tiny), {"regex": "[ab]*a[ab]{12}c"}
    job = {"prompt": PROMPT, "max_tokens": 100, "temperature": 2.0, "logit_bias": {token_of(model, "c"): -100}}
    return model, [job | {"seed": seed, "grammar": compiled(model, **fields)} for seed in range(4)], fields


def test_requests_outlive_the_lexer_that_they_share(tiny, small_lexer, monkeypatch):
    model, jobs, _ = small_lexer
    [outputs] = run(model.engine, jobs)
    monkeypatch.setattr(matchers, "LLParserLimits", LLParserLimits)
    roomy = compiled(model, regex="[ab]*a[ab]{12}(c)")
    [expected] = run(load(tiny).engine, [job | {"grammar": roomy} for job in jobs])
    assert [output.tokens for output in outputs] == [output.tokens for output in expected]


def test_masks_that_are_tried_again_count_against_the_time_for_recovery(tiny, small_lexer, monkeypatch):
    model, jobs, _ = small_lexer
    compute, replay, clock, tries = masks.MaskWriter._compute, masks.GrammarState.replay, [0], []

    def compute_slowly(writer, work):
        clock[0] += 1
        compute(writer, work)

    monkeypatch.setattr(masks, "time", SimpleNamespace(monotonic=lambda: clock[0], thread_time=int, perf_counter=int))
    monkeypatch.setattr(masks.MaskWriter, "_compute", compute_slowly)
    monkeypatch.setattr(masks.GrammarState, "replay", lambda *args: tries.append(args[1]) or replay(*args))
    [outputs] = run(model.engine, jobs)
    assert set(tries) == {masks._RECOVERY_S} and any(isinstance(output, GrammarFailed) for output in outputs)


def test_a_spoilt_grammar_that_no_step_has_time_for_is_compiled_again(tiny, small_lexer, monkeypatch):
    model, jobs, fields = small_lexer
    monkeypatch.setattr(masks, "_RECOVERY_S", -1)
    [outputs] = run(model.engine, jobs)
    assert all(isinstance(output, GrammarFailed) for output in outputs)
    [[later]] = run(load(tiny).engine, [jobs[0] | {"max_tokens": 5, "grammar": compiled(model, **fields)}])
    assert len(later.tokens) == 5


def test_masks_are_written_off_the_loop_while_the_forward_pass_runs(tiny, monkeypatch):
    model = load(tiny)
    decode = model.engine.executor._worker.graphs[False].decode
    step, write = decode._function, MaskWriter.write
    forwards, threads = threading.Semaphore(0), set()

    def forward(size):
        step(size)
        forwards.release()

    def write_after_forward(self, due):
        assert forwards.acquire(timeout=20)  # the pass would never have run, had it waited for these masks
        threads.add(threading.current_thread())
        return write(self, due)

    decode._function = forward
    monkeypatch.setattr(MaskWriter, "write", write_after_forward)
    [[output]] = run(model.engine, [{"prompt": [1], "grammar": compiled(model, regex="a{5}")}])
    assert len(output.tokens) == 6 and threading.main_thread() not in threads


def test_a_grammar_goes_on_after_a_sleep_and_is_let_go_on_an_abort(tiny, device):
    model = load(tiny, device=device, engine_loop="tests.loops:SlowLoop")
    engine, job = (
        model.engine,
        {"prompt": PROMPT, "max_tokens": 99, "grammar": compiled(model, regex="([a-z][0-9]){30}")},
    )

    async def main():
        async with engine.running():
            expected = await generate(engine, **job)
            kept, dropped = (asyncio.create_task(generate(engine, **job)) for _ in range(2))
            await asyncio.sleep(0.03)
            dropped.cancel()
            await model.control.sleep(1, "keep")
            assert not kept.done()
            await model.control.wake([])
            assert (await kept).tokens == expected.tokens
            await engine.halt()

    asyncio.run(main())
    assert not engine._masking._states and not any(engine.scheduler.cache.pool.holders)


def test_compiled_grammars_are_shared_and_the_least_recent_dropped(tiny, monkeypatch):
    monkeypatch.setattr(compiler, "_CACHED_GRAMMARS", 2)
    model = load(tiny)
    a, b = (weakref.ref(compiled(model, regex=regex)) for regex in "ab")
    assert compiled(model, regex="a") is a()
    held = compiled(model, regex="c")
    wait_until(lambda: b() is None)
    assert compiled(model, regex="a") is a()
    compiled(model, regex="d")
    assert compiled(model, regex="c") is held  # it has left the cache, but whoever holds it keeps it shared


def test_offline(tiny):
    schema = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 3, "maxItems": 3}
    asked = [StructuredOutputsParams(json=schema), StructuredOutputsParams(choice=["yes", "no"]), None]
    with LLM(tiny, device="cpu", num_gpu_blocks_override=64) as llm:
        params = [SamplingParams(max_tokens=300, seed=1, structured_outputs=each) for each in asked]
        listed, chosen, _ = (output.outputs[0].text for output in llm.generate(["a"] * 3, params, use_tqdm=False))
        assert len(json.loads(listed)) == 3 and chosen in ("yes", "no")
        for bad in (StructuredOutputsParams(regex="("), StructuredOutputsParams(regex=5), {"regex": "a"}):
            with pytest.raises(InvalidRequest, match="structured_outputs"):
                llm.generate("a", SamplingParams(structured_outputs=bad))
        begun, tool = [{"role": "assistant", "content": "Once "}], {"type": "function", "function": {"name": "look"}}
        [output] = llm.chat(begun, continue_final_message=True, tools=[tool], use_tqdm=False)
        assert output.prompt.endswith("assistant: Once ") and '"look"' in output.prompt
