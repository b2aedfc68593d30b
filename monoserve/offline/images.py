"""Reads the images of one call of `LLM` or `AsyncLLM`, several at a time."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

import numpy as np

from monoserve.api.images import NUM_THREADS, ImagePart, Images, undecoded
from monoserve.core.errors import InvalidRequest
from monoserve.core.images import PlacedImage
from monoserve.core.memory_budget import Claim
from monoserve.engine.build import LoadedModel
from monoserve.media.reader import OpenedImage

T = TypeVar("T")

# A call keeps this many bytes of pixels for its first prompts. The engine decodes later images when it reaches them.
_KEPT_BYTES = 2**28
_MEDIA, _OPTIONS = "multi_modal_data", "mm_processor_kwargs"


def parts_of(media: object) -> list[ImagePart]:
    """Returns the images of a prompt's multi_modal_data."""
    if media is None:
        return []
    if not isinstance(media, Mapping):
        raise InvalidRequest(f'{_MEDIA} must be a dict such as {{"image": picture}}, not {type(media)}', _MEDIA)
    for kind, given in media.items():
        if kind != "image" and _listed(given):
            raise InvalidRequest(f"monoserve takes images alone, so {_MEDIA} cannot have {kind!r}", _MEDIA)
    listed = enumerate(_listed(media.get("image")))
    return [ImagePart(name=f"{_MEDIA}['image'][{place}]", given=given) for place, given in listed]


def _listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [] if given is None else [given]


class CallImages:
    """Its threads exist only within a `with` block, and only once they have work."""

    def __init__(self, model: LoadedModel, options: object) -> None:
        """`options` are the call's mm_processor_kwargs."""
        self._model, self._options = model, _checked(options)
        self._opened: dict[tuple[int, str, str], tuple[object, OpenedImage]] = {}

    def __enter__(self) -> Self:
        self._threads = ThreadPoolExecutor(NUM_THREADS, "image-reader")
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def map(self, work: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        return list(self._threads.map(work, items))

    def open(self, parts: list[ImagePart], field: str, salt: str = "", options: object = None) -> Images:
        """Opens one prompt's images. Call it within `map`, since the caller's own thread may be running an event loop.

        A trainer gives one object in many prompts, and it is then copied and hashed only once.
        """
        merged = {**self._options, **_checked(options)}
        images = Images(self._model, parts, field, merged, salt, Claim())
        originals = [part.given for part in parts]  # an id is unique only while its object lives
        keys = [(id(given), salt, repr(merged)) for given in originals]
        for part, key in zip(parts, keys, strict=True):
            if known := self._opened.get(key):
                part.opened, part.given = known[1], None
            elif isinstance(part.given, np.ndarray):
                part.given = _from_array(part, field)
        if images.remote:
            asyncio.run(images.fetch())
        images.open()
        for part, key, given in zip(parts, keys, originals, strict=True):
            part.opened = self._opened.setdefault(key, (given, part.image))[1]
        return images

    def decode(self, placed: Iterable[PlacedImage]) -> None:
        """Decodes every new file, so that a broken one is refused before any prompt runs."""
        reader, steps, num_bytes = self._model.images, [], 0
        for image in undecoded(placed):
            num_bytes += 3 * image.shape.num_pixels
            if (is_kept := num_bytes <= _KEPT_BYTES) or image.file:  # a Pillow image has been decoded already
                steps.append((image, is_kept))

        def load(step: tuple[OpenedImage, bool]) -> None:
            assert reader
            reader.load(image := step[0])
            image.pixels = image.pixels if step[1] else None

        self.map(load, steps)


def _checked(options: object) -> Mapping[str, Any]:
    if not isinstance(options, Mapping | None):
        raise InvalidRequest(f"{_OPTIONS} must be a dict, not {type(options)}", _OPTIONS)
    return options or {}


def _from_array(part: ImagePart, field: str) -> object:
    from PIL import Image

    array = part.given
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        problem = f"{part.name} is an array of {array.dtype} with the shape {array.shape}"
        raise InvalidRequest(f"{problem}; give uint8 as [height, width, 3], or a Pillow image", field)
    return Image.fromarray(array)
