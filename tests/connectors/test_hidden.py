"""Saved hidden states against transformers'."""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from monoserve import LLM, SamplingParams
from monoserve.core.errors import InvalidRequest
from monoserve.models.decoder import Decoder
from tests.checkpoints import SMOLLM, Reference, random_tokens
from tests.connectors.states import UNSAVED, WITH_OUTPUT, assert_file, assert_saves, assert_states, path_of
from tests.lora.adapters import assert_greedy
from tests.pair.router import PATH, Growth, ask, send_only, tokens, wait_until_quiet
from tests.servers import wait_until

LAYERS = (0, 1, 3, 4)
SMALL = {"device": "cpu", "block_size": 16, "num_gpu_blocks_override": 64, "max_num_batched_tokens": 32}


@pytest.fixture
def saving(start, deep, folder):
    defaults = {"hidden_states_dir": str(folder), "hidden_states_layers": "4,0,3,1,3", "max_num_batched_tokens": 64}
    return lambda model=deep, **settings: start(model, **defaults | settings)


@pytest.mark.parametrize("loop", ["overlap", "sync", "tests.loops:DeepLoop"])
def test_prompts_of_one_token_to_many_chunks(saving, deep_reference, device, loop):
    server = saving(device=device, engine_loop=loop)
    for length, max_tokens in ((1, 1), (16, 0), (64, 1), (65, 3), (700, 2)):
        prompt = random_tokens(length, seed=length)
        reply, error = assert_saves(server, ask(prompt, max_tokens), deep_reference, LAYERS)
        assert reply["choices"][0]["token_ids"] == (deep_reference.greedy(prompt, max_tokens) if max_tokens else [])
        print(f"{length} tokens: worst relative error {error:.1e}")
    with safe_open(path_of(reply), "pt") as file:
        assert file.metadata() == {"layers": "0,1,3,4"}
    assert server.metrics()["hidden_states_saved_tokens_total"] == 846


def test_a_cached_prefix_is_computed_again_and_stays_cached_for_others(saving, deep_reference, device):
    server, prompt = saving(device=device), random_tokens(150)
    assert "kv_transfer_params" not in server.post(PATH, ask(prompt[:100], **UNSAVED))
    reply, error = assert_saves(server, ask(prompt), deep_reference, LAYERS)
    print(f"worst relative error {error:.1e}")
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert server.post(PATH, ask(prompt, **UNSAVED))["usage"]["prompt_tokens_details"]["cached_tokens"] == 144


@pytest.mark.parametrize("settings", [{}, {"enable_prefix_caching": False}, {"kv_offload_gb": 0.01}], ids=str)
def test_concurrent_requests_that_preempt_each_other(saving, deep_reference, folder, device, settings):
    server, rng = saving(device=device, num_gpu_blocks_override=14, **settings), random.Random(0)
    kinds = [WITH_OUTPUT, WITH_OUTPUT, {}, UNSAVED] * 3
    bodies = [ask(random_tokens(rng.randrange(5, 90), seed), 40, **kind) for seed, kind in enumerate(kinds)]

    def send(body):
        if body.get("kv_transfer_params") == UNSAVED["kv_transfer_params"]:
            return server.post(PATH, body), 0
        return assert_saves(server, body, deep_reference, LAYERS)

    with ThreadPoolExecutor(len(bodies)) as threads:
        replies, errors = zip(*threads.map(send, bodies), strict=True)
    print(f"worst relative error {max(errors):.1e}; {server.metrics()['num_preemptions_total']} preemptions")
    assert server.metrics()["num_preemptions_total"] > 1
    for body, reply in zip(bodies, replies, strict=True):
        assert_greedy(deep_reference, body["prompt"], reply["choices"][0]["token_ids"])
        assert reply["usage"]["completion_tokens"] == 40
    assert len(os.listdir(folder)) == 9


@pytest.mark.parametrize("call", ["/sleep?level=1", "/reset_prefix_cache?reset_running_requests=true"])
def test_a_prompt_that_is_preempted_half_way(saving, deep_reference, device, call):
    server = saving(device=device, max_num_batched_tokens=8, engine_loop="tests.loops:CrawlingLoop")
    with ThreadPoolExecutor(1) as thread:
        saved = thread.submit(assert_saves, server, ask(random_tokens(400), **WITH_OUTPUT), deep_reference, LAYERS)
        wait_until(lambda: server.metrics()["iteration_tokens_count"] > 6)
        server.post(call)
        assert not server.metrics()["prompt_tokens_total"], "the prompt was through already"
        server.post("/wake_up")
        print(f"worst relative error {saved.result()[1]:.1e}")


def test_new_weights_within_a_prompt_leave_no_row_of_the_old(saving, tiny, trained, trained_reference):
    settings = {"max_num_batched_tokens": 8, "engine_loop": "tests.loops:CrawlingLoop"}
    server = saving(tiny, hidden_states_layers=[1, 2], **settings)
    with ThreadPoolExecutor(1) as thread:
        saved = thread.submit(assert_saves, server, ask(random_tokens(400)), trained_reference, (1, 2))
        wait_until(lambda: server.metrics()["iteration_tokens_count"] > 6)
        server.post("/update_weights_from_disk", {"model_path": str(trained)})
        saved.result()


def test_a_stop_string_cuts_the_rows_where_it_cuts_the_reply(saving, deep_reference):
    server, prompt = saving(engine_loop="tests.loops:DeepLoop"), random_tokens(20)
    pieces = server.post(PATH, ask(prompt, 30, logprobs=0))["choices"][0]["logprobs"]["tokens"]
    stop = next(piece for piece in pieces[5:] if piece.isalnum())
    reply, _ = assert_saves(server, ask(prompt, 200, stop=stop, **WITH_OUTPUT), deep_reference, LAYERS)
    assert reply["choices"][0]["finish_reason"] == "stop"
    wait_until(lambda: server.metrics()["hidden_states_pool_usage_perc"] == 0)


@pytest.mark.parametrize("with_output", [False, True])
def test_several_prompts_and_choices(saving, deep_reference, folder, with_output):
    prompts, params = [random_tokens(40, 1), random_tokens(70, 2)], {"include_output_tokens": with_output}
    reply = saving().post(PATH, ask(prompts, n=2, temperature=1, kv_transfer_params=params))
    paths = reply["kv_transfer_params"]["hidden_states_paths"]
    assert paths[0] == path_of(reply) and len(os.listdir(folder)) == len(set(paths)) == (4 if with_output else 2)
    for path, choice in zip(paths, reply["choices"], strict=True):
        output = choice["token_ids"][:-1] if with_output else []
        assert_file(path, deep_reference, prompts[choice["index"] // 2] + output, LAYERS)


def test_a_stream_names_the_file_in_its_finishing_chunk(saving, deep_reference):
    server, messages = saving(), [{"role": "user", "content": "Hello"}]
    body = {"messages": messages, "max_tokens": 9, "stream": True, "stream_options": {"include_usage": True}}
    prompt = server.post("/tokenize", {"messages": messages})["tokens"]
    named = 0
    with server.open("/v1/chat/completions", body) as response:
        for chunk in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            if "kv_transfer_params" in chunk:
                assert chunk["choices"][0]["finish_reason"]
                assert_file(path_of(chunk), deep_reference, prompt, LAYERS)
                named += 1
    assert named == 1 and os.path.exists(path_of(server.post("/v1/chat/completions", body)[-2]))


def test_no_client_has_a_say_in_a_name(saving, folder, tmp_path, caplog):
    body = ask([1, 2], request_id="../same", kv_transfer_params={"hidden_states_path": str(tmp_path / "mine")})
    server = saving()
    paths = {Path(path_of(server.post(PATH, body))) for _ in range(2)}
    assert paths == set(folder.iterdir()) and len(paths) == 2 and os.listdir(tmp_path) == [folder.name]
    assert "same" not in str(paths) and "hidden_states_path is ignored" in caplog.text


def test_a_request_that_does_not_end_well_leaves_no_file(saving, folder):
    server = saving(engine_loop="tests.loops:CrawlingLoop")
    connection = send_only(server, ask(random_tokens(100), 900, **WITH_OUTPUT))
    wait_until(lambda: os.listdir(folder))
    assert not list(folder.glob("*.safetensors"))
    connection.close()
    wait_until(lambda: not os.listdir(folder))
    with ThreadPoolExecutor(1) as thread:
        aborted = thread.submit(server.post, PATH, ask(random_tokens(100), 900))
        wait_until(lambda: os.listdir(folder))
        server.post("/abort_requests", {})
        assert "kv_transfer_params" not in aborted.result()
    wait_until(lambda: not os.listdir(folder) and server.metrics()["hidden_states_pool_usage_perc"] == 0)
    wait_until_quiet(server)


def test_what_cannot_be_done_is_refused(saving, start):
    status, message = saving().refusal(PATH, ask([1], kv_transfer_params={"save_hidden_states": "no"}))
    assert status == 400 and "must be true or false" in message
    plain = start()
    status, message = plain.refusal(PATH, ask([1], **WITH_OUTPUT))
    assert status == 400 and "--hidden-states-dir" in message
    assert len(tokens(plain, ask([1], **UNSAVED))) == 6


def test_a_consumer_computes_what_it_saves(saving, start, deep, deep_reference):
    server = saving(prefill_peer=start(deep, kv_role="producer").url, remote_prefill_min_tokens=0)
    growth = Growth(server)
    assert_saves(server, ask(random_tokens(100)), deep_reference, LAYERS)
    assert growth.fetched == 0
    server.post(PATH, ask(random_tokens(100, seed=1), **UNSAVED))
    assert growth.fetched == 100


def test_an_llm_returns_tensors(deep, deep_reference, device):
    prompts = [random_tokens(100), random_tokens(5), random_tokens(9)]
    params = [SamplingParams(n=2, extra_args=extra, ignore_eos=True) for extra in (None, WITH_OUTPUT, UNSAVED)]
    with LLM(deep, hidden_states_layers=[2, 4], dtype="float32", **SMALL | {"device": device}) as llm:
        plain, with_output, unsaved = llm.generate(prompts, params)
        with pytest.raises(InvalidRequest, match="must be true or false"):
            llm.generate([1], SamplingParams(extra_args={"kv_transfer_params": {"save_hidden_states": 0}}))
    assert_states(plain.hidden_states, deep_reference, prompts[0], (2, 4))  # they outlast the LLM
    for choice in with_output.outputs:
        assert_states(choice.hidden_states, deep_reference, prompts[1] + choice.token_ids[:-1], (2, 4))
    assert unsaved.hidden_states is None and plain.kv_transfer_params is None


def test_an_llm_with_vllms_flags_writes_files(deep, deep_reference, folder):
    layers = {"hf_config": {"eagle_aux_hidden_state_layer_ids": [3, 1]}}
    extra = {"shared_storage_path": folder, "num_writer_threads": 2}
    transfer = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
    with LLM(
        deep,
        speculative_config={
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": layers,
        },
        kv_transfer_config=transfer | {"kv_connector_extra_config": extra},
        **SMALL,
    ) as llm:
        [output] = llm.generate([prompt := random_tokens(50)])
    assert_file(path := output.kv_transfer_params["hidden_states_path"], deep_reference, prompt, (1, 3))
    assert {str(each) for each in folder.iterdir()} == {path, f"{path}.lock"} and output.hidden_states is None


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_states_are_as_close_as_transformers_own(saving, deep, deep_reference, device, dtype):
    prompt, kind = random_tokens(200), getattr(torch, dtype)
    ours = load_file(path_of(saving(device=device, dtype=dtype).post(PATH, ask(prompt))))["hidden_states"]
    exact, theirs = (each.hidden_states(prompt)[:, LAYERS] for each in (deep_reference, Reference(deep, kind)))
    assert ours.dtype == kind and (ours.float() - exact).norm() < 2 * (theirs.float() - exact).norm()


@pytest.mark.gpu
def test_steps_stay_graphs(saving, deep_reference, monkeypatch):
    server = saving(device="cuda")
    for name in ("forward", "logits", "finish_all"):  # from now on, only a graph can run the model
        monkeypatch.setattr(Decoder, name, None)
    assert_saves(server, ask(random_tokens(150), 20, **WITH_OUTPUT), deep_reference, LAYERS)


def test_a_real_model():
    with LLM(SMOLLM, hidden_states_layers="2,15,27,30", **SMALL) as llm:
        [output] = llm.generate("The quick brown fox jumps over the lazy dog. " * 8, SamplingParams(max_tokens=1))
    error = assert_states(output.hidden_states, Reference(SMOLLM), output.prompt_token_ids, (2, 15, 27, 30))
    print(f"worst relative error {error:.1e}")
