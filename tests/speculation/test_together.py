"""What tests/combinations leaves out: drafts with windows, with other vocabularies, and with layers that are saved."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tests.checkpoints import VOCAB, Reference, make_checkpoint, random_tokens
from tests.connectors.states import UNSAVED, WITH_OUTPUT, assert_saves
from tests.engines import load, run
from tests.lora.adapters import assert_greedy
from tests.pair.router import ask, tokens
from tests.servers import thread_server, wait_until
from tests.speculation.drafts import make_head
from tests.speculation.steps import (
    JOBS,
    LURE,
    assert_some_accepted_and_some_rejected,
    drafting,
    make_drafter,
    plain_outputs,
    record_runs,
)
from tests.test_engine import assert_same

SOME = JOBS[1:4]  # they cross the window of 40, in the prompt or in a draft


def test_windows(tmp_path, method, device):
    target = make_checkpoint(tmp_path / "target", "Gemma3Text")
    engine = load(target, device=device, **drafting(make_drafter(method, target, tmp_path / "drafter"))).engine
    [outputs] = run(engine, SOME)
    for output, plain in zip(outputs, plain_outputs(target, SOME, device=device), strict=True):
        assert_same(output, plain)
    assert_some_accepted_and_some_rejected(engine)
    assert_greedy(Reference(target), SOME[0]["prompt"], outputs[0].tokens)


@pytest.mark.parametrize("size", [VOCAB - 48, VOCAB + 48])
def test_a_draft_model_with_other_padding(tiny, tmp_path, size, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    torch.manual_seed(0)
    model.resize_token_embeddings(size, mean_resizing=False)
    model.lm_head.weight.data[VOCAB:] *= 1000  # it would draft nothing but its padding, if that were let through
    model.save_pretrained(tmp_path)
    beyond = {"prompt": [VOCAB - 2, 3, VOCAB - 3], "max_tokens": 20, "logit_bias": {VOCAB - 2: 4.0}}
    engine = load(tiny, device=device, **drafting({"model": str(tmp_path)})).engine
    runs, jobs = record_runs(engine), [*SOME, beyond]
    [outputs] = run(engine, jobs)
    for output, plain in zip(outputs, plain_outputs(tiny, jobs), strict=True):
        assert_same(output, plain)
    assert VOCAB - 2 in outputs[-1].tokens
    assert any(len(each.tokens) > each.depth for each in runs)
    assert all(len(each.tokens) > each.depth for each in runs) == (size > VOCAB)


@pytest.mark.parametrize("layers", [[0, 2], [1]], ids=["that-layer-too", "another-layer"])
def test_hidden_states_beside_a_head_that_reads_the_last_layer(tiny, reference, tmp_path, layers):
    """One request saves its output's states too, while others draft in the same steps."""
    head = make_head(tiny, tmp_path / "head", eagle_aux_hidden_state_layer_ids=[0, 2])
    bias = {str(token): value for token, value in LURE.items()}
    bodies = [ask(random_tokens(20 + i, i), 24, logit_bias=bias) for i in range(3)]
    settings = drafting({"model": str(head)}) | {"hidden_states_layers": layers, "hidden_states_dir": str(tmp_path)}
    with thread_server(tiny, **settings) as server, ThreadPoolExecutor(3) as pool:
        engine = server.model.engine
        runs = record_runs(engine)
        server.post("/pause")
        unsaved = pool.submit(tokens, server, bodies[0] | UNSAVED)
        saved = [
            pool.submit(assert_saves, server, body, reference, layers) for body in (bodies[1] | WITH_OUTPUT, bodies[2])
        ]
        wait_until(lambda: engine.scheduler.table.num_waiting == len(bodies))
        server.post("/resume")
        outputs = [unsaved.result(), *(each.result()[0]["choices"][0]["token_ids"] for each in saved)]
    jobs = [{"prompt": body["prompt"], "max_tokens": 24, "logit_bias": LURE} for body in bodies]
    assert outputs == [output.tokens for output in plain_outputs(tiny, jobs)]
    assert any(len(each.company) == len(bodies) and len(each.tokens) > 1 for each in runs)
    assert_some_accepted_and_some_rejected(engine)
