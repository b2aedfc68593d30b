"""Decodes requests' images on threads of their own, so that no text waits behind a picture.

Decoding takes many times the memory of its result. So that memory is claimed only once a thread is free, and a picture
that does not fit waits for those that are being decoded.
"""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from monoserve.api.errors import drop_locals
from monoserve.api.images import NUM_THREADS, together
from monoserve.core.errors import BadImage, InvalidRequest
from monoserve.core.memory_budget import Claim
from monoserve.media.reader import ImageReader, OpenedImage

_PIXELS_SHARE = 4  # pixels are kept only while under a quarter of the budget is in lasting use
_POLL_S = 0.01  # the engine's threads decode too, and tell nobody when they end


class Pixels:
    """The pixels that one request holds for the engine, which decodes an image again if it has none."""

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.held: dict[OpenedImage, int] = {}  # the bytes that are claimed for each

    def keep(self, image: OpenedImage) -> None:
        size, budget = len(image.pixels or b""), self.claim.budget
        if budget.used - budget.transient + size > budget.limit // _PIXELS_SHARE:
            image.pixels = None
        else:
            self.claim.grow(size)
            self.held[image] = size

    def drop(self) -> None:
        for image in self.held:
            image.pixels = None
        self.settle()

    def settle(self) -> None:
        """Gives back the claim for those that the engine has dropped."""
        for image in [image for image in self.held if image.pixels is None]:
            self.claim.shrink(self.held.pop(image))


class ImageDecoder:
    """Only the event loop's thread may use it."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(NUM_THREADS, "image-decoder")
        self._places = asyncio.Semaphore(NUM_THREADS)

    async def decode(self, reader: ImageReader, images: Sequence[OpenedImage], pixels: Pixels) -> None:
        """A request queues only a few images at a time, so that one with hundreds takes turns with the others."""
        left = iter(images)

        async def work() -> None:
            for image in left:
                await self._decode(reader, image, pixels)

        await (work() if len(images) < 2 else together(work() for _ in images[:NUM_THREADS]))

    async def _decode(self, reader: ImageReader, image: OpenedImage, pixels: Pixels) -> None:
        def end(_: object) -> None:  # a thread cannot be interrupted, so this may come after the request has ended
            self._places.release()
            claim.budget.count_transient(-claim.size)
            claim.release()

        await self._places.acquire()
        try:
            claim = await self._claim_for(image, pixels)
        except BaseException:
            self._places.release()
            raise
        claim.budget.count_transient(claim.size)
        running = asyncio.get_running_loop().run_in_executor(self._threads, _load, reader, image)
        running.add_done_callback(end)
        if error := await asyncio.shield(running):
            raise error
        pixels.keep(image)

    async def _claim_for(self, image: OpenedImage, pixels: Pixels) -> Claim:
        claim, size = Claim(pixels.claim.budget), 3 * image.shape.num_pixels + (image.work_bytes or 0)
        try:
            pixels.claim.check_fits(size - sum(pixels.held.values()))
        except InvalidRequest as error:
            raise BadImage(image.name, f"is too large to decode: {error}", image.field) from None
        while claim.budget.transient and not claim.has_room(size):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        if not claim.has_room(size):
            pixels.drop()
        claim.grow(size)
        return claim


def _load(reader: ImageReader, image: OpenedImage) -> Exception | None:
    """Returns any error, because nobody may be left to catch it."""
    try:
        reader.load(image)
    except Exception as error:
        drop_locals(error)
        return error
    return None
