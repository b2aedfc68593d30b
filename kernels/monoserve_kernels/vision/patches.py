"""Cuts an image's bytes into patches, and normalises them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.launch import launch
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, tl

_BLOCK = 512


class PatchForm(NamedTuple):
    """A patch is [RGB, frames, size, size], as a convolution's weight is, or else [size, size, RGB]."""

    size: int
    mean: tuple[float, ...]  # of each channel, where 1 is white
    std: tuple[float, ...]
    frames: int = 1  # a still image fills all of them
    channels_last: bool = False

    @property
    def width(self) -> int:
        return 3 * self.frames * self.size**2


@jit()
def _of_channel(values: Value, channel: Value) -> Value:
    return tl.where(channel == 0, values[0], tl.where(channel == 1, values[1], values[2]))


@jit()
def _cut_patches(
    pixels: Pointer,
    sources: Pointer,
    out: Pointer,
    mean: Value,
    std: Value,
    SIZE: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    corner, line = tl.load(sources + row * STRIDE), tl.load(sources + row * STRIDE + 1)
    if CHANNELS_LAST:
        channel, pixel = column % 3, column // 3
    else:
        channel, pixel = column // (WIDTH // 3), column % (SIZE * SIZE)
    at = corner + pixel // SIZE * line + pixel % SIZE * 3 + channel
    values = tl.load(pixels + at, mask=column < WIDTH, other=0).to(tl.float32) / 255
    values = (values - _of_channel(mean, channel)) / _of_channel(std, channel)
    tl.store(out + row * WIDTH + column, values, mask=column < WIDTH)


def _launch(pixels: Tensor, sources: Tensor, form: PatchForm, out: Tensor) -> None:
    grid = len(out), ceil_div(form.width, _BLOCK)
    sizes = {"SIZE": form.size, "CHANNELS_LAST": form.channels_last, "STRIDE": sources.stride(0), "WIDTH": form.width}
    launch(_cut_patches, grid, pixels, sources, out, form.mean, form.std, **sizes, BLOCK=_BLOCK, pdl=False)


def _twin(pixels: Tensor, sources: Tensor, form: PatchForm, out: Tensor) -> None:
    """`pixels` has the bytes of all images, each [height, width, RGB].

    A patch's row of `sources` has the offset of its first byte there, and the length in bytes of its image's lines.
    """
    size = form.size
    lines = pixels.unfold(0, 3 * size, 1)[sources[:, :1] + sources[:, 1:2] * torch.arange(size)]
    values = (lines.view(len(out), -1, 3) / 255).sub_(torch.tensor(form.mean)).div_(torch.tensor(form.std))
    if form.channels_last:
        out.copy_(values.flatten(1))
    else:
        out.view(len(out), 3, form.frames, -1).copy_(values.transpose(1, 2)[:, :, None])


cut_patches = Operation(_launch, _twin)
