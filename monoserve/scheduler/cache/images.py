"""The pages that hold the tower's output for images.

A sequence gets them at admission, for each image that its prefix hit does not cover, so that no prefill stalls half-way
for want of pages. It holds them until it has computed that image's tokens. Sequences with the same image and the same
salt share one output, whether it has been encoded yet or not. Once it has, its pages are cached like any others.
"""

import hashlib
from collections.abc import Iterator

from monoserve.core.cache import IMAGES, BlockKey, Fixed
from monoserve.core.images import Image, TowerOutput
from monoserve.scheduler.cache.pool import PagePool
from monoserve.scheduler.hashes import hash_salt
from monoserve.scheduler.sequence import Sequence

Needed = dict[bytes, TowerOutput]  # by the image's digest


class TowerOutputs:
    """The part of the cache manager that serves images."""

    def __init__(self, policy: Fixed, pool: PagePool, is_caching: bool) -> None:
        self._policy, self._pool, self._is_caching = policy, pool, is_caching
        self._by_hash: dict[bytes, TowerOutput] = {}  # of the first page
        self._held: dict[Sequence, Needed] = {}

    def of(self, sequence: Sequence) -> Needed:
        return self._held.get(sequence, {})

    def find(self, sequence: Sequence, num_cached: int) -> Needed:
        """Returns the outputs that a sequence needs after so many tokens. It takes no page."""
        needed = {each.image.digest: each.image for each in sequence.request.images if each.end > num_cached}
        return {digest: self._find(sequence, image) for digest, image in needed.items()}

    def admit(self, sequence: Sequence, needed: Needed, empty: Iterator[int]) -> None:
        """Takes over the holds on the pages that `find` gave, and takes the other pages from `empty`."""
        for output in needed.values():
            output.pages = output.pages or [next(empty) for _ in output.hashes]
            output.holders += 1
            self._by_hash[output.hashes[0]] = output
        for image, _ in sequence.request.images:
            if (wanted := needed.get(image.digest)) and not wanted.is_encoded:
                wanted.pixels = wanted.pixels or image.pixels
            image.pixels = None
        self._held[sequence] = needed

    def publish(self, output: TowerOutput) -> None:
        """Call it once the step that ends the encoding has been planned. Every later step runs behind that one."""
        output.is_encoded = True
        if self._is_caching and output.era == self._pool.era:
            for page, page_hash in zip(output.pages, output.hashes, strict=True):
                if page_hash not in self._pool.by_hash:  # the pool may have evicted only a part of an earlier output
                    self._pool.publish(page, BlockKey(page_hash, None, (), "", table=IMAGES), is_spare=False)

    def move_on(self, sequence: Sequence) -> None:
        """Gives up the outputs of the images that the sequence has computed."""
        if held := self._held.get(sequence):
            ahead = {each.image.digest for each in sequence.request.images if each.end > sequence.num_computed}
            for digest in [digest for digest in held if digest not in ahead]:
                self._release(held.pop(digest))

    def release(self, sequence: Sequence) -> None:
        for output in self._held.pop(sequence, {}).values():
            self._release(output)

    def forget(self, sequence: Sequence) -> None:
        """Keeps later sequences from the outputs of all this one's images."""
        for image, _ in sequence.request.images:
            hashes = self._hashes(sequence, image)
            if output := self._by_hash.pop(hashes[0], None):
                output.era = -1
            self._pool.forget([page for page in map(self._pool.by_hash.get, hashes) if page is not None])

    def _find(self, sequence: Sequence, image: Image) -> TowerOutput:
        hashes, pool = self._hashes(sequence, image), self._pool
        if (output := self._by_hash.get(hashes[0])) and output.era == pool.era:
            return output
        is_cached = all(each in pool.by_hash for each in hashes)
        return TowerOutput(hashes, pool.era, [pool.by_hash[each] for each in hashes if is_cached], is_cached)

    def _hashes(self, sequence: Sequence, image: Image) -> list[bytes]:
        """They have the salt in them, or a client could tell by the time which images another has sent."""
        key = hashlib.blake2s(image.digest, key=hash_salt(sequence.request.cache_salt)).digest()
        return [key + index.to_bytes(4) for index in range(self._policy.pages_for(image.shape.num_tokens))]

    def _release(self, output: TowerOutput) -> None:
        self._pool.release(output.pages)
        output.holders -= 1
        if not output.holders and self._by_hash.get(output.hashes[0]) is output:
            del self._by_hash[output.hashes[0]]
