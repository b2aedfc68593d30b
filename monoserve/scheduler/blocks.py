"""The pool of KV blocks, and the prefix cache over it.

A block is free, cached (idle, but findable by its hash), or held. Only a full block whose step has landed gets a hash,
and it is never written again, so any number of sequences may hold it. A partly filled one has one writer, who only
appends, so a connector may read what it holds already. Only a drafter's KV is ever computed again in place, and no
token depends on that.

A block is evicted no later than the one before it in its prompt, without which it is of no use. Subscribers to KV
events rely on that: they drop a block whose parent they do not know.
"""

import hashlib
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from monoserve.core.cache import BlockKey, Kind


def hash_block(parent: bytes, tokens: Sequence[int]) -> bytes:
    # A collision would serve one client another's KV, so the hash is cryptographic.
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


def hash_salt(cache_salt: str, adapter_digest: bytes = b"") -> bytes:
    """The parent of a first block. It is another function, so that no salt can pose as a prefix."""
    root = hashlib.blake2s(cache_salt.encode()).digest()
    # And a third, so that no salt can pose as an adapter.
    return hashlib.sha3_256(adapter_digest + root).digest() if adapter_digest else root


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.holders = [0] * num_blocks
        self.free = list(reversed(range(num_blocks)))  # a stack: on a CPU, a block never used takes no memory
        self.cached: OrderedDict[int, None] = OrderedDict()  # the first is the next to be evicted
        self.journal: list[tuple[Kind, dict[int, BlockKey]]] = []  # for the engine to take away
        self.has_moved = False  # blocks were taken or released; likewise
        self.era = 0  # grows when the whole cache goes
        self.drafter_filled: set[int] = set()  # blocks whose KV a draft model has too, in its own pool
        self._by_hash: dict[bytes, int] = {}
        self._keys: dict[int, BlockKey] = {}

    @property
    def num_available(self) -> int:
        return len(self.free) + len(self.cached)

    def find(self, block_hash: bytes) -> int | None:
        return self._by_hash.get(block_hash)

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Holds the `shared` blocks and `count` empty ones after them, or nothing if there are too few."""
        if count + sum(block in self.cached for block in shared) > self.num_available:
            return None
        self.has_moved = True
        for block in shared:
            self.cached.pop(block, None)
        # In order, so that neighbours in the pool are neighbours in the sequence, and can be transferred as one.
        blocks = [*shared, *sorted(self.free.pop() if self.free else self._evict() for _ in range(count))]
        for block in blocks:
            self.holders[block] += 1
        self.drafter_filled.difference_update(blocks[len(shared) :])
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        """Adds a holder to blocks that are held."""
        for block in blocks:
            assert self.holders[block] > 0
            self.holders[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        self.has_moved = True
        for block in reversed(blocks):
            assert self.holders[block] > 0
            self.holders[block] -= 1
            if self.holders[block] == 0:
                if block in self._keys:
                    self.cached[block] = None
                else:
                    self.free.append(block)

    def touch(self, hashes: Sequence[bytes]) -> None:
        """Treats the cached ones of a prompt's blocks as if they had just been released."""
        for block_hash in reversed(hashes):
            if (block := self._by_hash.get(block_hash, -1)) in self.cached:
                self.cached.move_to_end(block)

    def next_evictions(self, count: int) -> dict[int, BlockKey]:
        """The cached blocks that taking `count` would evict, in that order."""
        return {block: self._keys[block] for block in itertools.islice(self.cached, max(count - len(self.free), 0))}

    def publish(self, block: int, key: BlockKey) -> None:
        """Makes a held block findable. No other with that hash may be."""
        assert key.hash not in self._by_hash
        self._by_hash[key.hash], self._keys[block] = block, key
        self._note("stored", block, key)

    def forget(self, blocks: Iterable[int]) -> None:
        """Takes blocks out of the prefix cache. None of them may be in `cached`."""
        for block in blocks:
            if block in self._keys:
                self._remove("forgotten", block)

    def evict_all(self) -> None:
        """Held blocks too leave the prefix cache."""
        held = [block for block in reversed(self._keys) if block not in self.cached]
        for block in [*self.cached, *held]:
            self._remove("evicted", block)
        self._empty()

    def forget_all(self) -> None:
        self._by_hash.clear()
        self._keys.clear()
        self.journal.append(("cleared", {}))
        self._empty()

    def _empty(self) -> None:
        self.free += self.cached
        self.cached.clear()
        self.era += 1

    def _evict(self) -> int:
        block, _ = self.cached.popitem(last=False)
        self._remove("evicted", block)
        return block

    def _remove(self, kind: Kind, block: int) -> None:
        key = self._keys.pop(block)
        del self._by_hash[key.hash]
        self._note(kind, block, key)

    def _note(self, kind: Kind, block: int, key: BlockKey) -> None:
        if not self.journal or self.journal[-1][0] != kind:
            self.journal.append((kind, {}))
        self.journal[-1][1][block] = key
