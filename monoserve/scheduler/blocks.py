"""The pool of KV blocks, and the prefix cache over it.

A block is free, cached (idle, but findable by its hash), or held. Only a full block whose step has landed gets a hash,
and it is never written again, so any number of sequences may hold it. A partly filled one has one writer, who only
appends, so a connector may read what it holds already.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def hash_block(parent: bytes, tokens: Sequence[int]) -> bytes:
    # A collision would serve one client another's KV, so the hash is cryptographic.
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


def hash_salt(cache_salt: str) -> bytes:
    """The parent of a first block. It is another function, so that no salt can pose as a prefix."""
    return hashlib.blake2s(cache_salt.encode()).digest()


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.holders = [0] * num_blocks
        self.free = list(reversed(range(num_blocks)))  # a stack: on a CPU, a block never used takes no memory
        self.cached: OrderedDict[int, None] = OrderedDict()  # the first is the next to be evicted
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return len(self.free) + len(self.cached)

    def find(self, block_hash: bytes) -> int | None:
        return self._by_hash.get(block_hash)

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Holds the `shared` blocks and `count` empty ones after them, or nothing if there are too few."""
        if count + sum(block in self.cached for block in shared) > self.num_available:
            return None
        for block in shared:
            self.cached.pop(block, None)
        # In order, so that neighbours in the pool are neighbours in the sequence, and can be transferred as one.
        blocks = [*shared, *sorted(self.free.pop() if self.free else self._evict() for _ in range(count))]
        for block in blocks:
            self.holders[block] += 1
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        """Adds a holder to blocks that are held."""
        for block in blocks:
            assert self.holders[block] > 0
            self.holders[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first: a prefix is useless without its beginning, so the end should be evicted sooner.
        for block in reversed(blocks):
            assert self.holders[block] > 0
            self.holders[block] -= 1
            if self.holders[block] == 0:
                if block in self._hashes:
                    self.cached[block] = None
                else:
                    self.free.append(block)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Makes a held block findable, unless another with the same contents already is."""
        if self._by_hash.setdefault(block_hash, block) == block:
            self._hashes[block] = block_hash

    def forget(self, blocks: Iterable[int]) -> None:
        """Takes blocks out of the prefix cache. None of them may be in `cached`."""
        for block in blocks:
            if block in self._hashes:
                del self._by_hash[self._hashes.pop(block)]

    def forget_all(self) -> None:
        self.free += self.cached
        self.cached.clear()
        self._by_hash.clear()
        self._hashes.clear()

    def _evict(self) -> int:
        block, _ = self.cached.popitem(last=False)
        self.forget([block])
        return block
