"""Drafts with other kinds of models, adapters, the host tier and hidden states."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tests.checkpoints import VOCAB, Reference, make_checkpoint, random_tokens
from tests.connectors.states import UNSAVED, WITH_OUTPUT, assert_saves
from tests.engines import load, run
from tests.lora.adapters import assert_greedy, make_adapter, reference_for, serving
from tests.pair.legs import ask, tokens
from tests.servers import thread_server, wait_until
from tests.speculation.drafts import make_head
from tests.speculation.steps import (
    JOBS,
    LURE,
    assert_some_stood_and_some_fell,
    drafting,
    make_drafter,
    plain_outputs,
    record_runs,
)
from tests.test_engine import assert_same

SOME = JOBS[1:4]  # they cross the window of 40, in the prompt or in a draft


def assert_same_as_plain(folder, drafter, jobs, **settings):
    engine = load(folder, **drafting(drafter) | settings).engine
    [outputs] = run(engine, jobs)
    for output, plain in zip(outputs, plain_outputs(folder, jobs, **settings), strict=True):
        assert_same(output, plain)
    assert_some_stood_and_some_fell(engine)
    return outputs


@pytest.mark.parametrize("architecture", ["Qwen3Moe", "Gemma3Text"], ids=["experts", "windows"])
def test_other_architectures(tmp_path, method, architecture, device):
    target = make_checkpoint(tmp_path / "target", architecture)
    outputs = assert_same_as_plain(target, make_drafter(method, target, tmp_path / "drafter"), SOME, device=device)
    assert_greedy(Reference(target), SOME[0]["prompt"], outputs[0].tokens)


@pytest.mark.usefixtures("with_fp8")
def test_fp8_kv(tiny, drafter):
    # A last bit can tip a value to the next FP8 one, which moves a logprob by more than `assert_same` allows.
    assert_same_as_plain(tiny, drafter, [job | {"logprobs": None} for job in SOME], kv_cache_dtype="fp8")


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


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return {name: make_adapter(tmp_path_factory.mktemp(name), tiny, seed) for seed, name in enumerate("ab")}


def test_adapters(tiny, drafter, adapters, device):
    engine = load(tiny, device=device, **drafting(drafter), **serving(adapters, max_loras=2)).engine
    names, prompt, runs = ["a", None, "b"], random_tokens(30), record_runs(engine)
    job = {"prompt": prompt, "max_tokens": 24, "logit_bias": LURE}
    [outputs] = run(engine, [job | {"adapter": name and engine.adapters.named(name)} for name in names])
    for name, output in zip(names, outputs, strict=True):
        scores = reference_for(tiny, adapters.get(name)).logprobs(prompt + output.tokens)[len(prompt) - 1 : -1]
        scores[:, list(LURE)] += torch.tensor(list(LURE.values()))
        assert scores.argmax(1).tolist() == output.tokens
    assert len({tuple(output.tokens) for output in outputs}) == len(names)
    assert {1, 2} <= {len(each.tokens) for each in runs if each.sequence.request.adapter}


def test_blocks_that_drafts_filled_come_back_from_the_host_tier(tiny, drafter):
    first = JOBS[2] | {"max_tokens": 40}
    later = first | {"prompt": first["prompt"] + plain_outputs(tiny, [first])[0].tokens}
    engine = load(tiny, kv_offload_gb=0.001, **drafting(drafter) | {"num_gpu_blocks_override": 8}).engine
    crowding_out = {"prompt": random_tokens(126, 1), "max_tokens": 2}
    _, _, [output] = run(engine, [first], [crowding_out], [later])
    assert output.num_cached == engine.meter.metrics.totals.fetched_tokens == 64
    assert_same(output, *plain_outputs(tiny, [later]))
    assert_some_stood_and_some_fell(engine)


def check_hidden_states(tiny, reference, drafter, folder, layers):
    """One request saves its output's states too, while others draft in the same steps."""
    bias = {str(token): value for token, value in LURE.items()}
    bodies = [ask(random_tokens(20 + i, i), 24, logit_bias=bias) for i in range(3)]
    settings = drafting(drafter) | {"hidden_states_layers": layers, "hidden_states_dir": str(folder)}
    with thread_server(tiny, **settings) as server, ThreadPoolExecutor(3) as pool:
        engine = server.model.engine
        runs = record_runs(engine)
        server.post("/pause")
        unsaved = pool.submit(tokens, server, bodies[0] | UNSAVED)
        saved = [
            pool.submit(assert_saves, server, body, reference, layers) for body in (bodies[1] | WITH_OUTPUT, bodies[2])
        ]
        wait_until(lambda: engine.scheduler.num_waiting == len(bodies))
        server.post("/resume")
        outputs = [unsaved.result(), *(each.result()[0]["choices"][0]["token_ids"] for each in saved)]
    jobs = [{"prompt": body["prompt"], "max_tokens": 24, "logit_bias": LURE} for body in bodies]
    assert outputs == [output.tokens for output in plain_outputs(tiny, jobs)]
    assert any(len(each.company) == len(bodies) and len(each.tokens) > 1 for each in runs)
    assert_some_stood_and_some_fell(engine)


def test_hidden_states(tiny, reference, drafter, tmp_path):
    check_hidden_states(tiny, reference, drafter, tmp_path / "states", [1, 2])


@pytest.mark.parametrize("layers", [[0, 2], [1]], ids=["that-layer-too", "another-layer"])
def test_hidden_states_beside_a_head_that_reads_the_last_layer(tiny, reference, tmp_path, layers):
    head = make_head(tiny, tmp_path / "head", eagle_aux_hidden_state_layer_ids=[0, 2])
    check_hidden_states(tiny, reference, {"model": str(head)}, tmp_path / "states", layers)
