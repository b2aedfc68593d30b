"""New weights without a restart, over HTTP."""

import http.client
import os
import shutil
import threading

import pytest
import torch
from safetensors.torch import save

from monoserve import LLM
from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.models import shards
from monoserve.runner import weight_store
from tests.checkpoints import Reference, edit_json, make_checkpoint
from tests.operate.traffic import PROMPT, begin, cached_in, complete, in_background, is_sleeping, queue, tokens_of
from tests.quantized import FP8, quantize_checkpoint, read_all, rewrite
from tests.servers import thread_server

NORM = "model.norm.weight"


def version(server):
    return server.post("/weight_info", None)["weight_version"]


def assert_serves(server, model, weight_version):
    reply = complete(server)
    assert tokens_of(reply) == model.greedy(PROMPT, 12)
    assert (reply["weight_version"], version(server), "weight_versions" in reply) == (weight_version,) * 2 + (False,)
    return reply


def halves(model):
    pairs = list(model.model.state_dict().items())
    return save(dict(pairs[::2])), save(dict(pairs[1::2]))


@pytest.mark.parametrize("route", ["disk", "rpc", "body"])
def test_new_weights_are_served_with_no_old_kv(server, reference, trained, trained_reference, route):
    assert_serves(server, reference, "default")
    path, body = {
        "disk": ("/update_weights_from_disk", {"model_path": str(trained)}),
        "rpc": ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(trained)}}),
        "body": ("/update_weights", save(trained_reference.model.state_dict())),
    }[route]
    new = server.post(path, body)["weight_version"]
    assert new.isdigit()
    assert cached_in(assert_serves(server, trained_reference, new)) == 0
    assert reference.greedy(PROMPT, 12) != trained_reference.greedy(PROMPT, 12)
    server.post("/sleep")
    server.post("/wake_up")
    assert_serves(server, trained_reference, new)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_kept_across_an_update_recomputes_and_reports_both(
    server, reference, trained, trained_reference, stream
):
    running = begin(server, stream=stream)
    server.post("/pause?clear_cache=false")
    count, late = len(server.model.engine.scheduler.table.running[0].output), queue(server)
    server.post("/update_weights_from_disk", {"model_path": str(trained), "weight_version": "step 7"})
    assert is_sleeping(server)
    server.post("/resume")
    events, before = running.result() if stream else [running.result()], reference.greedy(PROMPT, count)
    tokens = [token for event in events for token in tokens_of(event)]
    assert tokens == before + trained_reference.greedy(PROMPT + before, 150 - count)
    assert (events[-1]["weight_version"], events[-1]["weight_versions"]) == ("step 7", ["default", "step 7"])
    assert events[0]["weight_version"] == ("default" if stream else "step 7")
    assert "weight_versions" not in late.result()


def test_an_update_under_traffic_needs_no_pause(server, trained):
    running = begin(server)
    server.post("/update_weights_from_disk", {"model_path": str(trained), "weight_version": "b"})
    assert (len(tokens_of(running.result())), running.result()["weight_versions"]) == (150, ["default", "b"])


def test_what_does_not_fit_is_refused_before_any_weight_changes(
    server, reference, trained, trained_reference, tmp_path
):
    wider, other_rope = make_checkpoint(tmp_path / "wider", intermediate_size=128), tmp_path / "rope"
    edit_json(shutil.copytree(trained, other_rope) / "config.json", rope_parameters={"rope_theta": 500})
    (shutil.copytree(wider, tmp_path / "bare") / "config.json").unlink()
    os.truncate(sorted(shutil.copytree(trained, tmp_path / "cut").glob("*.safetensors"))[-1], 900)
    for folder, words in {"wider": "mlp_size", "rope": "rope_theta", "bare": "calls for", "cut": "whole"}.items():
        status, message = server.refusal("/update_weights_from_disk", {"model_path": str(tmp_path / folder)})
        assert (status, words in message, "No weight has changed" in message) == (400, True, True)
    good = trained_reference.model.state_dict()
    for body, status, words in [
        (save(good | {"extra": torch.ones(1)}), 400, "no place in the model for extra"),
        (save(good | {NORM: torch.ones(3)}), 400, "calls for [64]"),
        (save(good | {NORM: torch.ones(64).int()}), 400, "I32"),
        (save(good)[:-1], 400, "the body is not a whole safetensors file"),
        (save({}), 400, "holds no weights"),
        (b"", 400, "the body is not"),
        ({"update_info": {}}, 403, "safetensors body"),
    ]:
        refusal = server.refusal("/update_weights", body)
        assert (refusal[0], words in refusal[1]) == (status, True), refusal
    assert server.refusal("/update_weights?weight_version=", save(good))[0] == 400
    assert server.refusal("/update_weights?version=1", save(good))[0] == 400
    edit_json(tmp_path / "cut/model.safetensors.index.json", weight_map=[])
    for name in (tmp_path / "typo", tmp_path / ("x" * 300), "~no-such-user/x", tmp_path / "cut"):
        assert server.refusal("/update_weights_from_disk", {"model_path": str(name)})[0] == 400
    assert server.refusal("/update_weights_from_disk", {})[0] == 400
    assert_serves(server, reference, "default")


def test_a_running_server_takes_a_part_only_as_a_whole_update(server, reference, trained_reference):
    first, second = halves(trained_reference)
    assert_serves(server, reference, "default")
    for query in ("", "?complete=false"):
        status, message = server.refusal(f"/update_weights{query}", first)
        assert (status, "/pause" in message, "complete=true" in message) == (409, True, True)
    assert cached_in(assert_serves(server, reference, "default")) > 0
    for half in (first, second):
        server.post("/update_weights?complete=true&weight_version=n", half)
    assert_serves(server, trained_reference, "n")


def test_a_part_that_a_resume_overtakes_is_refused(server, reference, trained_reference, monkeypatch):
    store, arrived, resumed = server.model.engine.store, threading.Event(), threading.Event()
    check = store.check_pushed
    monkeypatch.setattr(store, "check_pushed", lambda file: (arrived.set(), resumed.wait(60), check(file))[-1])
    server.post("/pause")
    push = in_background(server.call, "/update_weights", halves(trained_reference)[0])
    assert arrived.wait(60)
    server.post("/resume")
    resumed.set()
    assert push.result()[0] == 409
    assert_serves(server, reference, "default")


@pytest.mark.parametrize(("stop", "go"), [("/pause", "/resume"), ("/sleep", "/wake_up")])
@pytest.mark.parametrize("ending", ["last part", "whole checkpoint"])
def test_no_step_runs_before_an_announced_part(server, trained, trained_reference, stop, go, ending):
    first, second = halves(trained_reference)
    server.post(stop)
    server.post("/update_weights?complete=false", first)
    late = queue(server)
    assert server.post(go)["waiting_for"] == ["new_weights"]
    server.post("/update_weights", second)
    assert (is_sleeping(server), late.done()) == (True, False)
    if ending == "last part":
        server.post("/update_weights?complete=true", second)
    else:
        server.post("/update_weights_from_disk", {"model_path": str(trained)})
    assert tokens_of(late.result()) == trained_reference.greedy(PROMPT, 12)


def spoiled(tensor, value):
    tensor = tensor.clone()
    tensor.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.bfloat16, torch.nan),
        (torch.bfloat16, -torch.nan),
        (torch.float16, -torch.inf),
        (torch.float32, torch.inf),
        (torch.float64, -1e39),  # beyond the served float32
    ],
    ids=str,
)
def test_weights_that_are_not_finite_change_nothing(server, reference, trained, tmp_path, monkeypatch, dtype, value):
    monkeypatch.setattr(shards, "_PIECE", 2**12)
    weights, name = read_all(trained), "model.layers.1.mlp.down_proj.weight"
    weights[name] = spoiled(weights[name].to(dtype), value)
    folder = str(rewrite(trained, tmp_path / "m", weights))
    for path, body in [
        ("/update_weights", save(weights)),
        ("/update_weights_from_disk", {"model_path": folder}),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}}),
    ]:
        status, message = server.refusal(path, body)
        assert (status, name in message, "not finite" in message) == (400, True, True)
    assert_serves(server, reference, "default")


def test_scales_and_conversions_must_be_finite_too(editable, tmp_path, device):
    folder, _ = quantize_checkpoint(editable, "rows")
    good, name = read_all(folder), "model.layers.0.mlp.up_proj.weight"
    scale, settings = f"{name}_scale", {"dtype": "float16", "max_num_seqs": 2, "max_num_batched_tokens": 48}
    with LLM(folder, device=device, num_gpu_blocks_override=16, **settings) as llm:
        held = {name: weight.values for name, weight in llm._model.engine.store.weights.by_name.items()}
        before = save({name: values.clone() for name, values in held.items()})
        for bad in [
            {NORM: spoiled(good[NORM], -7e4)},
            {name: spoiled(good[name].float(), torch.nan).to(FP8)},
            {scale: spoiled(good[scale], torch.inf)},
            {scale: spoiled(good[scale], torch.nan)},
            {scale: spoiled(good[scale], 200)},  # times 448
        ]:
            with pytest.raises(InvalidRequest, match=r"not finite.*No weight has changed"):
                llm.update_weights({name: tensor.to(device) for name, tensor in (good | bad).items()})
            (tmp_path / "body").write_bytes(save(good | bad))
            with pytest.raises(StartupError, match="not finite"):
                llm._model.engine.store.check_pushed(tmp_path / "body")
        with pytest.raises(InvalidRequest, match=r"not finite.*Nothing has changed"):
            llm.update_weights(iter([(NORM, good[NORM] * torch.nan)]))
        assert save({name: values.clone() for name, values in held.items()}) == before
        llm.update_weights(good | {NORM: spoiled(good[NORM], -65504)})


def test_a_checkpoint_that_diverged_during_a_sleep_is_not_woken(server, editable, tiny):
    server.post("/update_weights_from_disk", {"model_path": str(editable)})
    server.post("/sleep?level=2")
    shutil.rmtree(editable)
    rewrite(tiny, editable, read_all(tiny) | {NORM: torch.full([64], torch.nan)})
    status, message = server.refusal("/wake_up")
    assert (status, "not finite" in message) == (409, True)


def test_a_hub_model_stays_on_its_commit(tiny, trained, reference, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cached = tmp_path / "models--org--model"
    (cached / "refs").mkdir(parents=True)
    shutil.copytree(tiny, cached / "snapshots" / ("a" * 40))
    newer = shutil.copytree(trained, cached / "snapshots" / ("b" * 40))
    edit_json(newer / "config.json", rope_parameters={"rope_theta": 500})
    (cached / "refs/main").write_text("a" * 40)
    with thread_server("org/model", download_dir=str(tmp_path)) as server:
        (cached / "refs/main").write_text("b" * 40)
        assert_serves(server, reference, server.post("/collective_rpc", {"method": "reload_weights"})["weight_version"])
        assert "rope_theta" in server.refusal("/update_weights_from_disk", {"model_path": "org/model"})[1]
        next((cached / "snapshots" / ("a" * 40)).glob("*.safetensors")).unlink()
        assert server.refusal("/collective_rpc", {"method": "reload_weights"})[0] == 400


def test_a_folder_is_not_reloaded_under_its_old_config(editable):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}
    dynamic = {"rope_type": "dynamic", "factor": 2.0}
    for served, changes, words in [
        (yarn, {"rope_parameters": yarn | {"attn_factor": 0.5}}, "attention_factor"),
        (dynamic, {"max_position_embeddings": 64}, "max_positions"),
        (yarn, {"eos_token_id": [5, 399]}, "eos_token_id 5"),
        (yarn, {"quantization_config": {"quant_method": "fp8", "weight_block_size": [100, 100]}}, "blocks of"),
    ]:
        original = (editable / "config.json").read_text()
        edit_json(editable / "config.json", rope_parameters=served)
        with thread_server(editable) as server:
            edit_json(editable / "config.json", **changes)
            status, message = server.refusal("/collective_rpc", {"method": "reload_weights"})
        assert (status, words in message) == (400, True)
        (editable / "config.json").write_text(original)


def test_a_checkpoint_may_name_any_token_that_ends_a_reply_already(editable):
    edit_json(editable / "generation_config.json", eos_token_id=5)
    with thread_server(editable) as server:
        edit_json(editable / "config.json", eos_token_id=5)
        server.post("/collective_rpc", {"method": "reload_weights"})


def test_a_body_that_breaks_off_or_is_far_too_large_changes_nothing(server, reference, trained_reference):
    body = save(trained_reference.model.state_dict())
    for length, sent in ((len(body), body[:-100]), (2**40, bytes(2**23))):
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        connection.request("POST", "/update_weights", sent, {"Content-Length": str(length)})
        if length != len(body):
            assert connection.getresponse().status == 413
        connection.close()
    assert_serves(server, reference, "default")


def test_other_routes_of_vllms(server, reference):
    for path in ("/start_weight_update", "/finish_weight_update"):
        status, message = server.refusal(path, {})
        assert (status, "/update_weights" in message) == (403, True)
    assert server.refusal("/collective_rpc", {"method": "save_sharded_state"})[0] == 501
    assert server.refusal("/collective_rpc", {})[0] == 400
    assert server.post("/update_weight_version", {"new_version": "v2"}) == {"success": True, "new_version": "v2"}
    assert_serves(server, reference, "v2")
    server.post("/update_weight_version", {"new_version": "5000"})
    assert server.post("/collective_rpc", {"method": "reload_weights"})["weight_version"] == "5001"


def test_level_2_wakes_with_the_checkpoint_last_loaded(server, trained, trained_reference):
    server.post("/update_weights_from_disk", {"model_path": str(trained), "weight_version": "b"})
    server.post("/sleep?level=2")
    server.post("/wake_up")
    assert_serves(server, trained_reference, "b")


def test_a_checkpoint_that_changed_or_went_during_a_sleep(server, editable, trained, trained_reference):
    server.post("/update_weights_from_disk", {"model_path": str(editable), "weight_version": "a"})
    server.post("/sleep?level=2")
    shutil.rmtree(editable)
    status, message = server.refusal("/wake_up")
    assert (status, "stays asleep" in message, is_sleeping(server)) == (409, True, True)
    assert not server.model.control._residency.has_kv
    edit_json(shutil.copytree(trained, editable) / "config.json", rope_parameters={"rope_theta": 5})
    assert "rope_theta" in server.refusal("/wake_up")[1]
    shutil.rmtree(editable)
    trained_reference.model.save_pretrained(editable)  # in other shards than before
    server.post("/wake_up")
    assert_serves(server, trained_reference, version(server))
    assert version(server) != "a"


def test_vllms_way_to_reload(server, editable, trained, trained_reference):
    server.post("/update_weights_from_disk", {"model_path": str(editable)})
    server.post("/sleep?level=2")
    server.post("/wake_up?tags=weights")
    shutil.copytree(trained, editable, dirs_exist_ok=True)
    reply = server.post("/collective_rpc", {"method": "reload_weights"})
    assert (reply["results"], is_sleeping(server)) == ([None], True)
    server.post("/wake_up?tags=kv_cache")
    assert_serves(server, trained_reference, reply["weight_version"])


def test_after_pushed_weights_level_2_waits_for_all_new_ones(server, trained_reference):
    server.post("/update_weights?complete=true", save({NORM: torch.ones(64)}))
    server.post("/sleep?level=2")
    late = queue(server)
    assert server.post("/wake_up") == {"status": "sleeping", "tags": None, "waiting_for": ["new_weights"]}
    first, second = halves(trained_reference)
    assert server.post("/update_weights", first)["missing"] == 10
    assert (is_sleeping(server), late.done()) == (True, False)
    assert server.post("/update_weights?weight_version=n", second) == {
        "success": True,
        "weight_version": "n",
        "missing": 0,
    }
    assert tokens_of(late.result()) == trained_reference.greedy(PROMPT, 12)


@pytest.mark.parametrize("level", [1, 2])
def test_an_update_wakes_only_the_weights(server, trained_reference, level):
    server.post(f"/sleep?level={level}")
    for half in halves(trained_reference):
        server.post("/update_weights?weight_version=n", half)
    assert server.model.control.waiting_for == ["kv_cache", "scheduling"]
    server.post("/sleep")
    server.post("/wake_up")
    assert_serves(server, trained_reference, "n")


def test_weights_that_an_update_left_half_written_are_not_served(
    server, trained, trained_reference, monkeypatch, tmp_path
):
    folder, read_into = shutil.copytree(trained, tmp_path / "new"), weight_store.read_into

    def rewritten_meanwhile(targets, stream):
        read_into(targets[:5], stream)
        os.utime(next(folder.glob("*.safetensors")), (0, 0))

    with monkeypatch.context() as patch:
        patch.setattr(weight_store, "read_into", rewritten_meanwhile)
        status, message = server.refusal("/update_weights_from_disk", {"model_path": str(folder)})
    assert (status, "must be sent again" in message) == (400, True)
    late = queue(server)
    assert server.post("/wake_up")["waiting_for"] == ["new_weights"]
    server.post("/update_weights_from_disk", {"model_path": str(folder)})
    assert tokens_of(late.result()) == trained_reference.greedy(PROMPT, 12)


def test_level_2_restores_tied_weights_and_scaled_rope(tmp_path, device):
    rope = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1000, "original_max_position_embeddings": 512}
    folder = make_checkpoint(tmp_path, "Qwen2", tie_word_embeddings=True, rope_parameters=rope)
    model = Reference(folder)
    scores = pytest.approx(model.score(PROMPT).tolist(), abs=1e-4)
    with thread_server(folder, device=device, max_num_seqs=2, max_num_batched_tokens=48) as server:

        def cycle():
            server.post("/sleep?level=2")
            return server.post("/wake_up")["status"]

        def scored():
            return complete(server, max_tokens=0, echo=True, logprobs=0)["choices"][0]["logprobs"]["token_logprobs"][1:]

        assert (cycle(), scored()) == ("awake", scores)
        weights = {name: weight.clone() for name, weight in model.model.state_dict().items()}
        assert "ties" in server.refusal("/update_weights", save(weights | {"lm_head.weight": torch.ones(400, 64)}))[1]
        server.post("/update_weights", save(weights))
        assert cycle() == "sleeping"
        del weights["model.embed_tokens.weight"]  # as safetensors' save_model does
        server.post("/update_weights", save(weights))
        assert scored() == scores


def test_dummy_weights_come_back_the_same(tiny):
    with thread_server(tiny, load_format="dummy") as server:
        before = complete(server, logprobs=0)["choices"]
        server.post("/sleep?level=2")
        server.post("/wake_up")
        assert complete(server, logprobs=0)["choices"] == before
