"""Knows which sequence is to compute each block that the prefix cache lacks. That sequence is the block's *leader*."""

import itertools

from monoserve.scheduler.cache.manager import Match
from monoserve.scheduler.sequence import Sequence


class Leaders:
    def __init__(self, block_size: int, is_caching: bool) -> None:
        self._block_size, self._is_caching = block_size, is_caching
        self._by_hash: dict[bytes, Sequence] = {}
        self._hashes: dict[Sequence, list[bytes]] = {}

    def after(self, sequence: Sequence, match: Match) -> list[Sequence]:
        """Returns the leader of each block after the sequence's cached prefix, as far as those have one."""
        if match.blocks >= match.most:
            return []
        hashes = itertools.takewhile(self._by_hash.__contains__, sequence.hashes.of_blocks(match.blocks, match.most))
        return list(map(self._by_hash.__getitem__, hashes))

    def add(self, sequence: Sequence, first: int) -> None:
        """Makes a sequence the leader of its blocks from this one on, in place of any other."""
        self.remove(sequence)
        if self._is_caching and (hashes := sequence.hashes.of_blocks(first, sequence.num_tokens // self._block_size)):
            self._hashes[sequence] = hashes
            self._by_hash.update(dict.fromkeys(hashes, sequence))

    def remove(self, sequence: Sequence) -> None:
        by_hash = self._by_hash
        for each in self._hashes.pop(sequence, ()):
            if by_hash.get(each) is sequence:
                del by_hash[each]
