"""Makes an `Image` of a file or of a Pillow image, and decodes it unless it has been seen before."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from monoserve.core.errors import InvalidRequest
from monoserve.core.memory_budget import Claim
from monoserve.media.families import Family, Layout, Unusable
from monoserve.media.processor import Processor
from monoserve.media.prompt import Placeholders, PromptImage, Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image as Bitmap

    from monoserve.media.decoding import Source

MAX_PIXELS = 2**26
MAX_KNOWN = 2**14  # images, at about 400 bytes each


@dataclass(eq=False, slots=True, kw_only=True)
class OpenedImage(PromptImage):
    """An image whose header has been read. `ImageReader.load` finishes it."""

    name: str
    field: str
    key: bytes  # of the digest and the salt
    layout: Layout
    work_bytes: int | None  # what decoding takes beside the pixels, or None if it is known and need not be decoded


class ImageReader:
    """Any thread may use it. Its methods block, and free the GIL.

    A known image is read faster, which would tell one client what another has sent. So it is known only to its salt.
    """

    def __init__(self, processor: Processor, tokenizer: Tokenizer, max_pixels: int = MAX_PIXELS) -> None:
        """`max_pixels` limits an image as it is sent, before it is resized."""
        from monoserve.media import decoding  # a server of text does not wait for Pillow to be imported

        self.processor = processor
        self.placeholders = Placeholders(processor.family, tokenizer)
        self._source = partial(decoding.source, max_pixels=max_pixels)
        self._known: OrderedDict[bytes, Layout] = OrderedDict()
        self._lock = threading.Lock()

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
        family = self.processor.with_options(options)
        with _naming(name, field):
            opened = self._source(source, partial((claim or Claim()).grow, field=field))
            digest = hashlib.sha256(opened.digest + msgspec.json.encode(family)).digest()
            key = hashlib.sha256(digest + salt.encode(errors="surrogatepass")).digest()
            layout, work_bytes = self._recall(key), None
            if layout is None:
                header = opened.header()
                layout = self._layout(family, header.width, header.height)
                work_bytes = header.work_bytes + _resizing_bytes(header.height, layout)
        return OpenedImage(
            digest,
            layout.shape,
            partial(_decode, opened, family, layout, name, field),
            file=source if isinstance(source, bytes) else b"",
            options=msgspec.json.encode(options) if options else b"",
            text=family.text(layout),
            name=name,
            field=field,
            key=key,
            layout=layout,
            work_bytes=work_bytes,
        )

    def load(self, image: OpenedImage, claim: Claim | None = None) -> None:
        """Gives an image its pixels, which stay in `claim`. An image that has been loaded before gets none."""
        if image.work_bytes is None or self._recall(image.key):
            return
        claim, kept = claim or Claim(), 3 * image.shape.num_pixels
        try:
            claim.check_fits(kept + image.work_bytes, image.field)
        except InvalidRequest as error:
            raise InvalidRequest(f"{image.name} is too large to decode: {error}", image.field) from None
        with claim.borrow(kept + image.work_bytes, image.field):
            pixels = image.decode()
        claim.grow(kept, image.field)
        image.pixels = pixels
        with self._lock:  # only now is the file known to be sound, so that a later `decode` cannot fail
            self._known[image.key] = image.layout
            if len(self._known) > MAX_KNOWN:
                self._known.popitem(last=False)

    def _recall(self, key: bytes) -> Layout | None:
        with self._lock:
            if layout := self._known.get(key):
                self._known.move_to_end(key)
            return layout

    def _layout(self, family: Family, width: int, height: int) -> Layout:
        layout, most = family.layout(width, height), self.processor.largest.num_tokens
        if layout.shape.num_tokens > most:  # which is possible with do_resize off
            raise Unusable(f"would take {layout.shape.num_tokens:,} tokens, and the limit is {most:,}; shrink it")
        return layout


def _decode(source: "Source", family: Family, layout: Layout, name: str, field: str) -> bytes:
    with _naming(name, field):
        return source.pixels(partial(family.tiles, layout=layout))


def _resizing_bytes(height: int, layout: Layout) -> int:
    """Pillow has 4 bytes for a pixel. It resizes the rows first, which gives the new width at the old height."""
    shape = layout.shape
    return 4 * height * shape.width * (layout.columns or 1) + 12 * shape.num_pixels


@contextmanager
def _naming(name: str, field: str) -> Iterator[None]:
    try:
        yield
    except Unusable as error:
        raise InvalidRequest(f"{name} {error}", field) from None
