"""Resizes an image to the very pixels that one call of Pillow gives, on several cores where that is possible.

A screenshot usually changes only its height, as from 2,160 to 2,176. Each column is then resized alone, so bands of
them can be. If both sides change, the result depends on which goes first, and releases of Pillow differ in that.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image as Bitmap

_BAND_PIXELS = 2**18  # a few milliseconds of work
_THREADS = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8), "resizer")


def resized(bitmap: "Bitmap", width: int, height: int, resample: int) -> "Bitmap":
    from PIL import Image

    if bitmap.size == (width, height):
        return bitmap
    step = max(_BAND_PIXELS // max(bitmap.height, height), 1)
    if bitmap.width != width or width < 2 * step:
        return bitmap.resize((width, height), resample)
    result = Image.new(bitmap.mode, (width, height), None)

    def resize_band(left: int) -> None:
        band = bitmap.crop((left, 0, min(left + step, width), bitmap.height))
        result.paste(band.resize((band.width, height), resample), (left, 0))

    list(_THREADS.map(resize_band, range(0, width, step)))
    return result
