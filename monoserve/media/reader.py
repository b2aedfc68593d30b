"""Makes an `Image` of a file or of a Pillow image, and decodes it unless it has been seen before."""

import hashlib
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from monoserve.core.errors import InvalidRequest
from monoserve.core.memory_budget import Claim, MemoryBudget
from monoserve.core.settings import ImageSettings
from monoserve.media.families import Family, Layout, Unusable
from monoserve.media.processor import Processor
from monoserve.media.prompt import Placeholders, PromptImage, Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image as Bitmap

    from monoserve.media.decoding import Source

MAX_KNOWN = 2**14  # images, at about 400 bytes each


class _Measures(NamedTuple):
    layout: Layout
    work_bytes: int


class _Work(NamedTuple):
    """The decoding and resizing of one image."""

    make_pixels: Callable[[], bytes]
    num_bytes: int  # the most memory that it takes, with its result
    name: str
    field: str

    def run(self) -> bytes:
        with _naming(self.name, self.field):
            return self.make_pixels()


@dataclass(eq=False, slots=True, kw_only=True)
class OpenedImage(PromptImage):
    """An image whose header has been read. `ImageReader.load` finishes it."""

    key: bytes  # of the digest and the salt
    layout: Layout
    work: _Work


class ImageReader:
    """Any thread may use it. Its methods block, and free the GIL.

    A known image is read faster, which would tell one client what another has sent. So it is known only to its salt.
    """

    def __init__(
        self, processor: Processor, tokenizer: Tokenizer, max_pixels: int = ImageSettings.max_image_pixels
    ) -> None:
        """`max_pixels` limits an image as it is sent, before it is resized."""
        from monoserve.media import decoding  # a server of text does not wait for Pillow to be imported

        self.processor = processor
        self.placeholders = Placeholders(processor.family, tokenizer)
        self._source = partial(decoding.source, max_pixels=max_pixels)
        self._known: OrderedDict[bytes, _Measures] = OrderedDict()
        self._lock, self._claiming, self._turns = threading.Lock(), threading.Lock(), _Turns()

    def read(
        self,
        source: "bytes | Bitmap",
        name: str,
        salt: str = "",
        options: Mapping[str, Any] | None = None,
        claim: Claim | None = None,
        field: str = "messages",
    ) -> OpenedImage:
        """Opens an image and loads it."""
        image = self.open(source, name, salt, options, claim, field)
        self.load(image, claim)
        return image

    def open(
        self,
        source: "bytes | Bitmap",
        name: str,
        salt: str = "",
        options: Mapping[str, Any] | None = None,
        claim: Claim | None = None,
        field: str = "messages",
    ) -> OpenedImage:
        """Finds an image's digest and shape without decoding it, so that a prompt that is too long is refused early.

        An error's message begins with `name`. `options` are the request's mm_processor_kwargs. A Pillow image is
        copied, and the copy stays in `claim`; the bytes of a file are for the caller to claim.
        """
        family, claim = self.processor.with_options(options), claim or Claim()
        with _naming(name, field):
            opened = self._source(source, partial(self._grow, claim, field))
            digest = hashlib.sha256(opened.digest + msgspec.json.encode(family)).digest()
            key = hashlib.sha256(digest + salt.encode(errors="surrogatepass")).digest()
            layout, work_bytes = self._recall(key) or self._measure(opened, family)
        work = _Work(partial(opened.pixels, partial(family.tiles, layout=layout)), work_bytes, name, field)
        return OpenedImage(
            digest,
            layout.shape,
            partial(self._decode_again, work, claim.budget),
            file=source if isinstance(source, bytes) else b"",
            options=msgspec.json.encode(options) if options else b"",
            text=family.text(layout),
            key=key,
            layout=layout,
            work=work,
        )

    def load(self, image: OpenedImage, claim: Claim | None = None) -> None:
        """Gives an image its pixels, which stay in `claim`. An image that has been loaded before gets none.

        Several threads may load the images of one claim at once, if nothing else changes that claim meanwhile.
        """
        if self._recall(image.key):
            return
        claim, work = claim or Claim(), image.work
        passing = Claim(claim.budget)
        try:
            passing.check_fits(work.num_bytes, work.field)
        except InvalidRequest as error:
            raise InvalidRequest(f"{work.name} is too large to decode: {error}", work.field) from None
        with self._turns.take(work.num_bytes, claim.budget):
            claim.check()
            with passing.borrow(work.num_bytes, work.field):
                pixels = work.run()
            self._grow(claim, work.field, len(pixels))
        image.pixels = pixels
        with self._lock:  # only now is the file known to be sound
            self._known[image.key] = _Measures(image.layout, work.num_bytes)
            if len(self._known) > MAX_KNOWN:
                self._known.popitem(last=False)

    def _decode_again(self, work: _Work, budget: MemoryBudget) -> bytes:
        """The request has been admitted, so the memory counts against other requests, but is never refused."""
        with self._turns.take(work.num_bytes, budget):
            budget.take(work.num_bytes, ceiling=sys.maxsize)
            try:
                return work.run()
            finally:
                budget.give(work.num_bytes)

    def _grow(self, claim: Claim, field: str, num_bytes: int) -> None:
        with self._claiming:
            claim.grow(num_bytes, field)

    def _recall(self, key: bytes) -> _Measures | None:
        with self._lock:
            if measures := self._known.get(key):
                self._known.move_to_end(key)
            return measures

    def _measure(self, source: "Source", family: Family) -> _Measures:
        width, height, decoding_bytes = source.header()
        layout, most = family.layout(width, height), self.processor.largest.num_tokens
        if layout.shape.num_tokens > most:  # which is possible with do_resize off
            raise Unusable(f"would take {layout.shape.num_tokens:,} tokens, and the limit is {most:,}; shrink it")
        return _Measures(layout, max(decoding_bytes, family.work_bytes(width, height, layout)))


class _Turns:
    """Has large images wait for each other, so that a burst of them does not fill the budget and get refused."""

    def __init__(self) -> None:
        self._num_bytes = 0  # of the large images that are being decoded
        self._queue, self._ended = threading.Lock(), threading.Condition()

    @contextmanager
    def take(self, num_bytes: int, budget: MemoryBudget) -> Iterator[None]:
        if num_bytes <= budget.limit // 64:
            yield
            return
        with self._queue, self._ended:  # only the first in the queue waits for room, so that none is passed for ever
            self._ended.wait_for(lambda: not self._num_bytes or self._num_bytes + num_bytes <= budget.limit // 4)
            self._num_bytes += num_bytes
        try:
            yield
        finally:
            with self._ended:
                self._num_bytes -= num_bytes
                self._ended.notify()


@contextmanager
def _naming(name: str, field: str) -> Iterator[None]:
    try:
        yield
    except Unusable as error:
        raise InvalidRequest(f"{name} {error}", field) from None
