"""Makes pictures whose files have the sizes of real ones, and so take as long to send and to decode."""

import base64
import io
import random
import string
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from bench.harness.script import Body

_SCENE = 1536  # the side of the square that photos are cut from
_LINE_HEIGHT, _WINDOW = 32, (1280, 1080)
_STAMP = 16  # the side of a square of noise, which makes each picture unlike any other


class Kind(NamedTuple):
    """A photo as JPEG, or a screenshot as PNG."""

    width: int
    height: int
    is_screenshot: bool = False


def image_parts(kind: Kind, count: int, rng: random.Random) -> list[Body]:
    """Returns the message parts of `count` pictures, as data URLs. The same `rng` gives the same pictures."""
    _scene()  # or else each thread would make it
    with ThreadPoolExecutor() as pool:
        urls = pool.map(_data_url, [kind] * count, [random.Random(rng.random()) for _ in range(count)])
    return [{"type": "image_url", "image_url": {"url": url}} for url in urls]


def _data_url(kind: Kind, rng: random.Random) -> str:
    picture = (_screenshot if kind.is_screenshot else _photo)(kind.width, kind.height, rng)
    picture.paste(Image.frombytes("RGB", (_STAMP, _STAMP), rng.randbytes(3 * _STAMP**2)))
    file, form = io.BytesIO(), "png" if kind.is_screenshot else "jpeg"
    picture.save(file, form, quality=90)
    return f"data:image/{form};base64,{base64.b64encode(file.getvalue()).decode()}"


@cache
def _scene() -> Image.Image:
    """Returns noise with detail at every scale. As in nature, the finer detail is fainter, and has little colour."""
    rng, pixels = np.random.default_rng(0), np.full((_SCENE, _SCENE, 3), 128, np.float32)
    for grain in (256, 64, 16, 4, 1):
        noise = rng.standard_normal((3 if grain > 4 else 1, _SCENE // grain, _SCENE // grain), np.float32)
        channels = [Image.fromarray(channel).resize((_SCENE, _SCENE), Image.Resampling.BICUBIC) for channel in noise]
        pixels += 5 * grain**0.35 * np.dstack([np.asarray(channel) for channel in channels])
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _photo(width: int, height: int, rng: random.Random) -> Image.Image:
    """Cuts a photo from the scene, which repeats in every direction."""
    photo, left, top = Image.new("RGB", (width, height)), rng.randrange(_SCENE), rng.randrange(_SCENE)
    for x in range(-left, width, _SCENE):
        for y in range(-top, height, _SCENE):
            photo.paste(_scene(), (x, y))
    return photo


@cache
def _lines() -> list[Image.Image]:
    """Returns masks of lines of text. Drawing text is slow, so all screenshots choose from these."""
    rng, font, masks = random.Random(0), ImageFont.load_default(_LINE_HEIGHT * 0.7), []
    for _ in range(128):
        masks.append(mask := Image.new("L", (_WINDOW[0], _LINE_HEIGHT)))
        text = "".join(rng.choices(string.ascii_lowercase + " " * 6, k=rng.randrange(100)))
        ImageDraw.Draw(mask).text((_LINE_HEIGHT, 0), text, 255, font)
    return masks


def _screenshot(width: int, height: int, rng: random.Random) -> Image.Image:
    """Tiles the screen with light and dark windows of text, and puts a photo in one corner."""
    screen = Image.new("RGB", (width, height))
    for x in range(0, width, _WINDOW[0]):
        for y in range(0, height, _WINDOW[1]):
            paper, ink = rng.sample([(250, 250, 248), (30, 32, 38)], 2)
            screen.paste(paper, (x, y, x + _WINDOW[0], y + _WINDOW[1]))
            for top in range(y, y + _WINDOW[1] - _LINE_HEIGHT, _LINE_HEIGHT):
                screen.paste(ink, (x, top), rng.choice(_lines()))
    screen.paste(_photo(width // 5, height // 5, rng))
    return screen
