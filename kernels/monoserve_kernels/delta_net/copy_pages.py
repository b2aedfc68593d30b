"""Copies pages within the pool, as from a snapshot to the checkpoint of a row that resumes there."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.launch import launch
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, tl

_TILE = 4096  # words


@jit()
def _copy_words(pool: Pointer, pairs: Pointer, stride: Value, WORDS: tl.constexpr, TILE: tl.constexpr) -> None:
    pair = pairs + 2 * tl.program_id(0)
    source, target = tl.load(pair).to(tl.int64), tl.load(pair + 1).to(tl.int64)
    word = tl.program_id(1) * TILE + tl.arange(0, TILE)
    tl.store(
        pool + target * stride + word, tl.load(pool + source * stride + word, mask=word < WORDS), mask=word < WORDS
    )


def _launch(pool: Tensor, usable: int, pairs: Tensor) -> None:
    if len(pairs):
        words = pool[:, :usable].view(torch.int32)
        launch(
            _copy_words,
            (len(pairs), ceil_div(words.shape[1], _TILE)),
            pool=words,
            pairs=pairs,
            stride=words.stride(0),
            WORDS=words.shape[1],
            TILE=_TILE,
            pdl=False,
        )


def _twin(pool: Tensor, usable: int, pairs: Tensor) -> None:
    """Copies the first `usable` bytes, a multiple of 4, of pages of `pool`, which is [pages, bytes] uint8.

    `pairs` is [pairs, 2] int32: a source, then a target. No target may appear a second time, as either.
    """
    pool[pairs[:, 1].long(), :usable] = pool[pairs[:, 0].long(), :usable]


copy_pages = Operation(_launch, _twin)
