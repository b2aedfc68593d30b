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

from monoserve.core.errors import BadImage
from monoserve.core.memory_budget import Claim, MemoryBudget
from monoserve.core.settings import ImageSettings
from monoserve.media.families import Family, Layout, Unusable
from monoserve.media.processor import Processor
from monoserve.media.prompt import Placeholders, PromptImage, Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image as Bitmap

    from monoserve.media.decoding import Source

MAX_KNOWN = 2**14  # images, at about 500 bytes each


class _Measures(NamedTuple):
    layout: Layout
    peak_bytes: int  # of decoding and resizing, with the pixels


@dataclass(eq=False, slots=True, kw_only=True)
class OpenedImage(PromptImage):
    """An image whose header has been read. `ImageReader.load` finishes it."""

    name: str
    field: str
    key: bytes  # of the digest and the salt
    work_bytes: int | None  # what `load` takes beside the pixels, or None if the image is known and needs no loading
    measures: _Measures
    make_pixels: Callable[[], bytes]  # as `decode`, but it leaves the memory for its caller to claim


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
        self._lock = threading.Lock()

    def read(
        self, source: "bytes | Bitmap", name: str, salt: str = "", options: Mapping[str, Any] | None = None
    ) -> OpenedImage:
        """Opens an image and loads it, for a caller that has no memory budget."""
        image = self.open(source, name, salt, options)
        self.load(image)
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

        `options` are the request's mm_processor_kwargs. A Pillow image is copied, and the copy stays in `claim`; the
        bytes of a file are for the caller to claim.
        """
        family, claim = self.processor.with_options(options), claim or Claim()
        with _naming(name, field):
            opened = self._source(source, partial(claim.grow, field=field))
            digest = hashlib.sha256(opened.digest + msgspec.json.encode(family)).digest()
            key = hashlib.sha256(digest + salt.encode(errors="surrogatepass")).digest()
            known = self._recall(key)
            layout, peak_bytes = measures = known or self._measure(opened, family)

        def make_pixels() -> bytes:
            with _naming(name, field):
                return opened.pixels(partial(family.tiles, layout=layout))

        return OpenedImage(
            digest,
            layout.shape,
            partial(_counted, make_pixels, peak_bytes, claim.budget),
            file=source if isinstance(source, bytes) else b"",
            options=msgspec.json.encode(options) if options else b"",
            text=family.text(layout),
            name=name,
            field=field,
            key=key,
            work_bytes=None if known else peak_bytes - 3 * layout.shape.num_pixels,
            measures=measures,
            make_pixels=make_pixels,
        )

    def load(self, image: OpenedImage) -> None:
        """Gives an image its pixels, unless it has been loaded before. Claim those and its `work_bytes` first."""
        if image.work_bytes is None or self._recall(image.key):
            return
        image.pixels = image.make_pixels()
        with self._lock:  # only now is the file known to be sound
            self._known[image.key] = image.measures
            if len(self._known) > MAX_KNOWN:
                self._known.popitem(last=False)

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


def _counted(make_pixels: Callable[[], bytes], num_bytes: int, budget: MemoryBudget) -> bytes:
    """Decodes for a request that has been admitted. The memory counts against other requests, but is never refused."""
    budget.take(num_bytes, ceiling=sys.maxsize)
    budget.count_transient(num_bytes)
    try:
        return make_pixels()
    finally:
        budget.count_transient(-num_bytes)
        budget.give(num_bytes)


@contextmanager
def _naming(name: str, field: str) -> Iterator[None]:
    try:
        yield
    except Unusable as error:
        raise BadImage(name, str(error), field) from None
