"""Works out, on the host, what a step's images mean for each of its tokens. `ImageInputs` has the fields."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from monoserve.core.images import ImageShape
from monoserve.core.plan import Arrival, ImageChunk, ImageLayout, Plan

Grid = Callable[[ImageShape], tuple[int, int]]  # the rows and columns of an image's tokens


class ImageRows:
    """Knows the images of each row's prompt.

    Under M-RoPE, an image's tokens have the position of its start, plus their row or column on two of the three axes.
    The text after it goes on from the largest of those, so each image shifts all later positions back.
    """

    def __init__(self, tokens_per_page: int, grid: Grid | None) -> None:
        """`tokens_per_page` is 0 in a later stage, whose pages have another size and hold nothing of the tower's.

        `grid` is None if an image's tokens have the positions that text would have.
        """
        self._tokens_per_page, self._grid = tokens_per_page, grid
        self._images: dict[int, Sequence[ImageLayout]] = {}

    def arrive(self, arrival: Arrival) -> int:
        """Returns the shift of the tokens after the last image."""
        self._images[arrival.row] = arrival.images
        return sum(self._shift(image.shape) for image in arrival.images)

    def of_step(self, plan: Plan, starts: Sequence[int]) -> NDArray[np.int32]:
        """Returns [5, tokens], as far as the last chunk with images: `places`, `ahead` and the three `positions`."""
        given = np.full((5, starts[plan.image_chunks[-1].member + 1] if plan.image_chunks else 0), -1, np.int32)
        given[1] = 0
        for chunk in plan.image_chunks:
            own = given[:, starts[chunk.member] : starts[chunk.member + 1]]
            self._fill(own, chunk, self._images[plan.rows[chunk.member]])
        return given

    def _fill(self, given: NDArray[np.int32], chunk: ImageChunk, images: Sequence[ImageLayout]) -> None:
        places, ahead, positions, count = given[0], given[1], given[2:], given.shape[1]
        positions[:] = at = np.arange(chunk.start, chunk.start + count)
        shifts = np.zeros(count + 1, np.int32)
        for number, image in enumerate(images):
            done = 0
            for start, end in image.runs if number in chunk.pages else ():
                part = slice(max(start - chunk.start, 0), max(end - chunk.start, 0))
                index, done = at[part] - start + done, done + end - start
                if size := self._tokens_per_page:
                    places[part] = np.take(chunk.pages[number], index // size) * size + index % size
                ahead[part] = end - 1 - at[part]
                if self._grid:
                    positions[:, part] = image.runs[0][0]
                    positions[1:, part] += np.divmod(index, self._grid(image.shape)[1])
            shifts[min(max(image.runs[-1][1] - chunk.start, 0), count)] += self._shift(image.shape)
        positions += shifts[:count].cumsum()

    def _shift(self, shape: ImageShape) -> int:
        return max(self._grid(shape)) - shape.num_tokens if self._grid else 0
