"""Weights that a trainer sends by vLLM's routes: over gloo on a CPU, and over NCCL on a GPU."""

import ctypes
import http.client
import json
import os
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

from monoserve.core.errors import NotEnoughMemory, StartupError
from monoserve.device import group
from monoserve.runner.residency import Residency
from monoserve.runner.weight_transfer import Packing, lay_out, send
from tests.engines import load
from tests.operate.test_weights import NORM, assert_serves, version
from tests.operate.traffic import PROMPT, complete, in_background, is_sleeping, queue, tokens_of
from tests.operate.trainer import LOOPBACK, Trainer, announce, init_info
from tests.servers import command_server, thread_server, wait_until


@pytest.fixture(scope="module")
def shared(tiny):
    config = {"backend": "nccl", "packing": "split"}
    with pytest.MonkeyPatch.context() as patch, thread_server(tiny, weight_transfer_config=config) as server:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield server


@pytest.fixture
def server(shared, tiny):
    shared.post("/update_weights_from_disk", {"model_path": str(tiny), "weight_version": "default"})
    assert shared.post("/wake_up")["status"] == "awake"
    yield shared
    shared.post("/shutdown_weight_transfer_engine")
    assert shared.call("/health") == (200, None)


@pytest.fixture
def new(trained_reference):
    return trained_reference.model.state_dict()


def split(weights):
    pairs = list(weights.items())
    return dict(pairs[:5]), dict(pairs[5:])


@contextmanager
def trainer_process(server, device):
    """NCCL refuses two ranks on one card of one host, so the trainer and the server name different hosts."""
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [sys.executable, "-m", "tests.operate.trainer", server.url, device]
    options = {"env": os.environ | LOOPBACK | {"NCCL_HOSTID": "trainer"} | hidden, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options) as process:

        def order(*words):
            print(*words, file=process.stdin, flush=True)
            assert "sent\n" in iter(process.stdout.readline, "")  # NCCL may print too

        process.order = order
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.timeout(240)
def test_a_second_process_sends_weights_and_another_takes_over_when_it_dies(
    tiny, reference, trained, trained_reference, device, request
):
    with ExitStack() as stack:
        if device == "cpu":
            server = request.getfixturevalue("server")
        else:  # NCCL reads its variables once in a process
            flags = "--dtype float32 --num-gpu-blocks-override 64 --max-num-seqs 4 --max-num-batched-tokens 64"
            flags += " --served-model-name m --weight-transfer-config.backend nccl"
            environment = os.environ | LOOPBACK | {"NCCL_HOSTID": "server"}
            server = stack.enter_context(command_server(tiny, *flags.split(), env=environment))
        first = stack.enter_context(trainer_process(server, device))
        for folder, model, size in ((trained, trained_reference, 0), (tiny, reference, 50_000)):
            first.order(folder, size, "finish")
            assert tokens_of(complete(server)) == model.greedy(PROMPT, 12)
        before = version(server)
        first.order(trained, 0, "stall")
        first.kill()
        assert server.post("/resume")["waiting_for"] == ["new_weights"]
        assert (version(server), server.call("/health")[0]) == (before, 200)
        waiting = in_background(complete, server)
        second = stack.enter_context(trainer_process(server, device))
        second.order(trained, 2**30, "finish")
        assert tokens_of(waiting.result()) == trained_reference.greedy(PROMPT, 12)
        second.stdin.close()
        assert second.wait() == 0


def test_no_step_runs_between_the_parts_of_an_update(server, reference, trained_reference, new):
    trainer, (first, second) = Trainer(server), split(new)
    server.post("/start_weight_update", {"is_checkpoint_format": True})
    assert_serves(server, reference, "default")
    assert trainer.send(first)[0] == 200
    assert server.post("/resume")["waiting_for"] == ["new_weights"]
    waiting = queue(server)
    assert trainer.send(second, 30_000)[0] == 200
    assert (is_sleeping(server), version(server)) == (True, "default")
    assert server.post("/finish_weight_update", {"weight_version": "step 1"})["missing"] == 0
    assert tokens_of(waiting.result()) == trained_reference.greedy(PROMPT, 12)
    assert_serves(server, trained_reference, "step 1")


@pytest.mark.parametrize("cause", ["a bad part", "a new start", "a new trainer", "a sleep"])
def test_an_update_that_was_interrupted_cannot_be_finished(server, trained_reference, new, cause):
    trainer, (first, second) = Trainer(server), split(new)
    server.post("/start_weight_update")
    trainer.send(first)
    if cause == "a bad part":  # the rest is still taken off the wire, or the trainer would never read the reply
        status, reply = trainer.send({NORM: new[NORM] * torch.inf} | {"v_head.weight": new[NORM]} | first)
        assert (status, "5 weights must be sent again" in reply["error"]["message"]) == (400, True)
    elif cause == "a new start":
        assert trainer.update(second)["missing"] == 5
    elif cause == "a new trainer":
        trainer = Trainer(server)
        assert trainer.send(second)[0] == 409
    else:
        server.post("/sleep?level=2")
        server.post("/wake_up")
    assert server.refusal("/finish_weight_update")[0] == 409
    assert is_sleeping(server)
    trainer.update(new, weight_version="whole")
    assert_serves(server, trained_reference, "whole")


def test_a_refusal_of_the_first_tensor_leaves_the_old_weights(server, reference, new):
    trainer = Trainer(server)
    for tensor in (torch.zeros(0), torch.zeros(63), torch.zeros(64, dtype=torch.int64)):
        server.post("/start_weight_update")
        status, reply = trainer.send({NORM: tensor} | split(new)[0])
        assert (status, "Nothing has changed" in reply["error"]["message"]) == (400, True)
    assert_serves(server, reference, "default")


def test_tensors_of_mixed_types_are_unpacked_wherever_they_begin(server, trained_reference, new):
    odd = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3, dtype=torch.float16)}  # it is passed over
    Trainer(server).update(odd | {name: tensor.double() for name, tensor in new.items()}, 2**30, weight_version="odd")
    assert_serves(server, trained_reference, "odd")


def test_later_releases_split_tensors_and_announce_them_once(server, reference, trained_reference, new):
    trainer = Trainer(server, packed=True, packed_buffer_size_bytes=10_007, packed_num_buffers=2, use_load_plan=False)
    odd = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3)}
    for model, body in ((trained_reference, announce(odd | new)), (reference, announce({}))):
        tensors = [*odd.values(), torch.zeros(1), *model.model.state_dict().values()]  # padded to 16 bytes
        stream = torch.cat([tensor.flatten() for tensor in tensors]).view(torch.uint8)
        name = trainer.update(dict(enumerate(stream.split(10_000))), body=body)["weight_version"]
        assert_serves(server, model, name)


@pytest.mark.parametrize(
    ("packing", "ends"),
    [(Packing(), [40, 8, 30, 2]), (Packing(48), [78, 2]), (Packing(47), [48, 32]), (Packing(60, True), [40, 46, 2])],
)
def test_broadcasts_end_where_vllms_do(packing, ends):
    assert [pieces[-1].offset + pieces[-1].size for pieces in lay_out([40, 8, 30, 2], packing)] == ends


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"shapes": []}, 400, "equally long"),
        ({"dtype_names": ["Tensor"]}, 400, "bfloat16"),
        ({"shapes": [[2**20, 0, 2**20]]}, 413, "more than all"),
        ({"src": 1}, 400, "src"),
        ({"ipc_handles_pickled": "gASV"}, 400, "ipc_handles_pickled"),
    ],
)
def test_an_announcement_that_cannot_be_followed_ends_the_link(server, reference, new, fields, status, words):
    Trainer(server)
    server.post("/start_weight_update")
    got, message = server.refusal("/update_weights", announce({NORM: new[NORM]}, **fields))
    assert (got, words in message) == (status, True)
    assert server.refusal("/start_weight_update")[0] == 409
    assert_serves(server, reference, "default")


def test_a_part_that_finds_no_memory_is_taken_off_the_wire(server, reference, trained_reference, new, monkeypatch):
    def restore(*_, **__):
        raise NotEnoughMemory("no room")

    trainer = Trainer(server)
    server.post("/sleep")
    server.post("/start_weight_update")
    with monkeypatch.context() as patch:
        patch.setattr(Residency, "restore", restore)
        assert trainer.send(reference.model.state_dict())[0] == 503
    trainer.update(new, weight_version="later")
    server.post("/wake_up")
    assert_serves(server, trained_reference, "later")


def test_a_trainer_that_disconnects_frees_the_server_at_once(server, reference, new):
    trainer, connection = Trainer(server), http.client.HTTPConnection(server.url.removeprefix("http://"))
    server.post("/start_weight_update")
    connection.request("POST", "/update_weights", json.dumps(announce(new)))
    send(trainer.group, split(new)[0].values(), 0)
    connection.close()
    wait_until(lambda: is_sleeping(server))  # within half of the link's timeout
    assert 0 < len(server.model.engine.store.missing) <= 5
    trainer.group.close()


def test_every_wait_for_a_silent_trainer_ends(tiny, reference, new, shared):
    with thread_server(tiny, weight_transfer_config={"timeout": 1}) as server:
        with socket.create_server(("127.0.0.1", 0)) as mute:
            info = init_info(master_port=mute.getsockname()[1])
            status, message = server.refusal("/init_weight_transfer_engine", {"init_info": info})
            assert (status, "joining the group at 127.0.0.1" in message) == (400, True)
        server.model.weight_transfer.timeout = 3  # joining must now fit in it
        trainer = Trainer(server)
        server.post("/start_weight_update")
        status, message = server.refusal("/update_weights", announce(new))
        assert (status, "Nothing has changed" in message) == (400, True)
        assert_serves(server, reference, "default")
        trainer.group.close()
        server.model.weight_transfer.timeout = 60
        status, reply = Trainer(server, packed=True).joined
        assert (status, '"packing": "whole"' in reply["error"]["message"]) == (400, True)


class UniqueId(ctypes.Structure):  # as vLLM publishes it
    _fields_ = (("internal", ctypes.c_byte * 128),)


def test_the_groups_id_is_read_without_unpickling(tmp_path):
    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    wanted = bytes(range(100, 228))
    assert group._read_id(pickle.dumps(UniqueId.from_buffer_copy(wanted))) == wanted
    with pytest.raises(group.GroupFailed, match="not an id"):
        group._read_id(pickle.dumps(Harmful()))
    assert not (tmp_path / "made").exists()


def test_what_trainers_ask_about_the_server(server):
    config = server.post("/server_info?config_format=json", None)["vllm_config"]
    about = {name: config["model_config"][name] for name in ("dtype", "quantization", "logprobs_mode")}
    assert about == {"dtype": "torch.float32", "quantization": None, "logprobs_mode": "raw_logprobs"}
    assert (config["lora_config"], config["weight_transfer_config"]["backend"]) == (None, "nccl")
    assert server.post("/get_world_size", None) == {"world_size": 1}
    assert server.call("/reset_encoder_cache", b"") == (200, None)
    assert server.refusal("/init_weight_transfer_engine", {"init_info": init_info(rank_offset=2)})[0] == 400


def test_other_backends_are_refused_at_the_start(tiny):
    with pytest.raises(StartupError, match=r"--weight-transfer-config .*'ipc'"):
        load(tiny, weight_transfer_config={"backend": "ipc"})


def test_the_log_tells_when_a_link_opens_and_ends(server, caplog):
    with caplog.at_level("INFO", "monoserve.api.weight_transfer"):
        trainer = Trainer(server)
        for _ in range(2):
            server.post("/shutdown_weight_transfer_engine")
    trainer.group.close()
    lines = [record.getMessage() for record in caplog.records if record.name == "monoserve.api.weight_transfer"]
    assert [line.partition(" at ")[0] for line in lines] == ["Joined the trainer", "Left the trainer"]
