"""What works on one GPU works on four ranks, which divide the model in all three ways."""

import gzip
import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save

from monoserve import LLM
from monoserve.core.errors import StartupError
from monoserve.device.group import Group
from monoserve.runner.weight_transfer import send
from tests.checkpoints import random_tokens
from tests.connectors.states import UNSAVED, WITH_OUTPUT, assert_saves
from tests.engines import load, run
from tests.lora.adapters import assert_greedy, make_adapter, reference_for
from tests.operate.traffic import PROMPT, cached_in, complete, in_background, tokens_of
from tests.operate.trainer import announce, init_info
from tests.pair.router import PATH, Growth, ask
from tests.quantized import read_all
from tests.ranks.sizes import on_cpu, on_gpu, rank_processes, sizes
from tests.servers import has_ended, thread_server
from tests.speculation.drafts import make_head, make_near_copy
from tests.test_grammars import compiled

LAYERS = (0, 1, 3, 4)
SMALL = {"max_num_batched_tokens": 48, "max_num_seqs": 4}
PATTERN = "([ab][bc][ac][0-9]?){4}"


def test_one_server_with_everything(models, device, tmp_path, monkeypatch):
    """One test, since each of pytest's processes would start a shared server again."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # a trainer could be anywhere
        monkeypatch.setenv(name, "lo")
    folder, _ = models("dense", 1)
    settings = sizes("tp2 pp2 dcp2") | SMALL | {"device": device, "num_gpu_blocks_override": 8, "kv_offload_gb": 0.01}
    settings |= {"enable_lora": True, "allow_runtime_lora_updating": True, "pipeline_layer_partition": "1,3"}
    settings |= {"hidden_states_dir": str(tmp_path), "hidden_states_layers": LAYERS}
    settings |= {"profiler_config": {"torch_profiler_dir": str(tmp_path)}, "weight_transfer_config": {"timeout": 60}}
    with thread_server(folder, stall_timeout=math.inf, **settings) as server:
        for check in (_hidden_states, _adapters, _host_tier, _sampling, _sleep, _new_weights, _profile, _idle):
            check(server, models, tmp_path)
        if device == "cpu":  # a trainer in this process would be a second rank on rank 0's GPU
            _trainer(server, models)
        parent, ranks = rank_processes(os.getpid())
        listening = [each for pid in (os.getpid(), *ranks) for each in psutil.Process(pid).net_connections()]
        assert {each.laddr.ip for each in listening if each.status == "LISTEN"} == {"127.0.0.1"}
    assert len(ranks) == 3 and all(map(has_ended, [parent, *ranks]))


def assert_serves(server, reference, prompt=PROMPT, **fields):
    reply = complete(server, prompt, 6, **UNSAVED, **fields)
    assert_greedy(reference, prompt, tokens_of(reply))
    return reply


def _hidden_states(server, models, folder):
    assert_saves(server, ask(random_tokens(110, 1), 4, **WITH_OUTPUT), models("dense", 1)[1], LAYERS)


def _adapters(server, models, folder):
    base, reference = models("dense", 1)
    for seed in (0, 1):  # the second takes the first one's name and slot
        adapter = make_adapter(folder / f"adapter-{seed}", base, seed, with_copies=True)
        with server.open("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(adapter), "load_inplace": True}):
            plain = in_background(assert_serves, server, reference)
        assert_serves(server, reference_for(base, adapter), model="a")
        plain.result()
    changed = make_adapter(folder / "changed", models("dense", 1, 1)[0], with_copies=True)
    assert "it changes" in server.refusal("/v1/load_lora_adapter", {"lora_name": "b", "lora_path": str(changed)})[1]


def _host_tier(server, models, folder):
    prompts, growth = [random_tokens(170, seed) for seed in (2, 3, 2)], Growth(server)
    replies = [assert_serves(server, models("dense", 1)[1], prompt) for prompt in prompts]
    assert list(map(cached_in, replies)) == [0, 0, 160] and growth["generation_tokens_total"] == 18


def _sampling(server, models, folder):
    asked = {
        "temperature": 0.8,
        "seed": 5,
        "top_k": 10**30,
        "repetition_penalty": 1.3,
        "bad_words": ["a"],
        "logprobs": 3,
    }
    bodies = [ask(PROMPT, 8, **asked, **UNSAVED), ask(PROMPT, 20, structured_outputs={"regex": PATTERN}, **UNSAVED)]
    bodies[1]["ignore_eos"] = False
    with thread_server(models("dense", 1)[0]) as alone, ThreadPoolExecutor() as threads:
        ours = list(threads.map(lambda body: server.post(PATH, body), bodies))
        assert list(map(tokens_of, ours)) == [tokens_of(alone.post(PATH, body)) for body in bodies]
    assert re.fullmatch(PATTERN, ours[1]["choices"][0]["text"])


def _sleep(server, models, folder):
    for level in (1, 2):
        server.post(f"/sleep?level={level}")
        waiting = in_background(assert_serves, server, models("dense", 1)[1])
        server.post("/wake_up")
        waiting.result()


def _new_weights(server, models, folder):
    (first, reference), (second, other) = models("dense", 1), models("dense", 1, 1)
    server.post("/update_weights", save(read_all(second)))
    assert_serves(server, other)
    assert server.refusal("/update_weights_from_disk", {"model_path": str(models("dense")[0])})[0] == 400
    for number, garbled in enumerate(("\ud800", ["\ud800"])):  # no rank may die of it, or leave the call unanswered
        config = shutil.copytree(first, folder / f"garbled-{number}") / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": garbled}))
        assert server.call("/update_weights_from_disk", {"model_path": str(config.parent)})[0] in (400, 500)
    server.post("/update_weights_from_disk", {"model_path": str(first)})
    assert_serves(server, reference)


def _trainer(server, models):
    assert server.post("/get_world_size", None) == {"world_size": 4}
    second, reference = models("dense", 1, 1)
    group, info, weights = Group("cpu", 60), init_info(world_size=5), read_all(second)
    joining = in_background(server.post, "/init_weight_transfer_engine", {"init_info": info})
    group.join("127.0.0.1", info["master_port"], 0, 5)
    joining.result()
    for starts, given, status in (
        (False, weights, 409),
        (True, {"unknown": torch.ones(2)} | weights, 400),
        (True, weights, 200),
    ):
        if starts:
            server.post("/start_weight_update")
        reply = in_background(server.call, "/update_weights", announce(given))
        send(group, given.values(), 0)
        assert reply.result()[0] == status
    server.post("/finish_weight_update")
    assert_serves(server, reference)
    group.close()


def _profile(server, models, folder):
    server.post("/start_profile")
    assert_serves(server, models("dense", 1)[1])
    server.post("/stop_profile")
    traces = server.model.engine.profiler.reports[-1]["traces"]
    assert [Path(trace).name.partition(".")[0] for trace in traces] == [f"rank{rank}" for rank in range(4)]
    for trace in traces:
        events = json.loads(gzip.decompress(Path(trace).read_bytes()))["traceEvents"]
        assert "compute: forward" in {each.get("name") for each in events}


def _idle(server, models, folder):
    """Each rank's main thread sleeps in a read, where one that polled would be running."""
    parent, ranks = rank_processes(os.getpid())

    def spent():
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in (parent, *ranks))

    before = spent()
    time.sleep(1)
    assert spent() - before < 0.3


@pytest.mark.parametrize(
    ("method", "divided", "device"),
    [
        on_cpu("ngram", "pp3"),
        on_cpu("draft_model", "tp2 pp2 dcp2"),
        on_cpu("eagle3", "tp2 dcp2"),
        on_cpu("eagle3", "tp2 pp2"),
        on_gpu("eagle3", "tp2 pp2"),
    ],
)
def test_drafts_beside_a_grammar_are_those_of_one_gpu(models, tmp_path, method, divided, device):
    folder, _ = models("dense", 1)
    drafter = {"method": method, "num_speculative_tokens": 3, "adaptive": False}
    if method == "draft_model":
        drafter["model"] = str(make_near_copy(folder, tmp_path, noise=0.05))
    elif method == "eagle3":  # with few tokens to choose from, even a random head is often right
        drafter["model"] = str(make_head(folder, tmp_path, 400, eagle_aux_hidden_state_layer_ids=[1, 3, 4]))
    results = []
    for settings in ({}, sizes(divided)):
        with closing(load(folder, device=device, speculative_config=drafter, **SMALL, **settings)) as served:
            few = {"max_tokens": 20, "allowed_token_ids": [5, 6, 7], "temperature": 2.0}
            jobs = [{"prompt": random_tokens(n, n), "seed": n} | few for n in (3, 70, 33)]
            masked = {"prompt": [9], "max_tokens": 12, "grammar": compiled(served, regex=PATTERN)}
            outputs = run(served.engine, jobs, [masked, jobs[0] | {"seed": 1}])
            tally = served.engine.scheduler.speculation.tally
            results.append(([each.tokens for each in chain(*outputs)], sum(tally.accepted)))
    (alone, accepted_alone), (together, accepted) = results
    assert together == alone and accepted > 0.8 * accepted_alone > 0


def test_a_script_needs_no_guard_and_can_push_tensors(models, tmp_path):
    (first, _), (second, reference) = models("recurrent"), models("recurrent", 2, 1)
    (script := tmp_path / "script.py").write_text(f"""
import pathlib, safetensors.torch, torch
from monoserve import LLM, SamplingParams
print("began")
llm = LLM({str(first)!r}, tensor_parallel_size=2, device="cpu", num_gpu_blocks_override=8)
files = pathlib.Path({str(second)!r}).glob("*.safetensors")
pairs = [pair for file in files for pair in safetensors.torch.load_file(file).items()]
try:
    llm.update_weights(iter([*pairs[:3], ("unknown", torch.ones(2)), *pairs[3:]]))
except ValueError as error:
    print("unknown" in str(error))
llm.update_weights(iter(pairs))
[result] = llm.generate({{"prompt_token_ids": {PROMPT}}}, SamplingParams(temperature=0, max_tokens=4))
print(list(result.outputs[0].token_ids))
""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    assert done.stdout.splitlines() == ["began", "True", str(reference.greedy(PROMPT, 4))], done.stderr
    assert done.returncode == 0 and "Traceback" not in done.stderr


def test_a_tier_of_ones_own_is_refused(tiny):
    with pytest.raises(StartupError, match="only rank 0's part"):
        LLM(tiny, device="cpu", tensor_parallel_size=2, connector="monoserve.connectors:Tier")
