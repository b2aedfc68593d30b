import pytest

from tests.checkpoints import Reference, make_checkpoint
from tests.pair.conftest import all_logs, spawn, stack, start  # noqa: F401


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """Four layers, so that some are saved and some are not."""
    return make_checkpoint(tmp_path_factory.mktemp("deep"), "Qwen3", num_hidden_layers=4, head_dim=16)


@pytest.fixture(scope="session")
def deep_reference(deep):
    return Reference(deep)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "states"
