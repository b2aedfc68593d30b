"""Takes batches of images through a tower, and stores its output in pages of the pool.

The host lays a batch out in pinned memory: the pixels, a row of the patch table for each patch, each token's place in
the pool, and attention's work. A graph also computes rows of padding. Their table is left from earlier batches, so it
points to valid memory; attention passes them over, and they have no place.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monoserve.core.images import EncoderLimits
from monoserve.core.plan import Encode, ImageToEncode
from monoserve.device.memory import Arena, copy_across, host_empty
from monoserve.models.vision.layers import Activations
from monoserve.models.vision.tower import COLUMNS, SOURCES, Patches, Tower
from monoserve.observe.labels import label
from monoserve.runner.graphs import Graphed
from monoserve_kernels.operation import ceil_div, power_of_2
from monoserve_kernels.vision.attention import items_shape, list_items
from monoserve_kernels.vision.pages import ImagePages, store_output

_MAX_IMAGES = 64
_UNIT_ROWS = 64  # a graph's size counts units of about this many rows
_MAX_GRAPH_UNITS = 288  # enough for the 17 tiles of one of SmolVLM's images
_PINNED_BYTES = 2**24  # enough for about 20,000 patches of 16 by 16 pixels


class _Inputs(NamedTuple):
    table: Tensor  # [rows, COLUMNS]
    places: Tensor  # [tokens]
    items: Tensor
    pixels: Tensor


class Staged(NamedTuple):
    blocks: range
    tokens: int  # those that stand for class tokens included
    inputs: _Inputs | None = None  # None unless it begins with the first block
    memory: Tensor | None = None  # that `inputs` are views of


class _TowerGraphs(Graphed):
    def __init__(self, function: Callable[[int], None], limit: int, try_kernels: Callable[[], None]) -> None:
        super().__init__(function, limit)
        self._try_kernels = try_kernels

    def try_sizes(self) -> None:
        """All sizes and all blocks have the same kernels."""
        self._try_kernels()


class ImageEncoder:
    def __init__(
        self, tower: Tower, max_pixels: int, pages: Callable[[], ImagePages], tokens_per_page: int, arena: Arena
    ) -> None:
        spec = tower.spec
        self._tower, self._pages, self._tokens_per_page, self._device = tower, pages, tokens_per_page, arena.device
        self.limits = EncoderLimits(spec.num_blocks, max_pixels, _MAX_IMAGES)
        self._group = spec.merge**2  # the rows of a token
        self._unit = ceil_div(_UNIT_ROWS, self._group)  # in tokens
        tokens = max_pixels // (spec.patch_side * spec.merge) ** 2
        class_tokens = max_pixels // spec.tile_size**2 if spec.has_class_token and spec.tile_size else 0
        units = ceil_div(tokens + class_tokens, self._unit)
        rows = units * self._unit * self._group
        # The first kernel cuts the pixels into the scratch memory, and so they can share the hidden state's.
        (residual, branch), (pixels,) = arena.overlaid(
            [((rows, spec.hidden_size), tower.dtype)] * 2, [((3 * max_pixels,), torch.uint8)]
        )
        self._inputs = _Inputs(
            table=arena.empty((rows, COLUMNS), torch.int32),
            places=arena.empty((units * self._unit,), torch.int32),
            items=arena.empty(items_shape(rows, tokens), torch.int32),
            pixels=pixels,
        )
        scratch = arena.empty((rows * tower.scratch_width,), tower.dtype)
        pairs = spec.head_size // 2 if spec.rope_base else 2  # an arena has no empty tensors
        turns = arena.empty((rows, 2, pairs), torch.float32)
        self._state = Activations(residual, branch, scratch, self._inputs.items, turns)
        self._frequencies = arena.empty((pairs // 2,), torch.float32)
        self._lay_out = functools.lru_cache(8)(spec.lay_out)
        # Pinning is slow, so the two steps in flight find their memory ready.
        self._spare = [host_empty((_PINNED_BYTES,), torch.uint8, arena.device) for _ in range(2)]
        self._whole = _TowerGraphs(self._run_whole, min(units, _MAX_GRAPH_UNITS), self._try_kernels)
        self.graphs: list[Graphed] = [self._whole]

    def initialize(self) -> None:
        """Makes the batch empty. Call this before anything runs, and after each wake."""
        self._inputs.table.zero_()
        self._inputs.places.fill_(-1)
        self._inputs.items[0].zero_()
        if base := self._tower.spec.rope_base:
            count = len(self._frequencies)
            self._frequencies.copy_(1 / base ** (torch.arange(count) / count))

    def stage(self, encode: Encode) -> Staged:
        """Writes the batch to pinned memory, which is the caller's until `done`."""
        spec, blocks = self._tower.spec, range(encode.first_block, encode.end_block)
        shapes = [image.shape for image in encode.images]
        tokens = sum(shape.num_tokens + shape.tiles * spec.has_class_token for shape in shapes)
        if encode.first_block:
            return Staged(blocks, tokens)
        num_pixels = sum(shape.num_pixels for shape in shapes)
        assert num_pixels <= self.limits.max_pixels and all(map(spec.takes, shapes))
        tiles = [shape.num_tokens // shape.tiles * self._group for shape in shapes for _ in range(shape.tiles)]
        starts = itertools.accumulate((patches + spec.has_class_token * self._group for patches in tiles), initial=0)
        listed = list_items(
            range(start, start + patches + spec.has_class_token) for start, patches in zip(starts, tiles, strict=False)
        )
        sizes = [4 * tokens * self._group * COLUMNS, 4 * tokens, listed.nbytes, 3 * num_pixels]
        memory = self._take_memory(sum(sizes))
        *words, pixels = memory[: sum(sizes)].split(sizes)
        table, places, items = (part.view(torch.int32) for part in words)
        inputs = _Inputs(table.view(-1, COLUMNS), places, items.view(listed.shape), pixels)
        inputs.items.numpy()[:] = listed
        self._write_images(encode.images, inputs)
        return Staged(blocks, tokens, inputs, memory)

    def _take_memory(self, size: int) -> Tensor:
        for index, memory in enumerate(self._spare):
            if len(memory) >= size:
                return self._spare.pop(index)
        return host_empty((max(power_of_2(size), _PINNED_BYTES),), torch.uint8, self._device)

    def _write_images(self, images: Iterable[ImageToEncode], inputs: _Inputs) -> None:
        table, places, _, pixels = (tensor.numpy() for tensor in inputs)
        token = offset = 0
        for image in images:
            shape, tile = image.shape, self._lay_out(image.shape.height, image.shape.width)
            end = token + shape.tiles * len(tile) // self._group
            rows = table[token * self._group : end * self._group].reshape(shape.tiles, -1, COLUMNS)
            rows[:] = tile
            rows[:, :, SOURCES] += offset + 3 * shape.height * shape.width * np.arange(shape.tiles)[:, None]
            slots = np.add.outer(np.multiply(image.pages, self._tokens_per_page), np.arange(self._tokens_per_page))
            own, per_tile = places[token:end].reshape(shape.tiles, -1), shape.num_tokens // shape.tiles
            own[:, :per_tile], own[:, per_tile:] = slots.ravel()[: shape.num_tokens].reshape(shape.tiles, -1), -1
            pixels[offset : offset + 3 * shape.num_pixels] = np.frombuffer(image.pixels, np.uint8)
            token, offset = end, offset + 3 * shape.num_pixels

    def done(self, staged: Staged) -> None:
        """Takes the pinned memory back, once the step has landed."""
        if staged.memory is not None:
            self._spare.append(staged.memory)

    def run(self, staged: Staged) -> None:
        """Queues the blocks on the current stream."""
        with label("compute: images"):
            for target, source in zip(self._inputs, staged.inputs or (), strict=False):
                copy_across(target[: len(source)], source)
            units = ceil_div(staged.tokens, self._unit)
            if len(staged.blocks) == self.limits.num_blocks and self._whole.covers(units):
                self._inputs.places[staged.tokens :].fill_(-1)
                self._whole(units)
            else:
                self._run(staged.tokens, staged.blocks)

    def _run_whole(self, units: int) -> None:
        self._run(units * self._unit, range(self.limits.num_blocks))

    def _try_kernels(self) -> None:
        self.initialize()
        state = self._run(self._unit, range(1))
        for index, output in enumerate(self._tower.outputs):
            store_output(output.project(state), self._inputs.places, self._pages(), index)

    def _run(self, tokens: int, blocks: range) -> Activations:
        tower, rows, (residual, branch, scratch, items, turns) = self._tower, tokens * self._group, self._state
        state = Activations(residual[:rows], branch[:rows], scratch, items, turns[:rows])
        if blocks.start == 0:
            patches = Patches(self._inputs.pixels, self._inputs.table[:rows])
            tower.embed(patches, state)
            if tower.spec.rope_base:
                cos, sin = state.turns.unflatten(2, (2, -1)).unbind(1)
                angles = torch.mul(patches.positions[:, :, None], self._frequencies, out=sin)
                torch.cos(angles, out=cos)
                angles.sin_()
        for block in blocks:
            tower.blocks[block](state)
            for index, output in enumerate(tower.outputs):
                if output.block == block:
                    store_output(output.project(state), self._inputs.places, self._pages(), index)
        return state
