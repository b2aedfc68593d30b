"""The pytest plugin of `make test-gpu`. It collects only files with GPU tests, and starts the long tests first."""

import functools
import itertools
import re
from pathlib import Path

import pytest
import torch

_TESTS = Path(__file__).parent


@functools.cache
def may_have_gpu_tests(path):
    """Judges by the file's text, since other files import packages that a GPU machine may lack.

    Every ordinary collection checks that this misses no GPU test. In operate/, the `server` fixture has a GPU variant.
    """
    return path.parent == _TESTS / "operate" or bool(re.search(r"mark\.gpu|\bdevice[,)]", path.read_text()))


def pytest_configure():
    if not torch.cuda.is_available():  # every test would be skipped, and the run would pass
        raise pytest.UsageError("torch finds no GPU")


def pytest_ignore_collect(collection_path, config):
    """A folder without GPU tests is left out whole, since its conftest.py has imports too."""
    if not collection_path.is_relative_to(_TESTS):  # pytest also asks about the environments, which hold others' tests
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    wanted = [path for path in files if path.suffix == ".py" and may_have_gpu_tests(path)]
    if config.option.markexpr == "whole_card":  # the other files would take longer to import than some tests to run
        wanted = [path for path in wanted if "mark.whole_card" in path.read_text()]
    return None if wanted else True


def _is_long(item):
    """Tests that have no CPU variant are the long ones, with real shapes or several servers. Kernel tests are short."""
    params = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return item.path.parent != _TESTS / "kernels" and not any(isinstance(p, str) and p == "cuda" for p in params)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Deals the long tests out to the start of each worker's share. The others keep their order, to share fixtures.

    `--dist worksteal` gives each worker an equal run of `items`, and an idle worker steals from the end of another's.
    """
    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    if workers == 1:
        return
    long, others = list(filter(_is_long, items)), itertools.filterfalse(_is_long, items)
    ordered = []
    for worker in range(workers):
        size, first = (len(items) - len(ordered)) // (workers - worker), long[worker::workers]
        ordered += [*first, *itertools.islice(others, max(size - len(first), 0))]
    items[:] = [*ordered, *others]
