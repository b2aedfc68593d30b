"""Weights that stay in host memory."""

import pytest
import torch

from monoserve.core.errors import StartupError
from monoserve.device import pinned
from monoserve.runner import build
from tests.checkpoints import make_checkpoint, random_tokens
from tests.engines import load, score


@pytest.fixture
def offloaded(monkeypatch):
    """The tensors that have been put in host memory."""
    tensors, empty = [], build.Offload.empty

    def recorded(offload, shape, dtype):
        tensor = empty(offload, shape, dtype)
        tensors.extend([] if tensor is None else [tensor])
        return tensor

    monkeypatch.setattr(build.Offload, "empty", recorded)
    return tensors


@pytest.mark.parametrize(("architecture", "quantization"), [("Qwen3", None), ("Qwen3Moe", "fp8"), ("GptOss", None)])
def test_the_same_tokens_and_logprobs(tmp_path, offloaded, device, architecture, quantization):
    folder = make_checkpoint(tmp_path, architecture, num_hidden_layers=4, head_dim=16)
    settings = {"device": device, "dtype": "bfloat16", "quantization": quantization, "max_num_batched_tokens": 128}
    plain, moved = (load(folder, cpu_offload_gb=size / 2**30, **settings).engine for size in (0, 150_000))
    assert 0.9 * 150_000 < sum(tensor.nbytes for tensor in offloaded) <= 150_000
    assert {tensor.device.type for tensor in offloaded} == {device}
    (want, their_logprobs), (got, logprobs) = (score(engine, [random_tokens(150)]) for engine in (plain, moved))
    assert got == want and torch.equal(logprobs, their_logprobs)


def test_experts_go_first(tmp_path, offloaded):
    gate_up, down = 16 * 96 * 64 * 4, 16 * 64 * 48 * 4
    load(make_checkpoint(tmp_path, "Qwen3Moe"), cpu_offload_gb=2 * (gate_up + down) / 2**30)
    assert [tensor.nbytes for tensor in offloaded] == [gate_up, down] * 2


def test_more_than_the_host_has(tiny, monkeypatch):
    monkeypatch.setattr(pinned, "free_and_total", lambda device: (10, 10))
    with pytest.raises(StartupError, match="lower --cpu-offload-gb"):
        load(tiny, cpu_offload_gb=1)
