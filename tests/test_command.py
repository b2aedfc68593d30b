"""The `monoserve` process: starting, failing and stopping."""

import gc
import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

from bench import load as bench_load
from bench.checkpoint import SHAPES, write_checkpoint
from tests.checkpoints import SMOLLM, VOCAB
from tests.servers import command_server, wait_until

SERVE = [sys.executable, "-m", "monoserve", "serve"]
LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}


def test_the_banner_and_a_benchmark_run(tiny, device):
    with command_server(
        tiny, "--device", device, "--num-gpu-blocks-override", 10, "--served-model-name", "m"
    ) as server:
        for words in ("m (LlamaForCausalLM)", "640 tokens in 10 blocks", "Context   640", "http://127.0.0.1:"):
            assert words in server.banner
        target = bench_load.Target(f"{server.url}/v1", "m", {}, VOCAB)
        figures = bench_load.measure(target, bench_load.Workload(streams=4, tokens_in=30, tokens_out=20, requests=8))
        assert figures["input_tokens_per_s"] == pytest.approx(1.5 * figures["output_tokens_per_s"], abs=2)
        with pytest.raises(RuntimeError, match="asked for"):  # the server cuts this reply short
            bench_load.measure(target, bench_load.Workload(streams=1, tokens_in=630, tokens_out=20, requests=1))


@pytest.mark.parametrize(("timeout", "finishes"), [(120, True), (0, False)])
def test_sigterm_drains_up_to_the_deadline(tiny, timeout, finishes):
    with command_server(tiny, "--device", "cpu", "--shutdown-timeout", timeout) as server:
        with server.open("/v1/completions", LONG) as response:
            server.process.terminate()
            *_, last, done, _ = response.read().split(b"\n\n")
        assert done == b"data: [DONE]"
        event = json.loads(last[6:])
        assert event["choices"][0]["finish_reason"] == "length" if finishes else event["error"]["code"] == 503
        assert server.process.wait(60) == 0


def test_sigterm_during_start_up(tiny):
    with subprocess.Popen([*SERVE, tiny, "--port", "0"], stderr=subprocess.PIPE) as process:
        assert process.stderr.readline().startswith(b"Starting")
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
    assert "is not a folder" in fail_to_start(tmp_path / "typo", "--port", 0)
    assert "config.json" in fail_to_start(tmp_path, "--port", 0)
    assert "HF_HUB_OFFLINE" in fail_to_start(SMOLLM, "--port", 0, "--download-dir", tmp_path, HF_HUB_OFFLINE="1")


@pytest.mark.gpu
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
