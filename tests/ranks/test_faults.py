"""Ranks that die or stop under load: requests fail, the server ends, and no text is wrong."""

import json
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from monoserve import LLM, SamplingParams
from monoserve.core.errors import EngineStopped, StartupError
from tests.checkpoints import random_tokens
from tests.lora.adapters import assert_greedy
from tests.pair.forks import forked_server
from tests.pair.router import PATH, ask
from tests.ranks.sizes import on_cpu, on_gpu, rank_processes, sizes
from tests.servers import command_server, has_ended, wait_until

FLAGS = "--dtype float32 --block-size 16 --num-gpu-blocks-override 256 --max-num-seqs 4 --max-num-batched-tokens 32"
DEADLINE_S = 60


def start(stack, folder, divided, device, stall_s):
    flags = [*FLAGS.split(), f"--device={device}", f"--stall-timeout={stall_s}"]
    flags += [f"--{name}={value}" for name, value in sizes(divided).items()]
    if device == "cpu":
        return stack.enter_context(forked_server(folder, *flags, port=0, env=dict(os.environ)))
    return stack.enter_context(command_server(folder, *flags))


@pytest.mark.parametrize(  # the last two have mark.gpu
    ("seed", "fault", "divided", "device"),
    [
        on_cpu(0, "SIGKILL", "tp2 pp2"),
        on_cpu(1, "SIGSTOP", "tp2 pp2"),
        on_cpu(2, "SIGKILL", "pp3"),
        on_gpu(0, "SIGKILL", "tp2 pp2"),
        on_gpu(1, "SIGSTOP", "tp2"),
    ],
)
def test_a_rank_is_lost_under_load(models, stack, seed, fault, divided, device):
    (folder, reference), rng = models("dense"), random.Random(seed)
    server = start(stack, folder, divided, device, stall_s=3 if device == "cpu" else 8)
    (parent, ranks), arrived = rank_processes(server.process.pid), threading.Semaphore(0)

    def stream(prompt):
        tokens = []
        with server.open(PATH, ask(prompt, 900, stream=True)) as response:
            for line in filter(bytes.strip, response):
                if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                    return tokens, event["error"]["message"]
                tokens += event["choices"][0]["token_ids"]
                arrived.release()
        raise AssertionError("the stream ended without an error")

    prompts = [random_tokens(rng.randrange(1, 60), index) for index in range(4)]
    with ThreadPoolExecutor(4) as threads:
        streams = threads.map(stream, prompts)
        for signals in ([signal.SIGSTOP, signal.SIGCONT], [getattr(signal, fault)]):  # a short stop is no fault
            for _ in range(rng.randrange(5, 20)):
                assert arrived.acquire(timeout=DEADLINE_S)
            victim = rng.choice(ranks)
            for number in signals:
                os.kill(victim, number)
                time.sleep(rng.random() / 5)
        results = list(streams)
    assert server.call("/health")[0] == 503
    assert server.process.wait(DEADLINE_S) == 1
    wait_until(lambda: all(map(has_ended, [parent, *ranks])))
    assert sum(len(tokens) for tokens, _ in results) >= 10
    for prompt, (tokens, message) in zip(prompts, results, strict=True):
        assert "the engine has" in message
        if tokens:
            assert_greedy(reference, prompt, tokens)


def test_no_rank_outlives_rank_0_even_if_it_is_stopped(tiny, stack):
    server = start(stack, tiny, "pp2 tp2", "cpu", stall_s=300)
    parent, ranks = rank_processes(server.process.pid)
    for pid in (parent, ranks[0]):
        os.kill(pid, signal.SIGSTOP)
    server.process.kill()
    wait_until(lambda: all(map(has_ended, [parent, *ranks])))


def test_a_signal_to_every_process_lets_open_requests_finish(tiny, reference, stack):
    server = start(stack, tiny, "tp2", "cpu", stall_s=300)
    parent, ranks = rank_processes(server.process.pid)
    with server.open(PATH, ask([5], 100, stream=True)) as response:
        first = response.readline()
        for pid in (parent, *ranks, server.process.pid):
            os.kill(pid, signal.SIGTERM)
        events = [line.removeprefix(b"data: ") for line in (first, *response) if line.strip()]
    tokens = [token for event in events[:-1] for token in json.loads(event)["choices"][0]["token_ids"]]
    assert len(tokens) == 100 and server.process.wait(DEADLINE_S) == 0
    assert_greedy(reference, [5], tokens)


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
def test_an_idle_llm_notices_a_lost_rank_and_can_be_closed(tiny, fault, device):
    if (fault, device) == ("SIGKILL", "cuda"):
        pytest.skip("a stopped rank is the harder case, since this one's kernels wait for it")
    small = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "num_gpu_blocks_override": 8}
    with LLM(tiny, device=device, tensor_parallel_size=2, stall_timeout=2, **small) as llm:
        _, [rank] = rank_processes(os.getpid())
        os.kill(rank, getattr(signal, fault))
        if device == "cpu":
            wait_until(lambda: llm._model.engine.error)
        reason = "was killed by SIGKILL" if fault == "SIGKILL" else "in 2 s|has not answered for 2 s"
        with pytest.raises(EngineStopped, match=reason):
            llm.generate("a", SamplingParams(max_tokens=2))
    assert has_ended(rank)


def test_a_start_that_fails_leaves_no_rank(editable):
    for file in editable.glob("*.safetensors"):
        file.unlink()
    with pytest.raises(StartupError, match="has no model"):
        LLM(editable, device="cpu", pipeline_parallel_size=2, num_gpu_blocks_override=8)
    with pytest.raises(ValueError, match="not enough values"):
        rank_processes(os.getpid())
