from contextlib import ExitStack
from functools import partial

import pytest

from monoserve.runner.parallel.build import SHARED_GPU
from tests.ranks.sizes import model


@pytest.fixture(scope="package", autouse=True)
def one_card():
    """On a GPU, all ranks take turns on one card, and talk over loopback."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SHARED_GPU, "1")
        patch.setenv("NCCL_RAS_ENABLE", "0")  # it would listen on a fixed port
        yield


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return partial(model, tmp_path_factory.mktemp("ranks"))
