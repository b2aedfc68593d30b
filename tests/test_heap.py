import gc

import pytest

from monoserve.core import heap
from monoserve.core.memory_budget import Claim, MemoryBudget

MIB = 2**20


@pytest.mark.own_process
def test_freed_memory_leaves_the_resident_set_once_its_claim_is_gone():
    budget = MemoryBudget()
    heap.trim_heap()
    trimmer, claim, before = heap.Trimmer(budget), Claim(budget), heap.resident_bytes()
    claim.grow(256 * MIB)
    parts = [b"x" * (2**16 + number % 2) for number in range(4096)]
    assert not trimmer.is_due()
    kept = parts[::64]  # these keep the allocator from shrinking the heap by itself
    del parts
    claim.release()
    assert heap.resident_bytes() > before + 128 * MIB
    assert (trimmer.is_due(), trimmer.is_due()) == (True, False)
    trimmer.check()
    assert heap.resident_bytes() < before + 64 * MIB and kept


@pytest.fixture
def paced(monkeypatch):
    thresholds, callbacks, budget = gc.get_threshold(), list(gc.callbacks), MemoryBudget(100 * MIB)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    heap.pace_collections(budget)
    yield budget
    gc.callbacks[:] = callbacks
    gc.set_threshold(*thresholds)


def test_full_collections_wait_for_a_lighter_load_but_not_for_ever(paced, monkeypatch):
    def is_put_off():
        gc.collect(0)
        return gc.get_threshold()[2] > 1000

    with Claim(paced).borrow(30 * MIB):
        assert is_put_off()
    assert not is_put_off()
    with Claim(paced).borrow(30 * MIB):
        monkeypatch.setattr(heap, "_MAX_DELAY_S", 0)
        assert not is_put_off()


def test_the_young_generation_stays_small_while_requests_replace_each_other(paced):
    requests = [[[] for _ in range(100)] for _ in range(300)]
    for number in range(len(requests)):
        requests[number] = [[] for _ in range(100)]
        heap.note_ended_request()
    assert len(gc.get_objects(0)) < 5000
