"""Hidden states, and a disk that is slow, stuck, full or gone."""

import asyncio
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from monoserve import LLM
from monoserve.api.caller import Caller
from monoserve.connectors.hidden import record
from tests.checkpoints import random_tokens
from tests.connectors.states import UNSAVED, WITH_OUTPUT, assert_file, assert_saves, path_of
from tests.pair.router import PATH, ask, send_only, tokens, wait_until_quiet
from tests.servers import command_server, wait_until

LAYERS = (1, 2)  # 512 bytes a token
ROOM = 128 * 1024


@pytest.fixture
def saving(start, folder):
    defaults = {"hidden_states_dir": str(folder), "hidden_states_layers": LAYERS, "max_num_batched_tokens": 32}
    return lambda **settings: start(**defaults | settings)


@pytest.fixture
def gate(monkeypatch):
    """An event that makes writes hang while it is clear."""
    gate, write = threading.Event(), os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda *arguments: gate.wait() and write(*arguments))
    yield gate
    gate.set()


def is_throttled(server):
    scheduler = server.model.engine.scheduler
    return not scheduler.ring.has_room and not scheduler.has_work


def test_saved_requests_wait_for_a_slow_disk_and_others_do_not(saving, gate, reference, folder, device):
    server = saving(device=device)
    bodies = [ask(random_tokens(200, seed), 40, **WITH_OUTPUT) for seed in range(6)]
    with ThreadPoolExecutor(len(bodies)) as threads:
        saved = [threads.submit(assert_saves, server, body, reference, LAYERS) for body in bodies]
        try:
            wait_until(lambda: is_throttled(server) and server.metrics()["num_requests_waiting"] == 5)
            assert server.metrics()["iteration_tokens_sum"] == 4 * 32  # what the pinned pool holds, of 1,200
            prompt = bodies[0]["prompt"]  # its next block is one that a paused request is to compute
            assert tokens(server, ask(prompt, **UNSAVED)) == reference.greedy(prompt, 6)
            assert not any(each.done() for each in saved) and not list(folder.glob("*.safetensors"))
        finally:
            gate.set()
        for each in saved:
            each.result()
    assert server.metrics()["hidden_states_pool_usage_perc"] == 0


def test_each_byte_is_written_once_though_the_system_takes_little_at_a_time(saving, reference, monkeypatch):
    written, write = [], os.pwritev

    def grudging(file, pieces, offset):
        count = write(file, [b"".join(pieces)[:700]], offset)
        written.extend(range(offset, offset + count))
        return count

    monkeypatch.setattr(os, "pwritev", grudging)
    reply, _ = assert_saves(saving(), ask(random_tokens(100), 50, **WITH_OUTPUT), reference, LAYERS)
    assert sorted(written) == list(range(os.path.getsize(reply["kv_transfer_params"]["hidden_states_path"])))


def test_a_stuck_disk_fails_saved_requests_until_it_is_back(saving, gate, reference, folder):
    server = saving(stall_timeout=2)
    with ThreadPoolExecutor(3) as threads:
        refusals = list(threads.map(lambda length: server.refusal(PATH, ask(random_tokens(length))), (3, 300, 400)))
    for status, message in [*refusals, server.refusal(PATH, ask([1]))]:
        assert status == 500 and f"a write to {folder} has not ended in 2 s" in message
    assert len(tokens(server, ask([1], **UNSAVED))) == 6
    wait_until_quiet(server)
    gate.set()
    wait_until(lambda: not os.listdir(folder) and server.metrics()["hidden_states_pool_usage_perc"] == 0)
    assert_saves(server, ask(random_tokens(300)), reference, LAYERS)
    assert server.metrics()["hidden_states_failed_requests_total"] == 4


def test_a_short_prompt_does_not_hold_the_pool_while_it_waits_to_be_gathered(saving, monkeypatch):
    monkeypatch.setattr(record, "_QUIET_S", 3600)
    reply = saving().post(PATH, ask([random_tokens(20, seed) for seed in range(30)], 1))
    assert len(reply["kv_transfer_params"]["hidden_states_paths"]) == 30


def test_a_stuck_write_spares_the_files_of_a_reply_that_is_on_its_way(saving, gate, monkeypatch):
    server, reply, reached, may_go = saving(stall_timeout=2), Caller.reply, threading.Event(), threading.Event()

    async def late(*arguments):
        reached.set()
        await asyncio.to_thread(may_go.wait, 60)
        return await reply(*arguments)

    monkeypatch.setattr(Caller, "reply", late)
    gate.set()
    with ThreadPoolExecutor(1) as thread:
        saved = thread.submit(server.post, PATH, ask([1, 2]))
        assert reached.wait(60)
        gate.clear()
        assert server.refusal(PATH, ask([3]))[0] == 500
        may_go.set()
        assert os.path.exists(path_of(saved.result()))


def test_a_client_that_leaves_during_the_write_leaves_no_file(saving, gate, folder):
    server = saving()
    connection = send_only(server, ask(random_tokens(20), 1))
    wait_until(lambda: os.listdir(folder) and server.metrics()["generation_tokens_total"])
    connection.close()
    wait_until(lambda: server.metrics()["request_params_n_count"])
    gate.set()
    wait_until(lambda: not os.listdir(folder))


def test_a_sleep_does_not_wait_for_the_disk(saving, gate, reference, device):
    server = saving(device=device)
    with ThreadPoolExecutor(1) as thread:
        saved = thread.submit(assert_saves, server, ask(random_tokens(300)), reference, LAYERS)
        try:
            wait_until(lambda: is_throttled(server))
            server.post("/sleep?level=1")
        finally:
            gate.set()
        server.post("/wake_up")
        saved.result()


@pytest.mark.parametrize("limit", ["file system", "file size"])
def test_a_full_disk_fails_that_request_and_leaves_nothing(tiny, reference, folder, stack, spawn, limit):
    folder.mkdir()
    if limit == "file system":
        small = ("unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={ROOM} none "$0" && exec "$@"', folder)
        if not shutil.which("unshare") or subprocess.run([*small, "true"]).returncode:
            pytest.skip("needs to mount a file system in a namespace of its own")
        flags = ("--device=cpu", "--hidden-states-dir", folder, "--hidden-states-layers", "1,2")
        server = stack.enter_context(command_server(tiny, *flags, command=(*small, sys.executable, "-m", "monoserve")))
    else:
        server = spawn(hidden_states_dir=folder, hidden_states_layers="1,2")
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (ROOM, ROOM))
    seen_as = f"/proc/{server.process.pid}/root{folder}"
    status, message = server.refusal(PATH, ask(random_tokens(600)))
    assert status == 507 and f"could not be written to {folder}" in message and not os.listdir(seen_as)
    *chunks, ending = server.post(PATH, ask(random_tokens(200), 600, stream=True, **WITH_OUTPUT))
    assert ending["error"]["code"] == 507 and not os.listdir(seen_as)
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
    server.post(PATH, ask(prompt := random_tokens(100)))
    [name] = os.listdir(seen_as)
    assert_file(f"{seen_as}/{name}", reference, prompt, LAYERS)


def test_a_partial_file_that_is_deleted_is_not_finished_with_holes(saving, folder):
    server = saving(engine_loop="tests.loops:CrawlingLoop")
    with ThreadPoolExecutor(1) as thread:
        refused = thread.submit(server.refusal, PATH, ask(random_tokens(900)))
        wait_until(lambda: os.listdir(folder))
        next(folder.iterdir()).unlink()
        assert refused.result() == (
            500,
            f"the hidden states could not be written to {folder}: No such file or directory",
        )
    assert not os.listdir(folder)


def test_an_llm_keeps_its_outputs_when_the_folder_is_gone(tiny, folder, caplog):
    with LLM(tiny, device="cpu", hidden_states_dir=folder, hidden_states_layers=1) as llm:
        folder.rmdir()
        [failed] = llm.generate([[1, 2, 3]])
    assert failed.outputs[0].finish_reason == "error" and failed.kv_transfer_params is None
    assert "could not be written" in caplog.text


def test_a_shutdown_leaves_no_partial_file(spawn, folder):
    settings = {"engine_loop": "tests.loops:CrawlingLoop", "shutdown_timeout": 0}
    server = spawn(hidden_states_dir=folder, hidden_states_layers=1, **settings)
    with ThreadPoolExecutor(1) as thread:
        refused = thread.submit(server.refusal, PATH, ask(random_tokens(100), 900))
        wait_until(lambda: os.listdir(folder))
        server.process.send_signal(signal.SIGTERM)
        assert refused.result()[0] == 503
    assert server.process.wait(60) == 0 and not os.listdir(folder)
