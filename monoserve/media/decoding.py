"""Decodes an image into upright RGB pixels, with Pillow. What is transparent lies on white."""

import ctypes
import hashlib
import importlib.util
import io
import re
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from PIL import BmpImagePlugin, ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.Image import Image as Bitmap
from PIL.Image import Transpose
from PIL.ImageFile import ImageFile

from monoserve.media.families import Unusable

_MAX_SIDE = 2**16
_MAX_READS, _MAX_SCANS = 2**19, 500  # a PNG with a chunk for each row needs half as many reads; a photo has 10 scans
_STRIP = 2**21  # pixels. Pillow holds the GIL while it makes bytes of an image, so it gets this many at a time
_MAX_EXIF = 2**17  # bytes


class _Format(NamedTuple):
    name: str
    start: bytes  # a pattern for the file's first bytes
    decoder: Callable[[io.BytesIO], ImageFile]
    # Finds the width and the height first, for a decoder that allocates a canvas or warns of a bomb as it opens.
    sides: Callable[[bytes], tuple[int, ...] | None] = lambda file: None


def _jpeg_sides(file: bytes) -> tuple[int, ...] | None:
    place = 2
    for _ in range(1000):
        if place + 9 > len(file) or file[place] != 0xFF or (marker := file[place + 1]) == 0xFF:
            break
        if marker in (0xC0, 0xC1, 0xC2):  # the start of a baseline, an extended or a progressive frame
            return struct.unpack_from(">5xHH", file, place)[::-1]
        place += 2 + int.from_bytes(file[place + 2 : place + 4])
    return None


# `Image.open` is not used, since it would refuse a large image without giving its size.
_FORMATS = (
    _Format("JPEG", rb"\xff\xd8\xff", JpegImagePlugin.JpegImageFile, _jpeg_sides),
    _Format("PNG", rb"\x89PNG\r\n\x1a\n....IHDR", PngImagePlugin.PngImageFile, struct.Struct(">16xII").unpack_from),
    _Format("WebP", rb"RIFF....WEBP", WebPImagePlugin.WebPImageFile),
    _Format("GIF", rb"GIF8[79]a", GifImagePlugin.GifImageFile, struct.Struct("<6xHH").unpack_from),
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
    raise Unusable(f"must be a Pillow image, the bytes of a file, a URL or a numpy array, not {type(given).__name__}")


class _File(Source):
    def __init__(self, file: bytes, max_pixels: int) -> None:
        self.digest = b"file" + hashlib.sha256(file).digest()
        self._file, self._max_pixels = file, max_pixels

    def header(self) -> Header:
        with self._opened() as opened:
            orientation = _orientation(opened)
            width, height = opened.size[:: -1 if orientation >= 5 else 1]
            return Header(width, height, 4 * width * height * _num_copies(opened, orientation))

    def bitmap(self) -> Bitmap:
        with self._opened() as opened:
            orientation = _orientation(opened)
            return _upright(_rgb(self._decoded(opened)), orientation)

    def _decoded(self, opened: ImageFile) -> Bitmap:
        if opened.width * opened.height > _STRIP:
            if opened.format == "WEBP" and (bitmap := _still_webp(self._file, opened)):
                return bitmap
            if opened.format != "GIF":
                opened.im = Image.new(opened.mode, opened.size).im  # `load` would clear this memory holding the GIL
        opened.decodermaxblock = 2**20  # the thread must wait for the GIL after each block
        opened.load()
        return opened

    @contextmanager
    def _opened(self) -> Iterator[ImageFile]:
        file, kind = self._file, _format(self._file)
        with _refusing_broken(f"{kind.name} file"):
            if sides := kind.sides(file):
                _check_size(sides, self._max_pixels)
            opened = kind.decoder(_FewReads(file))
            _check_size(opened.size, self._max_pixels)
            if "progressive" in opened.info and file.count(b"\xff\xda") > _MAX_SCANS:  # each passes over all pixels
                raise Unusable(f"is a progressive JPEG file of more than {_MAX_SCANS} scans; save it again")
            if opened.format == "PNG" and (place := file.rfind(b"eXIf", -_MAX_EXIF)) > 0:
                opened.info.setdefault("exif", file[place + 4 :])  # Pillow finds one behind the pixels only by decoding
            yield opened


class _FewReads(io.BytesIO):
    """Pillow walks a file's parts in Python, so millions of tiny ones would take seconds and gigabytes."""

    _num_reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._num_reads += 1
        if self._num_reads > _MAX_READS:
            raise Unusable("is a file of too many tiny parts; save it again, as JPEG or PNG")
        return super().read(size)


class _Copy(Source):
    """A Pillow image as it was when it was given. Its owner may change it afterwards."""

    def __init__(self, given: Bitmap, grow: Callable[[int], None], max_pixels: int) -> None:
        _check_size(given.size, max_pixels)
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


def _check_size(size: tuple[int, ...], max_pixels: int) -> None:
    width, height = size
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
    except Image.DecompressionBombError:  # some decoders apply Pillow's own limit, of 179 million
        raise Unusable("has more pixels than Pillow decodes; shrink it") from None
    except Exception as error:  # Pillow's parsers raise errors of almost every kind
        raise Unusable(f"is a broken or truncated {what} ({str(error)[:200] or type(error).__name__})") from None


def _still_webp(file: bytes, opened: ImageFile) -> Bitmap | None:
    """Calls Pillow's own libwebp, since Pillow holds the GIL for a whole frame. Returns None if that fails."""
    if (decode := _libwebp_decode()) is None:
        return None
    pixels = np.empty((opened.height, opened.width, 4), np.uint8)
    if not decode(file, len(file), pixels.ctypes.data, pixels.nbytes, pixels.strides[0]):  # as for an animation
        return None
    mode = "RGBA" if opened.mode == "RGBA" else "RGBX"
    return Image.frombuffer(mode, opened.size, pixels, "raw", mode, 0, 1)


@cache
def _libwebp_decode() -> Any:
    extension = importlib.util.find_spec("PIL._webp")
    if decode := extension and getattr(ctypes.CDLL(extension.origin), "WebPDecodeRGBAInto", None):
        decode.argtypes = (ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
        decode.restype = ctypes.c_void_p
    return decode


def _num_copies(opened: ImageFile, orientation: int) -> int:
    """Returns how many images of its size, at 4 bytes a pixel, exist at once while a file is decoded."""
    if opened.format == "WEBP":
        return 4
    if opened.mode != "RGB" or opened.has_transparency_data or "progressive" in opened.info:
        return 3
    return 2 if orientation in _TURNS else 1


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
