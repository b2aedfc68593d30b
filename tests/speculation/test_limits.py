"""No model computes a position beyond its own context."""

import pytest

from monoserve_kernels.gather import gather_inputs
from tests.checkpoints import edit_json, random_tokens
from tests.engines import load, run
from tests.speculation.drafts import make_head, make_near_copy
from tests.speculation.steps import LETTERS, drafting, plain_outputs, record_runs

LIMIT = 41
LOOPS = ["sync", "overlap", "tests.loops:DeepLoop"]
BIAS = {LETTERS[0]: 9.0, LETTERS[1]: 8.0}


def record_positions(monkeypatch, engine):
    """Records the positions of the tokens that the target is given, and of those that the drafter is given."""
    state, by_target, by_drafter = engine.executor._worker.model.state, set(), set()

    def gather_and_record(tokens, batch, table, *rest):
        gather_inputs(tokens, batch, table, *rest)
        if table.pages is state.table.pages:  # or it is another engine's
            positions = by_target if table is state.table else by_drafter
            positions.update(batch.positions[: int(batch.live)].tolist())

    monkeypatch.setattr("monoserve.models.kv_cache.gather_inputs", gather_and_record)
    return by_target, by_drafter


def jobs_of(lengths, **more):
    return [
        {"prompt": random_tokens(length - 2, length) + LETTERS[:2], "logit_bias": BIAS} | more for length in lengths
    ]


@pytest.mark.parametrize("loop", LOOPS)
def test_drafts_shrink_at_the_targets_context_limit(tiny, drafter, monkeypatch, loop):
    jobs = jobs_of([20, 23, LIMIT - 4, LIMIT - 3, LIMIT - 2, LIMIT - 1], max_tokens=None)
    expected = plain_outputs(tiny, jobs, max_model_len=LIMIT)
    engine = load(tiny, max_model_len=LIMIT, engine_loop=loop, **drafting(drafter, depth=4)).engine
    runs, (by_target, by_drafter) = record_runs(engine), record_positions(monkeypatch, engine)
    for job, [output], plain in zip(jobs, run(engine, *([job] for job in jobs)), expected, strict=True):
        assert (output.tokens, output.finish_reason) == (plain.tokens, "length")
        assert len(job["prompt"] + output.tokens) == LIMIT
    assert max(by_target | by_drafter) == LIMIT - 2  # the last token is never fed back
    assert {1, 2, 4} <= {each.depth for each in runs}
    assert any(len(each.tokens) > 1 for each in runs)


def go_past_the_drafters_limit(tiny, engine):
    jobs, runs = jobs_of([20, 23, LIMIT - 3, LIMIT - 2, LIMIT, LIMIT + 30], max_tokens=30), record_runs(engine)
    expected = [output.tokens for output in plain_outputs(tiny, jobs)]
    *alone, together = run(engine, *([job] for job in jobs), [job | {"cache_salt": "together"} for job in jobs])
    assert [output.tokens for [output] in alone] == [output.tokens for output in together] == expected
    assert max(len(each.sequence.request.prompt) + each.start + each.depth for each in runs) == LIMIT
    assert {1, 2, 4} <= {each.depth for each in runs}
    assert any(len(each.tokens) > 1 for each in runs)


@pytest.mark.parametrize(("loop", "is_in_config"), [(loop, loop != "sync") for loop in LOOPS])
def test_drafts_stop_at_the_draft_models_context_limit(tiny, tmp_path, monkeypatch, loop, is_in_config):
    folder, limit = make_near_copy(tiny, tmp_path), {} if is_in_config else {"max_model_len": LIMIT}
    if is_in_config:
        edit_json(folder / "config.json", max_position_embeddings=LIMIT)
    engine = load(tiny, engine_loop=loop, **drafting({"model": str(folder)}, depth=4, **limit)).engine
    _, positions = record_positions(monkeypatch, engine)
    go_past_the_drafters_limit(tiny, engine)
    assert LIMIT - 3 <= max(positions) < LIMIT


def test_lookups_stop_at_the_length_that_is_given(tiny):
    go_past_the_drafters_limit(tiny, load(tiny, **drafting({"method": "ngram"}, depth=4, max_model_len=LIMIT)).engine)


@pytest.mark.parametrize("layers", [1, 2])
def test_drafts_stop_at_the_heads_context_limit(tiny, tmp_path, monkeypatch, layers):
    folder = make_head(tiny, tmp_path, layers={"max_position_embeddings": LIMIT, "num_hidden_layers": layers})
    engine = load(tiny, **drafting({"model": str(folder)}, depth=4)).engine
    head, positions = engine.executor._worker.drafter._head, {"store": set(), "logits": set()}

    def record(name, function):
        def recorded(tokens, wide, context, **more):
            # A step's batch has one size for both models. What the head is to pass over has no slot, as padding.
            is_live = context.kv.batch.kv_indices[0, : len(tokens)] >= 0
            positions[name].update(context.kv.batch.positions[: len(tokens)][is_live].tolist())
            return function(tokens, wide, context, **more)

        monkeypatch.setattr(head, name, recorded)

    record("store", head.store)
    record("logits", head.logits)
    go_past_the_drafters_limit(tiny, engine)
    assert max(positions["store"]) == LIMIT - 1
    assert LIMIT - 4 <= max(positions["logits"]) < LIMIT
