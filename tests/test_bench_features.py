"""`bench features`, and the checkpoints and adapters that it runs on. No test depends on how long anything takes."""

import json
import random
import shlex
import socket
import sys
from collections import Counter
from contextlib import ExitStack, suppress

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from bench.__main__ import main
from bench.adapters import write_adapter
from bench.checkpoint import write_checkpoint
from bench.harness.calls import port_is_open
from bench.harness.client import Target
from bench.harness.load import deal
from bench.harness.script import Prompts
from bench.serving.features import PARTS, Setup
from bench.shapes import SHAPES
from bench.workloads import CLOSED_LOOPS, WORKLOADS, ClosedLoop
from monoserve import LLM
from tests.checkpoints import EOS, VOCAB, random_tokens
from tests.engines import load

SMALL = {"vocab_size": VOCAB, "eos_token_id": EOS, "num_hidden_layers": 2, "max_position_embeddings": 1024}
SMALL |= {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
DENSE = SHAPES["qwen3-8b"] | SMALL
MOE = SHAPES["qwen3-30b-a3b"] | SMALL | {"num_experts": 12, "moe_intermediate_size": 32}


def free_ports(count):
    while True:
        with suppress(OSError, OverflowError), ExitStack() as stack:
            first = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in range(first + 1, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return range(first, first + count)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    for name, loop in CLOSED_LOOPS.items():
        monkeypatch.setitem(WORKLOADS, name, ClosedLoop(2, 16, min(loop.tokens_out, 4), 4, figures=loop.figures))
    write_checkpoint(tmp_path / "dense", DENSE, weights=False)
    write_checkpoint(tmp_path / "moe", MOE, weights=False)
    adapters = [tmp_path / name for name in ("first", "second")]
    for seed, folder in enumerate(adapters):
        write_adapter(folder, DENSE, 16, seed)
    serve = f"{shlex.quote(sys.executable)} -m monoserve serve {{model}} --load-format dummy --device cpu"

    def run(*arguments):
        ports = free_ports(3)
        flags = ["--dense", tmp_path / "dense", "--moe", tmp_path / "moe", "--adapters", *adapters, "--port", ports[0]]
        flags += ["--command", f"{serve} --num-gpu-blocks-override 32", "--label", "ours"]
        status = main([str(word) for word in ("features", tmp_path / "logs", *arguments, *flags)])
        assert not any(port_is_open(f"http://127.0.0.1:{port}") for port in ports)
        output = capsys.readouterr().out
        return status, [json.loads(line) for line in output.splitlines() if line.startswith("{")], output

    return run


@pytest.mark.parametrize(
    "config", [MOE, SHAPES["qwen2.5-7b"] | SMALL, SHAPES["llama-3.2-1b"] | SMALL], ids=lambda c: c["model_type"]
)
def test_a_checkpoint_is_whole(tmp_path, config):
    write_checkpoint(tmp_path, config)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert type(model).__name__ == config["architectures"][0]
    assert not any(report.values())
    LLM(str(tmp_path), device="cpu", num_gpu_blocks_override=4).close()  # which refuses a missing or unknown weight


def test_an_fp8_checkpoint_agrees_with_its_config(tmp_path, caplog):
    sizes = {"num_hidden_layers": 4, "hidden_size": 128, "num_experts": 8, "max_position_embeddings": 256}
    write_checkpoint(tmp_path, SHAPES["qwen3.5-35b-a3b-fp8"] | sizes | {"vocab_size": 300, "eos_token_id": 299})
    LLM(str(tmp_path), device="cpu", num_gpu_blocks_override=4).close()
    assert "121 of 121 FP8 weights" in caplog.text and "disagree" not in caplog.text


def test_a_w4a16_checkpoint_has_the_plain_ones_weights_rounded(tmp_path):
    held = []
    for shape in ("qwen3-8b", "qwen3-8b-w4a16"):
        write_checkpoint(tmp_path / shape, SHAPES[shape] | SMALL | {"hidden_size": 128, "intermediate_size": 128})
        held.append(
            load(tmp_path / shape).engine.store.weights.by_name["model.layers.0.self_attn.q_proj.weight"].values
        )
    assert 0.05 < (held[1] - held[0]).norm() / held[0].norm() < 0.15


def test_a_gpt_oss_checkpoint_has_weights_and_biases_around_zero(tmp_path):
    write_checkpoint(tmp_path, SHAPES["gpt-oss-20b"] | SMALL | {"num_local_experts": 4, "intermediate_size": 32})
    for name, weight in load(tmp_path).engine.store.weights.by_name.items():
        mean, is_large = float(name.endswith("norm.weight")), weight.values.numel() > 1000
        assert abs(weight.values.mean() - mean) < 0.05 and (not is_large or 0.018 < weight.values.std() < 0.022), name


def test_peft_loads_every_weight_of_an_adapter(tmp_path):
    write_checkpoint(tmp_path, DENSE)
    write_adapter(tmp_path / "adapter", DENSE, 16, seed=0)
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), torch.tensor([random_tokens(8)])
    plain = model(tokens).logits
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    written, loaded = load_file(tmp_path / "adapter/adapter_model.safetensors"), peft.get_peft_model_state_dict(adapted)
    assert len(written) == 2 * 7 * DENSE["num_hidden_layers"]
    torch.testing.assert_close(loaded, written, rtol=0, atol=0, check_dtype=False)
    assert not torch.equal(adapted(tokens).logits, plain)
    with pytest.raises(ValueError, match="dense models only"):
        write_adapter(tmp_path / "other", MOE, 16, seed=0)


@pytest.mark.parametrize(("adapters", "counts"), [((), {"m": 6}), (("a", "b", "c"), {"a": 2, "b": 2, "c": 2})])
def test_requests_are_spread_evenly_over_adapters(adapters, counts):
    script = ClosedLoop(2, 4, 4, 6).script(Prompts(VOCAB, random.Random(0)))
    [[(requests, *_)]] = deal(Target("", "m", VOCAB, adapters=adapters), script.lanes)
    assert Counter(json.loads(request.data)["model"] for request in requests) == counts


def test_the_parts_for_experts_and_fp8(run):
    status, lines, _ = run("moe+fp8", "--skip", "bf16")
    assert status == 0
    assert [(line["what"], line["server"].removeprefix("ours ")) for line in lines if "client_cpu" in line] == [
        *((workload, "moe") for workload in ("latency", "throughput")),
        *((workload, server) for workload in ("latency", "prefill") for server in ("fp8", "fp8-blocks")),
    ]


def test_a_server_that_fails_costs_only_its_own_figures(run, monkeypatch):
    servers = [Setup("one", 1), Setup("broken", 1, ("--no-such-flag",)), Setup("other", 1)]
    monkeypatch.setitem(PARTS, "fp8", servers)
    status, lines, output = run("fp8", "--repeat", 2)
    assert status == 1 and "--no-such-flag" in output
    assert [line["server"] for line in lines if line["what"] == "failed"] == ["ours broken"]
    *runs, ratio = [line for line in lines if line["what"] == "latency"]
    assert [line["server"] for line in runs] == ["ours one", "ours other", "ours other", "ours one"]
    ms = [line["per_token_ms"] for line in runs]
    assert ratio["times_as_fast_as"] == {"one": pytest.approx((ms[0] + ms[3]) / (ms[1] + ms[2]), abs=1e-3)}
    *runs, ratio = [line for line in lines if line["what"] == "prefill"]
    rates = [line["input_tokens_per_s"] for line in runs]
    expected = (rates[1] + rates[2]) / (rates[0] + rates[3])
    assert ratio["times_as_fast_as"] == {"one": pytest.approx(expected, abs=1e-3)}


@pytest.mark.parametrize(("seed", "same"), [("0", 3), ("1", 0)])
def test_offload_tells_whether_two_servers_answer_alike(run, monkeypatch, seed, same):
    servers = [Setup("one", 1, ("--seed", "0")), Setup("other", 1, ("--seed", seed))]
    monkeypatch.setitem(PARTS, "offload", servers)
    status, lines, _ = run("offload")
    (greedy,) = (line for line in lines if line["what"] == "greedy")
    assert (status, greedy["same_tokens"], greedy["same_logprobs"]) == (0, same, same)
    one, other, difference = (line for line in lines if line["what"] == "MiB")
    assert one["resident"] > one["anonymous"] > 0
    assert difference["resident"] == other["resident"] - one["resident"]


@pytest.mark.parametrize(("part", "words"), [("fp8+fp4", "no part 'fp4'"), ("moe", "moe needs --moe")])
def test_bad_arguments(tmp_path, capsys, part, words):
    with pytest.raises(SystemExit):
        main(["features", str(tmp_path), part])
    assert words in capsys.readouterr().err
