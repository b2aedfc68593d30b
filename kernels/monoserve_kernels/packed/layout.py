"""Packs codes of four or eight bits into 32-bit words, in the order in which the tensor cores take them.

A matrix is cut into *strips* of 16 rows, and a strip into *chunks* of 32 inputs. A chunk holds four words for each of
its rows, and a word four *pairs* of codes: pair i of word t is for input 8i + 2t and the next. At eight bits a word
has room for two pairs, so a chunk is two such *planes*. Scales and zero points lie strip by strip too.

The bits of a word are arranged so that a few rotations and masks turn a pair into two bfloat16 values. Those are the
codes' values times a power of two.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

STRIP = 16
CHUNK = 32
WORDS = 4  # of one row in a plane


class Code(NamedTuple):
    """A pair's floats are the word, rotated to the left by that pair's turn, under its mask for each half."""

    name: str
    turns: tuple[int, ...]
    masks: tuple[int, ...]
    strays: int = 0  # the bits of the last pair's mask that come from the opposite rotation

    @property
    def planes(self) -> int:
        return 4 // len(self.turns)


INT4 = Code("int4", (0, 0, 24, 24), (0x000F, 0x00F0) * 2)
E2M1 = Code("e2m1", (0, 6, 26, 4), (0x81C0,) * 4, 0x0040)
E4M3 = Code("e4m3", (0, 4), (0x87F0,) * 2, 0x0700)


def to_words(codes: Tensor, code: Code) -> Tensor:
    """Packs [rows, inputs] bytes, with a code in each, into [strips, words]."""
    by_word = codes.reshape(-1, STRIP, codes.shape[1] // CHUNK * code.planes, len(code.turns), WORDS, 2)
    words = _moved(by_word.permute(0, 2, 1, 4, 3, 5), _tables(code, codes.device)[0])
    return words.view(len(by_word), -1)


def from_words(words: Tensor, code: Code) -> Tensor:
    codes = _moved(words.contiguous().view(torch.uint8), _tables(code, words.device)[1]).view(torch.uint8)
    by_word = codes.view(len(words), -1, STRIP, WORDS, len(code.turns), 2)
    return by_word.permute(0, 2, 1, 4, 3, 5).reshape(len(words) * STRIP, -1)


def to_strips(by_group: Tensor, run: int) -> Tensor:
    """Turns [rows, groups] into [strips, runs * 16 * run]. A run is the groups of one row that lie together."""
    if lacking := -by_group.shape[1] % run:
        by_group = torch.nn.functional.pad(by_group, (0, lacking))
    return by_group.reshape(len(by_group) // STRIP, STRIP, -1, run).transpose(1, 2).flatten(1)


def from_strips(strips: Tensor, run: int, groups: int) -> Tensor:
    return strips.reshape(len(strips), -1, STRIP, run).transpose(1, 2).reshape(len(strips) * STRIP, -1)[:, :groups]


def _moved(source: Tensor, table: Tensor) -> Tensor:
    """Makes an integer of each run of bytes. `table` has a row for each byte of a run: the bits that it sets."""
    starts = torch.arange(0, table.numel(), 256, dtype=torch.int32, device=source.device)
    places = source.reshape(-1, len(table)) + starts
    return table.view(-1).index_select(0, places.view(-1)).view_as(places).sum(1, dtype=table.dtype)


@functools.cache
def _tables(code: Code, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the tables that turn a word's codes, a byte each, into the word, and the word's bytes into its codes."""
    count, byte = 2 * len(code.turns), torch.arange(256)
    forth, back = torch.zeros(count, 256, dtype=torch.int64), torch.zeros(4, 256, dtype=torch.int64)
    for index in range(count):
        turn, mask = code.turns[index // 2], code.masks[index // 2]
        strays = code.strays if index >= count - 2 else 0
        for bit, at in enumerate(at for at in range(16) if mask >> at & 1):
            stored = (at + 16 * (index % 2) + (turn if strays >> at & 1 else -turn)) % 32
            forth[index] |= (byte >> bit & 1) << stored
            back[stored // 8] |= (byte >> stored % 8 & 1) << 8 * index + bit
    return forth.to(device, torch.int32), back.to(device, torch.int64 if count == 8 else torch.int32)
