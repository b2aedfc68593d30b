"""An image as the engine sees it, and its place in a prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct


class ImageShape(Struct, frozen=True):
    """An image once it has been resized. It is one or more tiles of one size, each of which the tower sees alone."""

    tiles: int
    height: int  # of a tile, in pixels
    width: int
    num_tokens: int  # that the tower makes of all tiles together

    @property
    def num_pixels(self) -> int:
        return self.tiles * self.height * self.width


@dataclass(eq=False, slots=True)
class Image:
    """One request's image. It keeps its source, which is small, and has pixels only on its way to the tower."""

    digest: bytes  # SHA-256 of all that decides the pixels: the source, and the options for resizing it
    shape: ImageShape
    decode: Callable[[], bytes]  # makes the pixels again. It blocks, and any thread may call it
    pixels: bytes | None = None  # uint8 [tiles, height, width, RGB], not yet normalised; the engine drops them
    file: bytes = b""  # as the client sent it, for a prefill server; empty if it did not come as a file
    options: bytes = b""  # the request's own for resizing, as JSON


class PlacedImage(NamedTuple):
    """The tower's output replaces the embeddings of these runs of a prompt's tokens, in order."""

    image: Image
    runs: tuple[range, ...]  # several if text lies between its tiles

    @property
    def start(self) -> int:
        return self.runs[0].start

    @property
    def end(self) -> int:
        return self.runs[-1].stop

    @property
    def bounds(self) -> list[tuple[int, int]]:
        """The start and the end of each run, as plain data."""
        return [(run.start, run.stop) for run in self.runs]


@dataclass(eq=False, slots=True)
class TowerOutput:
    """The tower's output for one image, while any sequence holds it. Only the scheduler changes it."""

    hashes: list[bytes]  # of its pages
    era: int  # the pool's, when the pages were taken
    pages: list[int]  # empty until then
    is_encoded: bool  # or will be, by a step that has been planned
    holders: int = 0
    pixels: bytes | None = None  # until the tower has them
    is_decoding: bool = False


class EncoderLimits(NamedTuple):
    """What the scheduler must know of the tower."""

    num_blocks: int  # of its transformer. A step may run only some of them, and later steps the rest
    max_pixels: int  # of all images in one batch. No single image has more
    max_images: int  # in one batch
