"""A block's hash is the same whether it is computed or remembered."""

import random
from array import array

import pytest

from monoserve.scheduler import hashes
from monoserve.scheduler.hashes import BlockHashes, hash_block, hash_salt
from tests.scheduler.harness import make_request


@pytest.mark.parametrize("block_size", [16, 128])
def test_remembered_hashes_are_those_of_the_chain(block_size, monkeypatch):
    rng, hashed = random.Random(block_size), []
    start = rng.choices(range(1000), k=5000)
    monkeypatch.setattr(hashes, "hash_block", lambda *given: (hashed.append(given), hash_block(*given))[1])
    # Each case has the tokens that it shares with the first prompt, its salt, and the tokens that need no hashing.
    for shared, salt, known in [(5000, "", 0), (5000, "", 4096), (2047, "", 1024), (5000, "salt", 0), (0, "", 0)]:
        prompt, output = start[:shared] + rng.choices(range(1000, 2000), k=5100 - shared), [7] * 300
        tokens, chain, count = array("i", prompt + output), [hash_salt(salt)], 5400 // block_size
        for block in range(count):
            chain.append(hash_block(chain[-1], tokens[block * block_size : (block + 1) * block_size]))
        hashed.clear()
        made = BlockHashes(make_request(prompt, cache_salt=salt), output, block_size)
        assert made.of_blocks(0, 1) + made.of_blocks(1, count) == chain[1:]
        assert len(hashed) == count - known // block_size
