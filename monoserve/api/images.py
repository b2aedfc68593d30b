"""Takes a prompt's images from what the client sent to their places among its tokens, for the server and for `LLM`.

The cheap checks come first: the count, each file's size, each header, and then the prompt's length. Nothing here
decodes an image, so a prompt that is only counted, and an image that is truncated away, cost little.
"""

import asyncio
import os
from array import array
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from monoserve.api.wire import ContentPart
from monoserve.core.errors import BadImage, InvalidRequest, PromptTooLong
from monoserve.core.images import PlacedImage
from monoserve.core.memory_budget import Claim
from monoserve.engine.build import LoadedModel
from monoserve.media.prompt import ImagePrompt, Placeholders
from monoserve.media.reader import OpenedImage
from monoserve.media.sources import check_size, is_remote, read_base64, read_url
from monoserve.text.encoder import PromptLimits

# These threads decode images. The event loop and the tokenizer need cores too.
NUM_THREADS = max(2, min(len(os.sched_getaffinity(0)) - 2, 16))
_IMAGE_BYTES = 4096  # for an image's objects, apart from its file and its pixels
_TOKEN_BYTES = 8  # in a prompt's array, and in its truncated copy


class ImagePart(ContentPart, kw_only=True, eq=False):
    """An image in a neutral message. No body can hold one."""

    type: str = "image"
    name: str  # its place in the request, as the client's API spells that
    given: Any  # a URL, which its file's bytes replace, or a Pillow image
    is_base64: bool = False  # `given` is the file in base64, and not a URL
    opened: OpenedImage | None = None

    @property
    def image(self) -> OpenedImage:
        assert self.opened, "`Images.open` comes first"
        return self.opened


class Images:
    """The images of one prompt. Await `fetch`, and then call `open`."""

    def __init__(
        self,
        model: LoadedModel,
        parts: Sequence[ImagePart],
        field: str,
        options: Mapping[str, Any],
        salt: str,
        claim: Claim,
    ) -> None:
        """`options` are the request's mm_processor_kwargs, and errors name `field`."""
        self.parts, self.field = parts, field
        self._options, self._salt, self._claim, self._settings = options, salt, claim, model.settings.images
        if not model.images:
            problem = f"cannot be read here: {model.config.why_no_images}"
            raise BadImage(parts[0].name, f"{problem}; send text instead", field)
        if len(parts) > (most := self._settings.max_images):
            problem = f"is image {most + 1} of {len(parts)}, and a prompt may have {most} (--limit-mm-per-prompt)"
            raise BadImage(parts[most].name, f"{problem}; send fewer", field)
        self.reader = model.images
        self._fetched: set[ImagePart] = set()  # their files are claimed already
        self.reader.processor.with_options(options)  # bad ones are refused before anything is fetched
        claim.grow(len(parts) * _IMAGE_BYTES, field)

    @property
    def remote(self) -> list[ImagePart]:
        return [it for it in self.parts if isinstance(it.given, str) and not it.is_base64 and is_remote(it.given)]

    @property
    def num_bytes(self) -> int:
        """The memory that the opened images hold for as long as their request does."""
        return sum(len(part.image.file) + _IMAGE_BYTES for part in self.parts)

    async def fetch(self) -> None:
        async def fetch_one(parts: list[ImagePart]) -> None:
            with self._reading(parts[0]):
                file = await fetcher.fetch(parts[0].given)
            for part in parts:
                part.given = file
            self._fetched.update(parts)

        by_url: dict[str, list[ImagePart]] = {}
        for part in self.remote:
            by_url.setdefault(part.given, []).append(part)
        if by_url:
            from monoserve.media.fetch import Fetcher  # an `LLM` imports aiohttp only if it has to

            async with Fetcher(self._settings, self._claim) as fetcher:
                await together(map(fetch_one, by_url.values()))

    def open(self) -> None:
        """Reads each image's file and header. This blocks."""
        for part in self.parts:
            with self._reading(part):
                if isinstance(part.given, str):
                    part.given = (read_base64 if part.is_base64 else read_url)(part.given, self._settings, self._claim)
                elif isinstance(part.given, bytes) and part not in self._fetched:
                    check_size(len(part.given), self._settings)
                    self._claim.grow(len(part.given))
        for part in self.parts:
            if not part.opened:
                part.opened = self.reader.open(
                    part.given, part.name, self._salt, self._options, self._claim, self.field
                )

    @contextmanager
    def _reading(self, part: ImagePart) -> Iterator[None]:
        try:
            yield
        except InvalidRequest as error:
            raise BadImage(part.name, f"cannot be read: {error}", self.field) from None


async def together(steps: Iterable[Awaitable[None]]) -> None:
    """Runs the steps at once. The first error cancels the others, and none outlives this call."""
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        raise


def tokenize_with_images(
    placeholders: Placeholders,
    text: str,
    images: Sequence[OpenedImage],
    encode: Callable[[str, PromptLimits], "array[int]"],
    limits: PromptLimits,
) -> ImagePrompt:
    """Tokenises a text that has a placeholder for each image."""
    whole = replace(limits, max_tokens=None, keep=None) if limits.keep else limits
    narrow = encode(placeholders.expand(text, images, limits.field), whole)
    length = len(narrow) + sum(image.shape.num_tokens - image.shape.tiles for image in images)
    if whole.max_tokens is not None and length > whole.max_tokens:
        error = PromptTooLong(length, whole.max_tokens, limits.field)
        total = sum(image.shape.num_tokens for image in images)
        largest = max(images, key=lambda image: image.shape.num_tokens)
        error.args = (f"{error}. Its images take {total} tokens, and {largest.name} takes {largest.shape.num_tokens}",)
        raise error
    limits.grow(length * _TOKEN_BYTES)
    return truncated(placeholders.widen(narrow, images, limits.field), limits)


def truncated(prompt: ImagePrompt, limits: PromptLimits) -> ImagePrompt:
    """Truncates a prompt as `limits` ask. An image that the cut would go through, or leave unclosed, is dropped."""
    if (kept := limits.kept(len(prompt.tokens))) == slice(0, len(prompt.tokens)):
        return prompt
    start = next((each.end for each in prompt.images if each.start < kept.start < each.end), kept.start)
    stop = next((each.start for each in prompt.images if each.start < kept.stop <= each.end), kept.stop)
    images = tuple(
        PlacedImage(each.image, tuple(range(run.start - start, run.stop - start) for run in each.runs))
        for each in prompt.images
        if start <= each.start and each.end <= stop
    )
    return ImagePrompt(prompt.tokens[start:stop], images)


def undecoded(placed: Iterable[PlacedImage]) -> list[OpenedImage]:
    """Returns the images that have never been decoded, each once."""
    first: dict[bytes, OpenedImage] = {}
    for image, _ in placed:
        if isinstance(image, OpenedImage) and image.work_bytes is not None:
            first.setdefault(image.key, image)
    return list(first.values())
