"""Chooses the images that a step takes through the tower, and so how far each prompt with images can go in that step.

The tower has a time of its own in each step. Images that fit into it go as one batch. One that would take longer goes
alone, a few of the tower's blocks in each step, so that running streams keep moving.
"""

from collections.abc import Callable
from typing import NamedTuple

from monoserve.core.images import EncoderLimits, ImageShape, PlacedImage, TowerOutput
from monoserve.core.plan import Encode, ImageChunk, ImageToEncode
from monoserve.scheduler.cache.images import TowerOutputs
from monoserve.scheduler.cache.pool import PagePool
from monoserve.scheduler.effects import Decode, Effect
from monoserve.scheduler.plan_builder import PlanBuilder
from monoserve.scheduler.sequence import Sequence

# Images without pixels are decoded only if they are among the next so many for the tower. That bounds their memory.
_DECODED_AHEAD = 8
_BACKLOG_STEPS = 2  # of the tower's work. Any further prompt with images would hold its pages only to wait


class TowerTraits(NamedTuple):
    limits: EncoderLimits
    seconds: Callable[[ImageShape], float]  # an estimate, for all blocks
    takes: Callable[[ImageShape], bool] = lambda shape: True  # admission refuses any other image


class _Unfinished(NamedTuple):
    output: TowerOutput
    shape: ImageShape
    next_block: int


class EncodePlanner:
    def __init__(self, tower: TowerTraits, outputs: TowerOutputs, pool: PagePool, effects: list[Effect]) -> None:
        self._limits, self._seconds = tower.limits, tower.seconds
        self._outputs, self._pool, self._effects = outputs, pool, effects
        self._unfinished: _Unfinished | None = None
        self.begin_plan()

    def begin_plan(self) -> None:
        self.awaits_pixels = self.is_behind = False
        self._backlog_s = 0.0
        self._batch: list[ImageToEncode] = []
        self._blocks = 0, self._limits.num_blocks
        self._spent_s, self._num_pixels, self._num_waiting, self._is_full = 0.0, 0, 0, False

    def go_on(self, limit_s: float) -> None:
        """Takes an image that is part of the way through the tower further, unless nobody needs it any longer."""
        unfinished, self._unfinished = self._unfinished, None
        if unfinished and unfinished.output.holders:
            self._add_blocks(*unfinished, limit_s)

    def reach(self, sequence: Sequence, horizon: int, limit_s: float) -> int:
        """Has the images in a sequence's next `horizon` tokens encoded, as far as the step has time for that.

        Returns how many tokens lie before the first image that will not be encoded by then.
        """
        start, held, end = sequence.num_planned, self._outputs.of(sequence), sequence.num_tokens
        for placed in sequence.request.images:
            if placed.end <= start or (output := held[placed.image.digest]).is_encoded:
                continue
            if end == sequence.num_tokens and placed.start < start + horizon and self._add(output, placed, limit_s):
                continue
            end, self._num_waiting = min(end, max(placed.start, start)), self._num_waiting + 1
            if placed.start < start + horizon:
                self._backlog_s += self._seconds(placed.image.shape)
                self.is_behind = self._backlog_s > _BACKLOG_STEPS * limit_s or self._num_waiting >= _DECODED_AHEAD
            if self._num_waiting > _DECODED_AHEAD:
                break
            if output.pixels is None and not (self._unfinished and self._unfinished.output is output):
                self._decode(sequence, placed, output)
        return end - start

    def chunk_of(self, sequence: Sequence, member: int, count: int) -> ImageChunk:
        """Call it before the chunk is added to the plan."""
        start, held, images = sequence.num_planned, self._outputs.of(sequence), enumerate(sequence.request.images)
        inside = {index: each for index, each in images if each.start < start + count and start < each.end}
        return ImageChunk(member, start, {index: held[each.image.digest].pages for index, each in inside.items()})

    def end_plan(self, builder: PlanBuilder) -> None:
        if self._batch:
            builder.encode = Encode(tuple(self._batch), *self._blocks)
            self._pool.share(pages := [page for each in self._batch for page in each.pages])
            builder.held += pages
            self._batch = []

    def _add(self, output: TowerOutput, placed: PlacedImage, limit_s: float) -> bool:
        """Returns whether the step encodes the image to its end."""
        if self._is_full or output.pixels is None:
            return False
        shape, limits = placed.image.shape, self._limits
        self._spent_s += self._seconds(shape)
        self._num_pixels += shape.num_pixels
        fits = self._spent_s <= limit_s and self._num_pixels <= limits.max_pixels
        if self._batch and not (fits and len(self._batch) < limits.max_images):
            self._is_full = True  # smaller images must not pass this one for ever
        else:
            self._add_blocks(output, shape, 0, limit_s)
        return output.is_encoded

    def _add_blocks(self, output: TowerOutput, shape: ImageShape, first: int, limit_s: float) -> None:
        total = self._limits.num_blocks
        end = min(first + max(int(total * (limit_s / self._seconds(shape))), 1), total)
        self._batch.append(ImageToEncode(shape, output.pixels or b"", output.pages))
        self._blocks, self._is_full, output.pixels = (first, end), end - first < total, None
        if end == total:
            self._outputs.publish(output)
        else:
            self._unfinished = _Unfinished(output, shape, end)

    def _decode(self, sequence: Sequence, placed: PlacedImage, output: TowerOutput) -> None:
        self.awaits_pixels = True
        if not output.is_decoding:
            output.is_decoding = True
            self._effects.append(Decode(sequence, placed.image, output))
