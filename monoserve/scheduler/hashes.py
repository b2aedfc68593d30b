"""The chain of hashes under which a sequence's blocks are found in the prefix cache.

Whatever changes a block's KV must enter its hash: the adapter, the cache salt and every token up to the block's end.
"""

import hashlib
import itertools
from array import array
from functools import lru_cache

from monoserve.core.cache import BlockKey
from monoserve.core.request import Request, pack_tokens

# The hashes of whole runs of a prompt's tokens are remembered, in at most 20 MiB. A run is a multiple of any block.
_RUN_TOKENS, _MAX_RUNS = 1024, 2048


def hash_block(parent: bytes, tokens: "array[int]") -> bytes:
    # A collision would serve one client another's KV, so the hash is cryptographic.
    return hashlib.sha256(parent + tokens.tobytes()).digest()


@lru_cache(_MAX_RUNS)
def _hash_run(parent: bytes, run: bytes, block_size: int) -> tuple[bytes, ...]:
    """The parent stands for the salt too, so no client is served faster for what one with another salt has sent."""
    tokens = array("i", run)
    blocks = (tokens[start : start + block_size] for start in range(0, len(tokens), block_size))
    return tuple(itertools.accumulate(blocks, hash_block, initial=parent))[1:]


def hash_salt(cache_salt: str, adapter_digest: bytes = b"") -> bytes:
    """Returns the parent of a first block. It uses another function, so that no salt can pose as a prefix."""
    root = hashlib.blake2s(cache_salt.encode()).digest()
    # A third function keeps a salt from posing as an adapter.
    return hashlib.sha3_256(adapter_digest + root).digest() if adapter_digest else root


class BlockHashes:
    """Computes hashes as they are asked for. A block's tokens must be known by then."""

    __slots__ = ("_block_size", "_chain", "_output", "_request")

    def __init__(self, request: Request, output: list[int], block_size: int) -> None:
        self._request, self._output, self._block_size = request, output, block_size
        self._chain = [hash_salt(request.cache_salt, request.adapter_digest)]  # the root, then each block's hash

    def share(self, other: "BlockHashes") -> None:
        """Lets two choices of one prompt hash that prompt once. Neither may have hashed a block yet."""
        if self._request.prompt is other._request.prompt and self._chain == other._chain:
            self._chain = other._chain

    def of_blocks(self, first: int, end: int, table: int = 0) -> list[bytes]:
        """Returns the hashes of these blocks' pages in one page table."""
        prompt, size = self._request.prompt, self._block_size
        while (block := len(self._chain) - 1) < end:
            if (start := block * size) + _RUN_TOKENS <= len(prompt):
                run = pack_tokens(prompt[start : start + _RUN_TOKENS]).tobytes()
                self._chain += _hash_run(self._chain[-1], run, size)
                continue
            if block == len(prompt) // size:  # from here on, the choices differ
                self._chain = self._chain.copy()
            self._chain.append(hash_block(self._chain[-1], self._tokens(block)))
        hashes = self._chain[first + 1 : end + 1]
        return [each + table.to_bytes(2) for each in hashes] if table else hashes

    def of_tables(self, block: int, tables: range) -> tuple[bytes, ...]:
        """Returns the hashes of one block's pages in these page tables, which must come after the first."""
        [each] = self.of_blocks(block, block + 1)
        return tuple([each + table.to_bytes(2) for table in tables])

    def of_prompt(self) -> bytes:
        """Returns a hash of the adapter, the salt and the whole prompt. It is the same at any block size."""
        return hash_block(self._chain[0], pack_tokens(self._request.prompt))

    def keys(self, first: int, end: int, table: int) -> list[BlockKey]:
        """Returns what these blocks' pages hold in one page table."""
        request, hashes = self._request, self.of_blocks(max(first - 1, 0), end, table)
        parent, salt = (hashes.pop(0), "") if first and hashes else (None, request.cache_salt)
        adapter = request.adapter.id if request.adapter else None  # the cache must not keep the adapter loaded
        keys = []
        for block, each in enumerate(hashes, first):
            keys.append(BlockKey(each, parent, self._tokens(block), salt, adapter, table))
            parent, salt = each, ""
        return keys

    def _tokens(self, block: int) -> "array[int]":
        prompt, start, end = self._request.prompt, block * self._block_size, (block + 1) * self._block_size
        tokens, length = array("i", prompt[start:end]), len(prompt)
        if end > length:
            tokens.fromlist(self._output[max(start - length, 0) : end - length])
        return tokens
