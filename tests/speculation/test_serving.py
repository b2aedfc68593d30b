"""Stops and metrics, through a real server."""

import gzip
from pathlib import Path

import pytest

from tests.checkpoints import random_tokens
from tests.engines import load, run
from tests.pair.router import Growth, ask, tokens
from tests.servers import thread_server, wait_until
from tests.speculation.steps import LETTERS, SMALL, drafting, record_runs

PROMPT = random_tokens(10) + [LETTERS[i] for i in random_tokens(20, vocab=len(LETTERS))]
BIAS = dict.fromkeys(LETTERS, 50)
DEPTH = 3


@pytest.fixture(scope="module")
def served(tiny, drafter):
    with thread_server(tiny, **drafting(drafter, DEPTH)) as server:
        yield server, record_runs(server.model.engine)


@pytest.fixture(scope="module")
def case(tiny, drafter):
    """A seed, and the output up to a token that first comes in the middle of a run of accepted drafts."""
    engine = load(tiny, **drafting(drafter, DEPTH) | {"max_num_seqs": 32, "num_gpu_blocks_override": 128}).engine
    runs, job = record_runs(engine), {"prompt": PROMPT, "max_tokens": 6, "logit_bias": BIAS, "temperature": 2.0}
    run(engine, [job | {"seed": seed} for seed in range(64)])
    return next(
        (each.sequence.request.seed, each.sequence.output[: at + 1])
        for each in runs
        for at in range(each.start + 1, each.start + len(each.tokens) - 1)
        if each.start == 1 and each.sequence.output[at] not in each.sequence.output[:at]
    )


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("kind", ["string", "token"])
def test_a_stop_inside_an_accepted_draft_cuts_ids_logprobs_and_usage(served, case, reference, kind, stream):
    (server, runs), (seed, kept) = served, case
    text = server.model.tokenizer.decode(kept)
    stop, shown = (text[-2:], text[:-2]) if kind == "string" else (kept[-1], text[:-1])
    options = {"model": "m", "prompt": PROMPT, "max_tokens": 30, "temperature": 2.0, "seed": seed, "logprobs": 1}
    options |= {"logit_bias": BIAS, "stop": stop if kind == "string" else None}
    options["extra_body"] = {"return_token_ids": True, "stop_token_ids": [stop] if kind == "token" else []}
    runs.clear()
    create = server.client().completions.create
    replies = (
        [*create(**options, stream=True, stream_options={"include_usage": True})] if stream else [create(**options)]
    )
    choices = [choice for reply in replies for choice in reply.choices]
    assert runs[0].start < len(kept) - 1 < runs[0].start + len(runs[0].tokens) - 1
    assert "".join(choice.text for choice in choices) == shown
    assert [token for choice in choices for token in choice.token_ids] == kept
    logprobs = [value for choice in choices for value in choice.logprobs.token_logprobs]
    assert logprobs == pytest.approx(reference.score(PROMPT + kept)[len(PROMPT) - 1 :].tolist(), abs=1e-4)
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", stop)
    assert (replies[-1].usage.completion_tokens, replies[-1].usage.total_tokens) == (len(kept), len(PROMPT + kept))
    wait_until(lambda: not server.model.engine.scheduler.has_work)
    assert not any(server.model.engine.scheduler.cache.pool.holders)


def test_the_counters_add_up_to_what_was_generated(tiny, drafter):
    # With one step in flight, none is launched for a request that has ended, so every step gives it one token more.
    with thread_server(tiny, engine_loop="sync", **drafting(drafter, DEPTH)) as server:
        growth, runs = Growth(server), record_runs(server.model.engine)
        output = tokens(server, ask(PROMPT, 60, logit_bias=BIAS, temperature=2.0, seed=1))
        names = ("drafts", "draft_tokens", "verified_tokens", "accepted_tokens")
        drafts, drafted, verified, accepted = (growth[f"spec_decode_num_{name}_total"] for name in names)
        checked_at, accepted_at = (
            [growth[f"spec_decode_num_{name}_tokens_per_pos_total {position}"] for position in range(DEPTH)]
            for name in ("verified", "accepted")
        )
        assert growth["generation_tokens_total"] == len(output) == growth["iteration_tokens_count"] + accepted
    assert drafts == len(runs) == checked_at[0]
    assert drafted == verified == sum(checked_at) == sum(each.depth for each in runs)
    assert accepted_at == [sum(len(each.tokens) > position + 1 for each in runs) for position in range(DEPTH)]
    assert 0 < accepted == sum(accepted_at) < drafted


def test_the_counters_exist_only_with_speculation(tiny):
    with thread_server(tiny, **SMALL) as plain, thread_server(tiny, **drafting({"method": "ngram"})) as server:
        without, added = plain.metrics(), server.metrics()
    assert not any("spec_decode" in name for name in without)
    assert {value for name, value in added.items() if "spec_decode" in name} == {0}


def test_a_lookup_that_finds_nothing_counts_as_no_draft(tiny):
    with thread_server(tiny, **drafting({"method": "ngram"})) as server:
        output = tokens(server, ask([1, 2], 20, repetition_penalty=1e6))
        assert len({1, 2, *output}) == 22
        metrics = server.metrics()
    assert metrics["iteration_tokens_sum"] > 22  # the steps had room for drafts
    assert metrics["spec_decode_num_drafts_total"] == metrics["spec_decode_num_draft_tokens_total"] == 0


def test_a_profile_counts_each_step_once_with_drafts_and_a_grammar(tiny, near_copy, tmp_path):
    settings = drafting({"model": str(near_copy)}) | {"profiler_config": {"torch_profiler_dir": str(tmp_path)}}
    with thread_server(tiny, **settings) as server:
        server.post("/start_profile", {"max_iterations": 4})
        server.post("/v1/completions", {"prompt": "a", "max_tokens": 40, "structured_outputs": {"regex": "[a-c]{99}"}})
        server.post("/stop_profile")
        [report] = server.call("/profile")[1]["traces"]
    assert report["summary"]["steps"] == report["steps"] == 4
    assert b"compute: draft" in gzip.decompress(Path(report["trace"]).read_bytes())
