"""Packs codes of four or eight bits into 32-bit words, in the order in which the tensor cores take them.

A matrix is cut into *strips* of 16 rows. A strip is a run of *chunks*, and a chunk holds four words for each of its
rows. A word holds *pairs* of codes, for neighbouring inputs: pair i of word t is for inputs 8i + 2t and the next. So a
chunk covers 32 inputs at four bits, and 16 at eight. Scales and zero points lie strip by strip too, and group by group.

The bits of a word are arranged so that a few rotations and masks turn a pair into two bfloat16 values. Those are the
codes' values times a power of two.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

STRIP = 16
WORDS = 4  # of one row in a chunk

# For each pair of a word, the terms whose sum gives its two floats: a rotation to the left, and a mask for each half.
Moves = tuple[tuple[tuple[int, int], ...], ...]


class Code(NamedTuple):
    name: str
    moves: Moves

    @property
    def chunk(self) -> int:
        """The inputs that a chunk covers."""
        return 2 * len(self.moves) * WORDS


INT4 = Code("int4", (((0, 0x000F),), ((0, 0x00F0),), ((24, 0x000F),), ((24, 0x00F0),)))
E2M1 = Code("e2m1", (((0, 0x81C0),), ((6, 0x81C0),), ((26, 0x81C0),), ((4, 0x8180), (28, 0x0040))))
E4M3 = Code("e4m3", (((0, 0x87F0),), ((4, 0x80F0), (28, 0x0700))))


def to_words(codes: Tensor, code: Code) -> Tensor:
    """Packs [rows, inputs] bytes, with a code in each, into [strips, words]."""
    by_word = codes.reshape(-1, STRIP, codes.shape[1] // code.chunk, len(code.moves), WORDS, 2)
    words = _moved(by_word.permute(0, 2, 1, 4, 3, 5), _tables(code, codes.device)[0])
    return words.view(len(by_word), -1)


def from_words(words: Tensor, code: Code) -> Tensor:
    codes = _moved(words.contiguous().view(torch.uint8), _tables(code, words.device)[1]).view(torch.uint8)
    by_word = codes.view(len(words), -1, STRIP, WORDS, len(code.moves), 2)
    return by_word.permute(0, 2, 1, 4, 3, 5).reshape(len(words) * STRIP, -1)


def to_strips(by_group: Tensor) -> Tensor:
    """Turns [rows, groups] into [strips, groups * 16]."""
    return torch.unflatten(by_group, 0, (-1, STRIP)).mT.flatten(1)


def from_strips(strips: Tensor) -> Tensor:
    return torch.unflatten(strips, 1, (-1, STRIP)).mT.flatten(0, 1)


def _moved(source: Tensor, table: Tensor) -> Tensor:
    """Makes an integer of each run of bytes. `table` has a row for each byte of a run: the bits that it sets."""
    starts = torch.arange(0, table.numel(), 256, dtype=torch.int32, device=source.device)
    places = source.reshape(-1, len(table)) + starts
    return table.view(-1).index_select(0, places.view(-1)).view_as(places).sum(1, dtype=table.dtype)


@functools.cache
def _tables(code: Code, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the tables that turn a word's codes, a byte each, into the word, and the word's bytes into its codes."""
    count, byte = 2 * len(code.moves), torch.arange(256)
    forth, back = torch.zeros(count, 256, dtype=torch.int64), torch.zeros(4, 256, dtype=torch.int64)
    for index in range(count):
        places = sorted((at, turn) for turn, mask in code.moves[index // 2] for at in range(16) if mask >> at & 1)
        for bit, (at, turn) in enumerate(places):
            stored = (at + 16 * (index % 2) - turn) % 32
            forth[index] |= (byte >> bit & 1) << stored
            back[stored // 8] |= (byte >> stored % 8 & 1) << 8 * index + bit
    return forth.to(device, torch.int32), back.to(device, torch.int64 if count == 8 else torch.int32)
