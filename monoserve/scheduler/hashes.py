"""The chain of hashes under which a sequence's blocks are found in the prefix cache.

Whatever changes a block's KV must enter its hash: the adapter, the cache salt, and every token and image up to the
block's end. An image enters at the block in which it begins.
"""

import bisect
import hashlib
import itertools
from array import array
from functools import lru_cache
from operator import attrgetter

from monoserve.core.cache import BlockKey
from monoserve.core.request import Request, pack_tokens

# The hashes of whole runs of a prompt's tokens are remembered, in at most 20 MiB. A run is a multiple of any block.
_RUN_TOKENS, _MAX_RUNS = 1024, 2048


def hash_block(parent: bytes, tokens: "array[int]", images: bytes = b"") -> bytes:
    # A collision would serve one client another's KV, so the hash is cryptographic.
    return hashlib.sha256(parent + tokens.tobytes() + images).digest()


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

    __slots__ = ("_block_size", "_chain", "_images", "_output", "_request")

    def __init__(self, request: Request, output: list[int], block_size: int) -> None:
        self._request, self._output, self._block_size = request, output, block_size
        self._chain = [hash_salt(request.cache_salt, request.adapter_digest)]  # the root, then each block's hash
        self._images: dict[int, bytes] = {}  # by the block in which they begin
        for each in request.images:
            block, ends = each.start // block_size, [*itertools.chain(*each.bounds)]
            marks = each.image.digest + array("i", [len(ends), *ends]).tobytes()
            self._images[block] = self._images.get(block, b"") + marks

    def share(self, other: "BlockHashes") -> None:
        """Lets two choices of one prompt hash that prompt once. Neither may have hashed a block yet."""
        is_same = self._request.prompt is other._request.prompt and self._images == other._images
        if is_same and self._chain == other._chain:
            self._chain = other._chain

    def of_blocks(self, first: int, end: int, table: int = 0) -> list[bytes]:
        """Returns the hashes of these blocks' pages in one page table."""
        prompt, size, images = self._request.prompt, self._block_size, self._images
        while (block := len(self._chain) - 1) < end:
            is_text = not images or images.keys().isdisjoint(range(block, block + _RUN_TOKENS // size))
            if (start := block * size) + _RUN_TOKENS <= len(prompt) and is_text:
                run = pack_tokens(prompt[start : start + _RUN_TOKENS]).tobytes()
                self._chain += _hash_run(self._chain[-1], run, size)
                continue
            if block == len(prompt) // size:  # from here on, the choices differ
                self._chain = self._chain.copy()
            self._chain.append(hash_block(self._chain[-1], self._tokens(block), images.get(block, b"")))
        hashes = self._chain[first + 1 : end + 1]
        return [each + table.to_bytes(2) for each in hashes] if table else hashes

    def of_tables(self, block: int, tables: range) -> tuple[bytes, ...]:
        """Returns the hashes of one block's pages in these page tables, which must come after the first."""
        [each] = self.of_blocks(block, block + 1)
        return tuple([each + table.to_bytes(2) for table in tables])

    def of_prompt(self) -> bytes:
        """Returns a hash of the adapter, the salt, the prompt and its images. It is the same at any block size."""
        of_text = hash_block(self._chain[0], pack_tokens(self._request.prompt))
        return hashlib.sha3_256(of_text + b"".join(self._images.values())).digest() if self._images else of_text

    def keys(self, first: int, end: int, table: int) -> list[BlockKey]:
        """Returns what these blocks' pages hold in one page table."""
        request, hashes = self._request, self.of_blocks(max(first - 1, 0), end, table)
        parent, salt = (hashes.pop(0), "") if first and hashes else (None, request.cache_salt)
        adapter = request.adapter.id if request.adapter else None  # the cache must not keep the adapter loaded
        keys = []
        for block, each in enumerate(hashes, first):
            images = self._images_in(block) if self._images else ()
            keys.append(BlockKey(each, parent, self._tokens(block), salt, adapter, table, images))
            parent, salt = each, ""
        return keys

    def _images_in(self, block: int) -> tuple[tuple[bytes, int], ...]:
        start, images = block * self._block_size, self._request.images
        later = itertools.islice(images, bisect.bisect_right(images, start, key=attrgetter("end")), None)
        inside = itertools.takewhile(lambda each: each.start < start + self._block_size, later)
        return tuple([(each.image.digest, each.start - start) for each in inside])

    def _tokens(self, block: int) -> "array[int]":
        prompt, start, end = self._request.prompt, block * self._block_size, (block + 1) * self._block_size
        tokens, length = array("i", prompt[start:end]), len(prompt)
        if end > length:
            tokens.fromlist(self._output[max(start - length, 0) : end - length])
        return tokens
