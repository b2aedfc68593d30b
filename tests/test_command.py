"""The `monoserve` process: starting, failing and stopping."""

import gc
import gzip
import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.checkpoint import write_checkpoint
from bench.harness.calls import port_is_open
from bench.harness.client import Target
from bench.harness.load import measure
from bench.shapes import SHAPES
from bench.workloads import ClosedLoop
from tests.checkpoints import SMOLLM, VOCAB
from tests.operate.traffic import complete, in_background, tokens_of
from tests.servers import children, command_server, has_ended, wait_until

SERVE = [sys.executable, "-m", "monoserve", "serve"]
LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}


def test_the_banner_and_a_benchmark_run(tiny, device):
    with command_server(
        tiny, "--device", device, "--num-gpu-blocks-override", 10, "--served-model-name", "m"
    ) as server:
        for words in ("m (LlamaForCausalLM)", "640 tokens in 10 blocks", "Context   640", "http://127.0.0.1:"):
            assert words in server.banner
        target = Target(f"{server.url}/v1", "m", VOCAB)
        figures = measure(target, ClosedLoop(streams=4, tokens_in=30, tokens_out=20, requests=8))
        assert figures["input_tokens_per_s"] == pytest.approx(1.5 * figures["output_tokens_per_s"], abs=2)
        with pytest.raises(RuntimeError, match="asked for"):  # the server cuts this reply short
            measure(target, ClosedLoop(streams=1, tokens_in=630, tokens_out=20, requests=1))


def test_the_log_divides_the_time_of_start_up_into_phases(tiny, device, tmp_path):
    flags = ["--device", device, "--num-gpu-blocks-override", 10]
    with (tmp_path / "log").open("w") as log, command_server(tiny, *flags, stderr=log) as server:
        [total] = re.findall(r"Ready in  (\S+) s", server.banner)
    [line] = re.findall("Start-up, in seconds: (.*)", (tmp_path / "log").read_text())
    phases = {name: float(seconds) for name, seconds in map(str.split, line.split(", "))}
    assert {"imports", "tokenizer", "memory", "weights"} <= phases.keys()
    assert ("graphs" in phases) == (device == "cuda")
    assert sum(phases.values()) == pytest.approx(float(total), abs=0.11)  # each figure is rounded


def last_event_after_sigterm(server):
    with server.open("/v1/completions", LONG) as response:
        server.process.terminate()
        *_, last, done, _ = response.read().split(b"\n\n")
    assert done == b"data: [DONE]"
    return json.loads(last[6:])


def test_sigterm_drains_no_longer_than_the_deadline(tiny):
    with command_server(tiny, "--device", "cpu", "--shutdown-timeout", 0) as server:
        assert last_event_after_sigterm(server)["error"]["code"] == 503
        assert server.process.wait(60) == 0


def test_while_draining_a_stream_finishes_new_work_is_refused_and_a_body_on_its_way_is_served(tiny):
    with command_server(tiny, "--device", "cpu", "--shutdown-timeout", 3000) as server:
        idle = http.client.HTTPConnection(server.url.removeprefix("http://"))
        idle.request("GET", "/health")
        idle.getresponse().read()
        body = json.dumps(LONG | {"max_tokens": 3, "stream": False}).encode()
        halfway = http.client.HTTPConnection(server.url.removeprefix("http://"))
        halfway.request("POST", "/v1/completions", body[:5], {"Content-Length": str(len(body))})
        server.post("/v1/completions", body)  # by its end, the server has seen the other's headers
        assert last_event_after_sigterm(server)["choices"][0]["finish_reason"] == "length"
        wait_until(lambda: not port_is_open(server.url))
        idle.request("POST", "/v1/completions", body)
        assert idle.getresponse().status == 503
        halfway.send(body[5:])
        assert json.load(halfway.getresponse())["usage"]["completion_tokens"] == 3
        assert server.process.wait(60) == 0


def test_sigterm_while_asleep_waits_for_nothing_but_an_open_profile(tiny, tmp_path):
    with command_server(
        tiny, "--device", "cpu", "--shutdown-timeout", 3000, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    ) as server:
        server.post("/v1/completions", {"prompt": "a"})
        assert not list(tmp_path.iterdir())
        server.post("/start_profile")
        server.post("/v1/completions", {"prompt": "a"})
        server.post("/sleep")
        with server.open("/v1/completions", LONG) as response:
            server.process.terminate()
            assert b"shutting down" in response.read()
        assert server.process.wait(60) == 0
    [trace] = tmp_path.glob("monoserve/traces/*.gz")
    assert b"compute: forward" in gzip.decompress(trace.read_bytes())


def test_sigterm_as_pid_1(tiny):
    """The kernel drops any signal to a first process that has no handler for it."""
    unshare = ["unshare", "--map-root-user", "--pid", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a PID namespace")
    with command_server(tiny, "--device", "cpu", command=[*unshare, *SERVE[:-1]]) as server:
        [pid] = children(server.process.pid)
        assert re.search(r"NSpid:.*\t1\n", Path(f"/proc/{pid}/status").read_text())
        with server.open("/v1/completions", LONG | {"max_tokens": 200}) as response:
            os.kill(int(pid), signal.SIGTERM)
            assert b'"finish_reason":"length"' in response.read()
        assert server.process.wait(60) == 0


def test_a_killed_server_leaves_nothing_in_the_way_of_the_next(tiny, device, tmp_path):
    flags = ["--device", device, "--max-num-seqs", 2, "--profiler-config.torch_profiler_dir", tmp_path]
    with command_server(tiny, *flags) as server:
        for path in ("/sleep", "/wake_up", "/profile?seconds=0.01"):
            server.post(path)
        [helper] = children(server.process.pid)  # it tries out grammars
        wait_until(lambda: children(helper))
        descendants = [helper, *children(helper)]
        mapped = Path(f"/proc/{server.process.pid}/maps").read_text()
        assert not [line for line in mapped.splitlines() if "/dev/shm/" in line and "(deleted)" not in line]
        with server.open("/v1/completions", LONG):
            server.process.kill()
            server.process.wait()
    wait_until(lambda: all(map(has_ended, descendants)))
    with command_server(tiny, *flags, port=server.url.rpartition(":")[2]) as successor:
        assert successor.post("/v1/completions", {"prompt": "a", "max_tokens": 1})["choices"]


@pytest.mark.gpu
def test_cupti_attaches_and_detaches_again_and_again_under_load(tiny, tmp_path):
    flags = ["--dtype", "float32", "--max-num-seqs", 8, "--profiler-config.torch_profiler_dir", tmp_path]
    with command_server(tiny, "--kv-cache-memory-bytes", "1G", *flags) as server:
        expected = tokens_of(complete(server, max_tokens=900))
        for round_ in range(25):
            running = in_background(complete, server, max_tokens=900)
            summary = server.post("/profile?steps=10")["summary"]
            server.post(f"/sleep?level={round_ % 3}")
            server.post("/wake_up")
            assert "_matvec" in [kernel["name"] for kernel in summary["top_kernels"]]
            assert tokens_of(running.result()) == expected


def test_sigterm_during_start_up(tiny):
    with subprocess.Popen([*SERVE, tiny, "--port", "0"], stderr=subprocess.PIPE) as process:
        assert b" INFO Starting " in process.stderr.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0


@pytest.mark.parametrize("loop", ["BrokenLoop", "IdleLoop"])
def test_a_dead_or_stalled_engine_turns_health_to_503_and_exits_non_zero(tiny, loop):
    flags = ["--device", "cpu", "--engine-loop", f"tests.loops:{loop}", "--stall-timeout", 0.3]
    with command_server(tiny, *flags) as server:
        assert server.call("/health")[0] == 200
        assert server.call("/v1/completions", LONG)[1][-1]["error"]["code"] == 503
        assert server.call("/health")[0] == 503
        wait_until(lambda: server.process.poll() is not None)
        assert server.process.returncode == 1


def fail_to_start(*arguments, **environment):
    done = subprocess.run([*SERVE, *map(str, arguments)], capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def test_start_up_errors_are_one_message(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --host or --port" in fail_to_start(tiny, "--port", taken.getsockname()[1])
    assert "--data-parallel-size 2 is not supported" in fail_to_start(tiny, "-dp", 2)
    assert "is not a folder" in fail_to_start(tmp_path / "typo", "--port", 0)
    assert "config.json" in fail_to_start(tmp_path, "--port", 0)
    assert "HF_HUB_OFFLINE" in fail_to_start(SMOLLM, "--port", 0, "--download-dir", tmp_path, HF_HUB_OFFLINE="1")


@pytest.mark.gpu
@pytest.mark.whole_card
def test_it_takes_its_share_of_the_card_or_what_is_free(tmp_path):
    write_checkpoint(tmp_path, SHAPES["qwen3-0.6b"], weights=False)
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    with command_server(tmp_path, "--load-format", "dummy", "--gpu-memory-utilization", 0.5):
        assert 0 < free - torch.cuda.mem_get_info()[0] - total / 2 < 1.5 * 2**30  # the CUDA context and the graphs
    wait_until(lambda: torch.cuda.mem_get_info()[0] > free - 2**28)
    neighbour = torch.empty(free - 7 * 2**30, dtype=torch.uint8, device="cuda")
    with command_server(tmp_path, "--load-format", "dummy") as server:
        assert server.call("/v1/models")[1]["data"][0]["max_model_len"] < 40960
        scoring = {"prompt": [7] * 9000, "echo": True, "logprobs": 1, "max_tokens": 2}
        assert len(server.call("/v1/completions", scoring)[1]["choices"][0]["logprobs"]["tokens"]) == 9002
    del neighbour
    torch.cuda.empty_cache()
