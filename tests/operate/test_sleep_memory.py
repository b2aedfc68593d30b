"""A GPU's memory, as its driver counts it. Nothing else may use the card during a `whole_card` test."""

import gc
from pathlib import Path

import pytest
import torch

from bench.checkpoint import write_checkpoint
from bench.shapes import SHAPES
from monoserve import LLM, SamplingParams
from monoserve.core.errors import NotEnoughMemory
from monoserve.device import memory

GIB = 2**30
PARAMS = SamplingParams(temperature=1, seed=1, max_tokens=20, logprobs=1)


def free():
    return torch.cuda.mem_get_info()[0]


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def answer(llm):
    return llm.generate([5] * 100, PARAMS, use_tqdm=False)[0].outputs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("model"), SHAPES["qwen3-0.6b"] | {"num_hidden_layers": 4})
    return folder


@pytest.fixture
def llm(folder):
    with LLM(folder, kv_cache_memory_bytes="4G", max_num_seqs=8, max_num_batched_tokens=128) as llm:
        yield llm


@pytest.mark.gpu
@pytest.mark.whole_card
def test_memory_is_back_when_sleep_returns_and_cycles_leak_none(llm):
    expected, samples = answer(llm), []
    weights = sum(weight.values.nbytes for weight in llm._model.engine.store.weights.by_name.values())
    gc.collect()
    torch.cuda.empty_cache()
    for level in (1, 2) * 6:
        awake = free()
        llm.sleep(level)
        assert free() - awake > 4 * GIB + weights - 2**24
        samples.append((free(), resident()))
        llm.wake_up()
        assert answer(llm) == expected
    assert samples[-2][1] - samples[-1][1] == pytest.approx(weights, rel=0.1)  # the host's copy
    assert samples[-1][0] >= samples[3][0]
    assert samples[-1][1] - samples[3][1] < 2**26
    llm.close()
    assert free() >= samples[-1][0]


@pytest.mark.gpu
@pytest.mark.whole_card
def test_a_wake_on_a_full_card_is_undone_and_can_be_retried(llm):
    expected = answer(llm)
    llm.sleep()
    neighbour = torch.empty(
        free() - 2 * GIB, dtype=torch.uint8, device="cuda"
    )  # the weights fit, and the pool does not
    before = free()
    with pytest.raises(NotEnoughMemory, match="still asleep"):
        llm.wake_up()
    assert (llm.is_sleeping(), free() >= before) == (True, True)
    del neighbour
    torch.cuda.empty_cache()
    assert llm.wake_up()
    assert answer(llm) == expected


@pytest.mark.gpu
def test_a_sleep_that_finds_no_host_memory_is_undone(llm, monkeypatch):
    expected = answer(llm)
    llm.reset_prefix_cache()
    monkeypatch.setattr(memory, "container_room", lambda: 2**20)
    with pytest.raises(NotEnoughMemory, match="level 2"):
        llm.sleep()
    assert answer(llm) == expected


def test_the_room_under_a_containers_limit(tmp_path):
    for name, text in {
        "max": "1000\n",
        "current": "900\n",
        "stat": "anon 5\nactive_file 30\ninactive_file 20\n",
    }.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert memory.container_room(tmp_path) == 150
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.container_room(tmp_path) == float("inf")
