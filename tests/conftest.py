import gc
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.gpu_run import may_have_gpu_tests

# Triton reads this when a kernel is defined, so it is set before any test module is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Scores of servers are started as commands, and each would compile the package's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

os.environ["UCX_NET_DEVICES"] = "lo"  # test traffic stays on this machine

# A shell starts a background job with SIGINT ignored, and its children inherit that. The Ctrl-C tests need it heard.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers():
    if torch.cuda.is_available():  # some tests count the card's free memory
        return 0
    os.environ["OMP_NUM_THREADS"] = "1"  # for the workers: torch's threads crawl when they must share cores
    return min(len(os.sched_getaffinity(0)), 8)


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu") and not may_have_gpu_tests(item.path):
        raise pytest.UsageError(f"`make test-gpu` would not collect {item.nodeid}; see tests/gpu_run.py")


def pytest_collection_finish():
    """As a server does once it is up. Each full collection would otherwise walk all of torch and transformers."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def free_gpu_memory(request):
    """Engines linger in reference cycles, and torch keeps what it has freed. Many workers would fill the card."""
    yield
    if request.node.get_closest_marker("gpu"):
        gc.collect()
        torch.cuda.empty_cache()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A marked test that is not alone in its process is run by a second pytest, where it is."""
    if not pyfuncitem.get_closest_marker("own_process") or len(pyfuncitem.session.items) == 1:
        return None
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", pyfuncitem.nodeid]
    done = subprocess.run(command, cwd=pyfuncitem.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
    return True


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A checkpoint that no test may change."""
    from tests.checkpoints import make_checkpoint

    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reference(tiny):
    from tests.checkpoints import Reference

    return Reference(tiny)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The shape of `tiny`, with other weights."""
    from tests.checkpoints import make_checkpoint

    return make_checkpoint(tmp_path_factory.mktemp("trained"), seed=1)


@pytest.fixture(scope="session")
def trained_reference(trained):
    from tests.checkpoints import Reference

    return Reference(trained)


@pytest.fixture
def editable(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def with_fp8(monkeypatch):
    """A CPU then holds FP8 and quantises activations as a GPU does, through the twins."""
    monkeypatch.setattr("monoserve_kernels.fp8.has_fp8", lambda device: True)


@pytest.fixture
def with_packed(monkeypatch):
    """A CPU then holds 4-bit weights and weight-only FP8 packed, as a GPU does, and its twins decode them."""
    monkeypatch.setattr("monoserve.models.weights.holds_packed", lambda device: True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
