"""Decodes an image into upright RGB pixels, with Pillow. What is transparent lies on white."""

import hashlib
import io
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import BmpImagePlugin, ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.Image import Image as Bitmap
from PIL.Image import Transpose
from PIL.ImageFile import ImageFile

from monoserve.media.families import Unusable

_MAX_SIDE = 2**16
_STRIP = 2**21  # pixels. Pillow holds the GIL while it makes bytes of an image, so it gets this many at a time


class _Format(NamedTuple):
    name: str
    start: bytes  # a pattern for the file's first bytes
    decoder: Callable[[io.BytesIO], ImageFile]


# `Image.open` is not used, since it has a limit on pixels of its own, which only a global variable changes.
_FORMATS = (
    _Format("JPEG", rb"\xff\xd8\xff", JpegImagePlugin.JpegImageFile),
    _Format("PNG", rb"\x89PNG\r\n\x1a\n", PngImagePlugin.PngImageFile),
    _Format("WebP", rb"RIFF....WEBP", WebPImagePlugin.WebPImageFile),
    _Format("GIF", rb"GIF8[79]a", GifImagePlugin.GifImageFile),
    _Format("BMP", rb"BM.{12}[\x0c-\x7c]\0\0\0", BmpImagePlugin.BmpImageFile),
)
_OTHER_FILES = {
    rb"....ftypavi": "an AVIF image",
    rb"....ftyp(hei|hev|mif1|msf1)": "a HEIC image",
    rb"....ftyp|\x1aE\xdf\xa3": "a video",
    rb"II[*+]\0|MM\0[*+]": "a TIFF image",
    rb"%PDF": "a PDF document",
    rb"(?i)\W*<(!doctype html|html|head|body)": "an HTML page",
    rb"\W*<(.*<)?svg": "an SVG drawing",
}
_TURNS = {  # by EXIF orientation. From 5 on, they swap the sides
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_loading = threading.Lock()  # a caller may give one Pillow image, whose file is still unread, to several requests


class Header(NamedTuple):
    width: int  # once it is upright
    height: int
    work_bytes: int  # the most memory that decoding takes


class Source:
    """An image that can be decoded any number of times, on any thread. Its methods raise Unusable."""

    digest: bytes

    def header(self) -> Header:
        raise NotImplementedError

    def bitmap(self) -> Bitmap:
        """Returns the image upright and in RGB. The caller must not change it."""
        raise NotImplementedError

    def pixels(self, cut: Callable[[Bitmap], Iterable[Bitmap]]) -> bytes:
        """Returns the bytes of the tiles that `cut` makes of the image."""
        return b"".join(strip.tobytes() for tile in cut(self.bitmap()) for strip in _strips(tile))


def source(given: bytes | Bitmap, grow: Callable[[int], None], max_pixels: int) -> Source:
    """`grow` claims the memory that the source keeps, beside a file's own bytes."""
    if isinstance(given, bytes):
        return _File(given, max_pixels)
    if isinstance(given, Bitmap):
        return _Copy(given, grow, max_pixels)
    raise Unusable(f"must be a Pillow image or the bytes of a file, not {type(given).__name__}")


class _File(Source):
    def __init__(self, file: bytes, max_pixels: int) -> None:
        self.digest = b"file" + hashlib.sha256(file).digest()
        self._file, self._max_pixels = file, max_pixels

    def header(self) -> Header:
        with self._opened() as opened:
            width, height = opened.size[:: -1 if _orientation(opened) >= 5 else 1]
            return Header(width, height, 16 * width * height)

    def bitmap(self) -> Bitmap:
        with self._opened() as opened:
            orientation = _orientation(opened)
            opened.load()
            return _upright(_rgb(opened), orientation)

    @contextmanager
    def _opened(self) -> Iterator[ImageFile]:
        kind = _format(self._file)
        with _refusing_broken(f"{kind.name} file"):
            opened = kind.decoder(io.BytesIO(self._file))
            _check_size(*opened.size, self._max_pixels)
            yield opened


class _Copy(Source):
    """A Pillow image as it was when it was given. Its owner may change it afterwards."""

    def __init__(self, given: Bitmap, grow: Callable[[int], None], max_pixels: int) -> None:
        _check_size(*given.size, max_pixels)
        grow(4 * given.width * given.height)
        with _refusing_broken("Pillow image"):
            with _loading:
                given.load()
                orientation = _orientation(given)
            bitmap = _upright(_rgb(given), orientation)
            self._bitmap = bitmap.copy() if bitmap is given else bitmap
        digest = hashlib.sha256(repr(bitmap.size).encode())
        for strip in _strips(self._bitmap):
            digest.update(strip.tobytes())
        self.digest = b"copy" + digest.digest()

    def header(self) -> Header:
        return Header(*self._bitmap.size, work_bytes=0)

    def bitmap(self) -> Bitmap:
        return self._bitmap


def _format(file: bytes) -> _Format:
    start = file[:512]
    for kind in _FORMATS:
        if re.match(kind.start, start, re.DOTALL):
            return kind
    if not file:
        raise Unusable("is empty")
    other = next((name for pattern, name in _OTHER_FILES.items() if re.match(pattern, start, re.DOTALL)), None)
    *names, last = (kind.name for kind in _FORMATS)
    raise Unusable(f"is {other or 'not an image of a known format'}; send a {', '.join(names)} or {last} file")


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if not width * height:
        raise Unusable(f"has {width} x {height} pixels, so it is empty")
    if width * height > max_pixels or max(width, height) > _MAX_SIDE:
        limit = f"{max_pixels:,} in all" if width * height > max_pixels else f"{_MAX_SIDE:,} on a side"
        raise Unusable(f"has {width} x {height} pixels, and the limit is {limit}; shrink it")


@contextmanager
def _refusing_broken(what: str) -> Iterator[None]:
    try:
        yield
    except (Unusable, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise errors of almost every kind
        raise Unusable(f"is a broken or truncated {what} ({str(error)[:200]})") from None


def _orientation(bitmap: Bitmap) -> int:
    try:
        orientation = Bitmap.getexif(bitmap).get(ExifTags.Base.Orientation)  # a PNG's own method decodes the pixels
    except Exception:  # broken metadata does not stop a viewer from showing the picture either
        return 1
    return int(orientation) if orientation in _TURNS else 1


def _upright(bitmap: Bitmap, orientation: int) -> Bitmap:
    return bitmap.transpose(_TURNS[orientation]) if orientation in _TURNS else bitmap


def _rgb(bitmap: Bitmap) -> Bitmap:
    if bitmap.mode.startswith("I;16"):
        return _rgb_of_16_bits(bitmap)
    if not bitmap.has_transparency_data:
        return bitmap if bitmap.mode == "RGB" else bitmap.convert("RGB")
    layer = bitmap if bitmap.mode == "RGBA" else bitmap.convert("RGBA")
    white = Image.new("RGB", bitmap.size, "white")
    white.paste(layer, mask=layer)
    return white


def _rgb_of_16_bits(bitmap: Bitmap) -> Bitmap:
    """Keeps each grey value's high byte, as Pillow does with colours. Its own conversion clips greys at 255."""
    result, top = Image.new("RGB", bitmap.size), 0
    for strip in _strips(bitmap):
        values = np.asarray(strip)
        grey = (values >> 8).astype(np.uint8)
        if "transparency" in bitmap.info:
            grey[values == bitmap.info["transparency"]] = 255
        result.paste(Image.fromarray(grey), (0, top))
        top += strip.height
    return result


def _strips(bitmap: Bitmap) -> Iterator[Bitmap]:
    width, height = bitmap.size
    rows = _STRIP // width
    if height <= rows:
        yield bitmap
    else:
        yield from (bitmap.crop((0, top, width, min(top + rows, height))) for top in range(0, height, rows))
