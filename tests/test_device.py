"""What --device auto does where torch can use no GPU."""

import warnings

import pytest
import torch

from monoserve.core.errors import StartupError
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
