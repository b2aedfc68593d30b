"""What --device auto does where torch can use no GPU."""

import asyncio
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch

import monoserve
from monoserve.core.errors import StartupError
from monoserve.models import shards
from monoserve.runner.residency import Residency
from monoserve.runner.weight_store import WeightStore
from tests.engines import load

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020)."


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Makes torch behave as it does when CUDA cannot start: it may warn once, and `init` raises."""

    def set_up(files, cuda, error, warns):
        def is_available():
            if pending:
                warnings.warn(f"CUDA initialization: {pending.pop()}", stacklevel=1)
            return False

        def init():
            raise RuntimeError(error)

        pending = [error] if warns else []
        for name in files:
            (tmp_path / name).touch()
        monkeypatch.setattr("monoserve.device.choice._DEVICE_FILES", tmp_path)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return set_up


@pytest.mark.parametrize(
    ("files", "cuda", "error", "warns", "cause"),
    [
        (["nvidia0"], "13.0", TOO_OLD, True, "driver on your system is too old"),
        ([], "13.0", TOO_OLD, False, "driver on your system is too old"),
        (["nvidia3"], "13.0", "Error 802: system not yet initialized", True, "Error 802"),
        (["nvidia0"], "13.0", "Found no NVIDIA driver on your system.", False, "no NVIDIA driver"),
        (["nvidia0"], None, "", False, "a build without CUDA"),
    ],
)
def test_a_gpu_that_cannot_be_used_stops_the_start(tiny, machine, monkeypatch, files, cuda, error, warns, cause):
    machine(files, cuda, error, warns)
    with pytest.raises(StartupError, match=f"{cause}.*--device cpu"):
        load(tiny, device="auto")
    with pytest.raises(StartupError, match=cause):
        load(tiny, device="cuda")
    assert load(tiny, device="cpu").engine.executor.device.type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert load(tiny, device="auto").engine.executor.device.type == "cpu"


@pytest.mark.parametrize(
    ("cuda", "error", "warns"),
    [
        (None, "", False),
        ("13.0", "Found no NVIDIA driver on your system.", False),
        ("13.0", "Error 34: CUDA driver is a stub library", True),
    ],
)
def test_a_machine_without_a_gpu_runs_on_the_cpu(tiny, machine, cuda, error, warns):
    machine(["nvidiactl"], cuda, error, warns)
    assert load(tiny, device="auto").engine.executor.device.type == "cpu"


@pytest.mark.parametrize("kind", ["LLM", "AsyncLLM"])
def test_an_engines_threads_take_the_gpu_that_its_creator_chose(tiny, monkeypatch, kind):
    """CUDA's current device is played by a value for each thread, since no test has two GPUs."""
    local, seen = threading.local(), {}

    def current():
        return getattr(local, "device", 0)

    def spy(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **more: (seen.update({name: current()}), real(*args, **more))[1])

    cuda = SimpleNamespace(is_initialized=lambda: True, current_device=current)
    cuda.set_device = lambda index: setattr(local, "device", index)
    monkeypatch.setattr("monoserve.device.threads.torch", SimpleNamespace(cuda=cuda))
    watched = {"save_weights": Residency, "close": Residency, "host_empty": shards, "read": WeightStore}
    for name, owner in watched.items():
        spy(owner, name)
    cuda.set_device(3)
    settings = {"device": "cpu", "num_gpu_blocks_override": 8}

    async def use_async():
        engine = monoserve.AsyncLLM.from_engine_args(monoserve.AsyncEngineArgs(model=str(tiny), **settings))
        await engine.sleep()

    if kind == "LLM":
        with monoserve.LLM(tiny, **settings) as llm:
            llm.sleep()
    else:
        asyncio.run(use_async())
    assert seen == dict.fromkeys(watched, 3)
