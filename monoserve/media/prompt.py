"""Replaces each placeholder of a prompt with its image's tokens, as the model's own processor would.

What stands for an image can merge with the text beside it, as newlines do, so it must be tokenised with that text. It
has only one image token for each tile at that point, so the cost does not grow with the image:

    tokens, placed = placeholders.widen(tokenise(placeholders.expand(text, images)), images)
"""

import re
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from monoserve.core.errors import InvalidRequest
from monoserve.core.images import Image, PlacedImage
from monoserve.core.request import pack_tokens
from monoserve.media.families import Family, Layout


class Tokenizer(Protocol):
    """The part of text/tokenizer.py that is needed here. This package may not import that one."""

    @property
    def added_tokens(self) -> Mapping[int, Any]: ...

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


@dataclass(eq=False, slots=True, kw_only=True)
class PromptImage(Image):
    """An image with the text that replaces its placeholder."""

    text: str


class ImagePrompt(NamedTuple):
    tokens: "array[int]"
    images: tuple[PlacedImage, ...]


class Placeholders:
    def __init__(self, family: Family, tokenizer: Tokenizer) -> None:
        self.placeholder = family.PLACEHOLDER  # a prompt has this token once for each image
        self.in_chat = family.PLACEHOLDER.join(family.AROUND)  # all that the family's chat template writes for an image
        self._token, self._tokenizer = family.TOKEN, tokenizer
        self._ids = {entry.content: token for token, entry in tokenizer.added_tokens.items()}
        sample = self.in_chat + family.text(Layout(family.largest(), rows=2, columns=2))
        # Users' text must not become one of these tokens, even where a tokenizer does not mark it as special.
        self.spellings = frozenset(re.findall("<[^<>]+>", sample)).intersection(self._ids)

    def expand(self, text: str, images: Sequence[PromptImage], field: str = "prompt") -> str:
        """Returns the text to tokenise for `widen`."""
        _check_count(text.count(self.placeholder), self.placeholder, len(images), field)
        first, *rest = text.split(self.placeholder)
        return "".join([first, *(image.text + after for image, after in zip(images, rest, strict=True))])

    def widen(self, tokens: Sequence[int], images: Sequence[PromptImage], field: str = "prompt") -> ImagePrompt:
        """Repeats each image token of an expanded text as often as its tile needs. Check first that the images fit."""
        narrow, token = pack_tokens(tokens), self._id(self._token, field)
        if narrow.count(token) != sum(image.shape.tiles for image in images):
            raise InvalidRequest(f"the prompt has a {self._token} that belongs to no image; remove it", field)
        wide, placed, done = array("i"), [], 0
        for image in images:
            runs, run = [], array("i", [token]) * _run_length(image)
            for _ in range(image.shape.tiles):
                place = narrow.index(token, done)
                wide += narrow[done:place]
                runs.append(range(len(wide), len(wide) + len(run)))
                wide += run
                done = place + 1
            placed.append(PlacedImage(image, tuple(runs)))
        wide += narrow[done:]
        return ImagePrompt(wide, tuple(placed))

    def place(self, tokens: Sequence[int], images: Sequence[PromptImage], field: str = "prompt") -> ImagePrompt:
        """Takes a prompt that came as token ids. It has a placeholder for each image, or all their tokens already."""
        given, token = pack_tokens(tokens), self._id(self._token, field)
        found, needed = given.count(token), sum(image.shape.num_tokens for image in images)
        if found == needed:
            return ImagePrompt(given, self._find_runs(given, token, images, field))
        if found > len(images) > 0:
            problem = f"the prompt has {found} of {self._token}, and its images take {needed}"
            raise InvalidRequest(f"{problem}; give one {self.placeholder} for each image", field)
        return self.widen(self._expand_tokens(given, images, field), images, field)

    def _expand_tokens(self, given: "array[int]", images: Sequence[PromptImage], field: str) -> "array[int]":
        placeholder = self._id(self.placeholder, field)
        _check_count(given.count(placeholder), self.placeholder, len(images), field)
        expanded, done = array("i"), 0
        for image in images:
            place = given.index(placeholder, done)
            expanded += given[done:place]
            text, done = image.text, place + 1
            # Where the image's text does not begin or end with a control token, white space merges with it.
            if text[0] != "<" and (before := self._white_space(expanded[-1:])):
                text = before + text
                expanded.pop()
            if text[-1] != ">" and (after := self._white_space(given[done : done + 1])):
                text, done = text + after, done + 1
            expanded.extend(self._tokenizer.encode(text, add_special_tokens=False))
        return expanded + given[done:]

    def _white_space(self, tokens: "array[int]") -> str:
        text = self._tokenizer.decode([token for token in tokens if token >= 0])  # admission has yet to check the ids
        return text if text.isspace() else ""

    def _find_runs(
        self, tokens: "array[int]", token: int, images: Sequence[PromptImage], field: str
    ) -> tuple[PlacedImage, ...]:
        placed, done = [], 0
        for number, image in enumerate(images):
            runs, length = [], _run_length(image)
            for _ in range(image.shape.tiles):
                start = tokens.index(token, done)
                runs.append(range(start, done := start + length))
                if tokens[start:done].count(token) != length:
                    problem = f"image {number} takes runs of {length} {self._token}, and the prompt's run is shorter"
                    raise InvalidRequest(f"{problem}; give the images in the prompt's order", field)
            placed.append(PlacedImage(image, tuple(runs)))
        return tuple(placed)

    def _id(self, spelling: str, field: str) -> int:
        """A tokenizer without the token still serves text, so start-up does not refuse it."""
        if spelling not in self._ids:
            raise InvalidRequest(f"this server's tokenizer lacks {spelling}, so it cannot take images", field)
        return self._ids[spelling]


def _run_length(image: Image) -> int:
    return image.shape.num_tokens // image.shape.tiles


def _check_count(found: int, placeholder: str, num_images: int, field: str) -> None:
    if found != num_images:
        problem = f"the prompt has {found} of the placeholder {placeholder} for {num_images} image(s)"
        raise InvalidRequest(f"{problem}; it needs one for each", field)
