import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monoserve.api.errors import NotFound
from monoserve.api.response_store import ResponseStores, Turn

KB = b"x" * 1000


def history(store, name):
    return [turn.items for turn in store.get(name)[1].back_to_first()]


def has(store, name):
    with suppress(NotFound):
        return bool(store.get(name))
    return False


def test_the_least_recently_used_goes_first():
    store = ResponseStores(35_000).of("")
    for name in "abc":
        store.put(name, 10 * KB, Turn(b"[]", None))
    store.get("a")
    store.put("d", 10 * KB, Turn(b"[]", None))
    assert [name for name in "abcd" if has(store, name)] == ["a", "c", "d"]


def test_one_too_large_to_fit_evicts_nothing():
    store = ResponseStores(10_000).of("")
    assert store.put("a", KB, first := Turn(5 * KB, None))
    assert not store.put("b", KB, Turn(5 * KB, first))
    assert has(store, "a")
    assert not has(store, "b")


def test_a_long_chain_takes_linear_room_and_outlives_its_links():
    count = 5000
    store, turn = ResponseStores(count * 400).of(""), None
    for index in range(count):
        assert store.put(str(index), KB, turn := Turn(b"%d" % index, turn))
    assert not has(store, "0")
    assert history(store, str(count - 1)) == [b"%d" % index for index in reversed(range(count))]


def test_a_turn_counts_again_if_it_was_evicted_while_its_next_was_written():
    store = ResponseStores(100_000).of("")
    store.put("a", b"", first := Turn(10 * KB, None))
    store.delete("a")
    assert store.num_bytes == 0
    store.put("b", b"", Turn(KB, first))
    assert store.num_bytes > 11_000


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 30), st.booleans()), max_size=30))
def test_whatever_is_kept_is_counted_and_within_the_bound(steps):
    store, turns = ResponseStores(15_000).of(""), []
    for index, (size, other, deletes) in enumerate(steps):
        turns.append(Turn(size * KB, turns[other] if other < index else None))
        store.put(str(index), KB, turns[-1])
        if deletes and has(store, str(other)):
            store.delete(str(other))
        kept = [number for number in range(index + 1) if has(store, str(number))]
        reached = {turn for number in kept for turn in turns[number].back_to_first()}
        assert len(kept) * len(KB) + sum(turn.size for turn in reached) <= store.num_bytes <= 15_000
    for name in map(str, range(len(steps))):
        if has(store, name):
            store.delete(name)
    assert store.num_bytes == 0


def test_threads_share_it():
    store, root = ResponseStores(8000).of(""), Turn(KB, None)
    names = [str(index) for index in range(20_000)]

    def use(share):
        for name in share:
            store.put(name, KB, Turn(b"[]", root))
            has(store, name)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(use, [names[start::4] for start in range(4)]))
    finally:
        sys.setswitchinterval(interval)
    for name in names:
        with suppress(NotFound):
            store.delete(name)
    assert (store.num_bytes, root.holders) == (0, 0)


def test_zero_turns_it_off():
    store = ResponseStores(0).of("")
    assert not store.put("a", b"", Turn(b"", None))
    with pytest.raises(NotFound, match="--responses-store-bytes 0"):
        store.get("a")


def test_one_tenant_cannot_push_out_the_little_that_another_has():
    stores = ResponseStores(35_000)
    stores.of("modest").put("a", KB, Turn(b"[]", None))
    for index in range(20):
        assert stores.of("greedy").put(str(index), 10 * KB, Turn(b"[]", None))
    assert (has(stores.of("modest"), "a"), has(stores.of("greedy"), "a")) == (True, False)
    assert stores.of("modest").num_bytes + stores.of("greedy").num_bytes <= 35_000
