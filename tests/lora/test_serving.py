"""Adapters over HTTP."""

import gc
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from monoserve.models.peft import PeftFolder
from tests.checkpoints import random_tokens
from tests.lora.adapters import assert_greedy, reference_for, serving
from tests.pair.router import PATH, ask, send_only, tokens, wait_for_metric, wait_until_quiet
from tests.servers import thread_server, wait_until

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
CHANGEABLE = {"allow_runtime_lora_updating": True, "served_model_name": ["m", "alias"]}
CHAT = [{"role": "user", "content": "Hello there"}]


@pytest.fixture(scope="module")
def server(tiny, folders):
    with thread_server(tiny, **serving(folders, max_loras=2, **CHANGEABLE)) as server:
        yield server


def change(server, path, name, folder=None, headers=None, **fields):
    with server.open(path, {"lora_name": name, "lora_path": folder and str(folder)} | fields, headers) as response:
        assert (response.status, response.read()[:8]) == (200, b"Success:")


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_model_chooses_the_adapter_on_every_route(server, tiny, folders):
    client, texts = server.client(), set()
    prompt = server.post("/tokenize", {"model": "a", "messages": CHAT})["tokens"]
    assert server.post("/v1/chat/completions/render", {"model": "b", "messages": CHAT})["model"] == "b"
    assert server.post("/v1/completions/render", {"model": "c", "prompt": prompt})[0]["token_ids"] == prompt
    for name in (*folders, "alias"):
        options = {"model": name, "temperature": 0, "extra_body": {"return_token_ids": True}}
        completion = client.completions.create(prompt=prompt, max_tokens=16, **options)
        assert_greedy(reference_for(tiny, folders.get(name)), prompt, completion.choices[0].token_ids)
        chunks = list(client.chat.completions.create(messages=CHAT, max_tokens=16, stream=True, **options))
        response = client.responses.create(model=name, input=CHAT, temperature=0, max_output_tokens=16)
        text = completion.choices[0].text
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == response.output_text == text
        assert {completion.model, response.model, *(chunk.model for chunk in chunks)} == {name}
        texts.add(text)
    assert len(texts) == 4
    with pytest.raises(openai.NotFoundError, match="use m or alias or a or b or c"):
        client.completions.create(model="d", prompt="x")


def test_the_log_names_adapters_as_they_come_serve_and_go(tiny, folders, caplog):
    caplog.set_level("INFO", "monoserve")
    with thread_server(tiny, enable_log_requests=True, **serving(folders, **CHANGEABLE)) as server:
        server.post("/v1/completions", {"model": "b", "prompt": "x", "max_tokens": 1})
        change(server, UNLOAD, "b")
    assert f"Loaded the adapter 'b' from '{folders['b']}'" in caplog.text and "Unloaded the adapter 'b'" in caplog.text
    assert [record.fields.get("model") for record in caplog.records if record.msg == "Request"] == ["b", None]


def test_the_list_of_models(server, tiny, folders):
    cards = server.client().models.list().data
    expected = [("m", str(tiny), None), ("alias", str(tiny), None), *((n, str(f), "m") for n, f in folders.items())]
    assert [(card.id, card.root, card.parent) for card in cards] == expected
    assert server.client().models.retrieve("b") == cards[3]


def test_loading_replacing_and_unloading_never_reuse_stale_kv(server, tiny, folders, tmp_path):
    prompt, folder = random_tokens(50, seed=7), tmp_path / "adapter"

    def check(name, num_cached):
        reply = server.post(PATH, ask(prompt, model="org/new"))
        assert_greedy(reference_for(tiny, folders[name]), prompt, reply["choices"][0]["token_ids"])
        assert cached(reply) == num_cached

    tokens(server, ask(prompt))
    change(server, LOAD, "org/new", shutil.copytree(folders["a"], folder))
    check("a", 0)
    shutil.copytree(folders["b"], folder, dirs_exist_ok=True)
    assert server.refusal(LOAD, {"lora_name": "org/new", "lora_path": str(folder)})[0] == 400
    assert server.refusal(LOAD, {"lora_name": "org/new", "lora_path": str(tiny), "load_inplace": True})[0] == 404
    check("a", 48)
    change(server, LOAD, "org/new", folder, load_inplace=True)
    check("b", 0)
    change(server, UNLOAD, "org/new")
    assert server.refusal(PATH, ask(prompt, model="org/new"))[0] == 404
    change(server, LOAD, "org/new", shutil.copytree(folders["c"], folder, dirs_exist_ok=True))
    shutil.rmtree(folder)
    check("c", 0)
    assert server.client().models.retrieve("org/new").root == str(folder)
    change(server, UNLOAD, "org/new")


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (LOAD, {"lora_name": "x"}, 400, "lora_path"),
        (LOAD, {"lora_name": "x", "lora_path": "/no/such/folder"}, 404, "not a folder"),
        (LOAD, {"lora_name": "x", "lora_path": "/" + "x" * 5000}, 404, "not a folder"),
        (LOAD, {"lora_name": "x", "lora_path": "/a\0b"}, 400, "path is a folder"),
        (LOAD, {"lora_name": "x\ny", "lora_path": "/"}, 400, "printable"),
        (LOAD, {"lora_name": "alias", "lora_path": "/", "load_inplace": True}, 400, "the model itself"),
        (UNLOAD, {"lora_name": "m"}, 404, "no adapter named 'm'"),
    ],
)
def test_refused_changes(server, path, body, status, message):
    refusal = server.refusal(path, body)
    assert refusal[0] == status and message in refusal[1]


def test_changes_need_the_flag_and_the_operators_key(start, folders):
    body, admin = {"lora_name": "a", "lora_path": str(folders["a"])}, {"Authorization": "Bearer admin"}
    for settings in ({"enable_lora": True}, CHANGEABLE):
        closed = start(**settings)
        for status, message in (closed.refusal(path, body) for path in (LOAD, UNLOAD)):
            assert status == 403 and "--enable-lora and --allow-runtime-lora-updating" in message
    keyed = start(enable_lora=True, api_key="user", admin_key="admin", **CHANGEABLE)
    assert [keyed.refusal(path, body, {"Authorization": "Bearer user"})[0] for path in (LOAD, UNLOAD)] == [401, 401]
    change(keyed, LOAD, "a", folders["a"], admin)


def test_requests_finish_on_the_weights_that_they_came_for_which_are_then_freed(start, tiny, folders):
    server = start(engine_loop="tests.loops:SlowLoop", **serving({"x": folders["a"]}, **CHANGEABLE))
    prompt, alive = random_tokens(20), []
    with ThreadPoolExecutor(2) as threads:
        alive.append(weakref.ref(server.model.engine.adapters.named("x")))
        running = threads.submit(tokens, server, ask(prompt, 150, model="x"))
        wait_for_metric(server, "num_requests_running", 1)
        server.post("/sleep?level=1")
        change(server, LOAD, "x", folders["b"], load_inplace=True)
        alive.append(weakref.ref(server.model.engine.adapters.named("x")))
        queued = threads.submit(tokens, server, ask(prompt, 20, model="x"))
        wait_for_metric(server, "num_requests_waiting", 2)
        change(server, UNLOAD, "x")
        server.post("/wake_up")
        assert_greedy(reference_for(tiny, folders["a"]), prompt, running.result())
        assert_greedy(reference_for(tiny, folders["b"]), prompt, queued.result())
    wait_until(lambda: not any(adapter() for adapter in alive))


@pytest.mark.parametrize("peer", [None, "fail"])
def test_an_unloaded_adapter_does_not_wait_for_the_cycle_collector(start, stack, folders, trained, peer):
    settings = serving({"x": folders["a"]}, **CHANGEABLE)
    if peer:  # with other weights
        url = start(trained, kv_role="producer", **settings).url
        settings |= {"prefill_peer": url, "remote_prefill_min_tokens": 0, "kv_load_failure_policy": peer}
    server = start(**settings)
    gc.disable()
    stack.callback(gc.enable)
    alive = weakref.ref(server.model.engine.adapters.named("x"))
    server.call(PATH, ask(random_tokens(40), model="x"))
    server.call("/v1/chat/completions", {"model": "x", "messages": [{"role": "user", "content": "a"}], "max_tokens": 2})
    server.call("/v1/responses", {"model": "x", "input": "a", "max_output_tokens": 2})
    change(server, UNLOAD, "x")
    wait_until(lambda: not alive())


def test_steps_go_on_while_an_adapter_is_read(server, folders, monkeypatch):
    pack, reading, done = PeftFolder.pack, threading.Event(), threading.Event()
    monkeypatch.setattr(PeftFolder, "pack", lambda *args: reading.set() or (done.wait(60) and pack(*args)))
    with ThreadPoolExecutor(1) as threads:
        loading = threads.submit(change, server, LOAD, "slow", folders["a"])
        assert reading.wait(60)
        assert len(tokens(server, ask([1], model="a"))) == 6
        assert server.refusal(UNLOAD, {"lora_name": "another"})[0] == 404
        assert server.refusal(PATH, ask([1], model="slow"))[0] == 404
        done.set()
        loading.result()
    change(server, UNLOAD, "slow")


def test_the_metric_names_the_adapters_that_run_and_wait(start, folders):
    server = start(engine_loop="tests.loops:CrawlingLoop", **serving(folders))

    def info():
        with server.open("/metrics") as response:
            [line] = [line for line in response.read().decode().splitlines() if line.startswith("vllm:lora_")]
        series, value = line.split()
        assert abs(float(value) - time.time()) < 60
        return series

    connections = []
    for waiting, name in enumerate("acb"):
        connections.append(send_only(server, ask([1], 1000, model=name)))
        wait_for_metric(server, "num_requests_running", 1)
        wait_for_metric(server, "num_requests_waiting", waiting)
    assert info() == 'vllm:lora_requests_info{max_lora="1",running_lora_adapters="a",waiting_lora_adapters="b,c"}'
    assert len(tokens(server, ask([1], 2))) == 2, "the base model needs no slot"
    for connection in connections:
        connection.close()
    wait_until_quiet(server)
    assert info() == 'vllm:lora_requests_info{max_lora="1",running_lora_adapters="",waiting_lora_adapters=""}'
