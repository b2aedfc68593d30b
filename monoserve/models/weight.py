"""One named weight on the device: how it is filled from any encoding, and how its values are recognised later."""

import math
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monoserve.models.codecs.codec import VALUES, Codec, Encoded, Header, QuantizedCodec, whole
from monoserve.models.codecs.packed import MOST_WEIGHTS, PackedCodec
from monoserve.models.codecs.plain import PLAIN
from monoserve.models.side import Side, held_regions
from monoserve_kernels.formats.dense import DENSE, dense
from monoserve_kernels.formats.packed import Packed
from monoserve_kernels.fp8 import BLOCK
from monoserve_kernels.packed.layout import STRIP
from monoserve_kernels.products.projection import Matrix, Region

_PIECE = 2**23  # the values that a fingerprint converts at a time
_repacking = threading.Lock()  # so that the readers need the temporary memory of one batch, and not of one each


@dataclass(frozen=True)
class Weight:
    """A weight with a codec is quantised. If the device cannot use the codec's format, `matrix` is dense instead.

    Regions count the whole weight, as the checkpoint has it, whatever part of it this rank holds.
    """

    matrix: Matrix  # the part that is held; usually a view of some rows of a stacked matrix
    codec: QuantizedCodec | None = None  # as the quantisation config gives it
    name: str = ""  # for messages
    sides: tuple[Side, ...] | None = None  # None if all of it is held

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(side.size for side in self.sides) if self.sides else self.matrix.shape

    @property
    def is_held(self) -> bool:
        """False if this rank has no part of it."""
        return not self.sides or all(side.runs for side in self.sides)

    def regions(self, within: Region | None = None) -> list[Region]:
        """Returns the rectangles of the weight, or of a region, that are held."""
        within = within or whole(self.shape)
        return list(held_regions(self.sides, within)) if self.sides else [within]

    def place_of(self, region: Region | None) -> Matrix:
        """Returns the memory of a rectangle that is held. None stands for all of a weight that is held whole."""
        if not region:
            return self.matrix
        return self.matrix.view(tuple(map(Side.place_of, self.sides, region)) if self.sides else region)

    def widened(self, region: Region, codec: Codec) -> Region:
        """Returns the region to read for filling this one. Rounding takes whole rows, since a row may share a scale."""
        return (region[0], *whole(self.shape[1:])) if self.sides and self.codec and codec is PLAIN else region

    @property
    def values(self) -> Tensor:
        return self.matrix.tensors[0]

    @property
    def row_step(self) -> int:
        """The number of rows that are rounded together, and so have to be filled together."""
        return max(cell.rows for cell in self.codec.format.cells(self.shape[-1])) if self.codec else 1

    def check_contents(self, given: Encoded[Tensor], region: Region | None) -> None:
        if given.codec.inspected:
            given.codec.check_contents(self.name, given.tensors, region[1].start if region else 0)

    def fill(self, given: Encoded[Tensor]) -> None:
        fill_all([(self, given, None)])

    def copies_from(self, given: Encoded[Tensor], region: Region | None) -> Iterable[tuple[Tensor, Tensor]]:
        """Converts what needs converting, and returns the target and the source of each copy that is left to do."""
        target = self.place_of(region)
        values = target.tensors[0]
        if given.codec is PLAIN and not self.codec:  # one copy converts the values and moves them to the device
            return [(values, given.tensors[VALUES])]
        if not region and (ready := given.codec.as_they_are(given.tensors, target)):
            return zip(target.tensors, ready, strict=True)
        tensors = {
            role: tensor.to(values.device, non_blocking=values.is_cuda) for role, tensor in given.tensors.items()
        }
        new = given.codec.repack(tensors, self.shape, region or whole(self.shape), target.format)
        # Plain values are rounded even if they are then held dense, so that every device serves the same weights.
        if self.codec and (given.codec is PLAIN or new.format != target.format):
            rounding, floats = self.codec.format, new.dequantize()
            if isinstance(rounding, Packed) and target.format == DENSE:  # its shape may not suit packing
                new = dense(rounding.decode(rounding.encode(floats)))
            else:
                new = rounding.quantize(floats)
        if target.format == DENSE:
            new = dense(new.dequantize())
        if region and new.shape != target.shape:
            new = new.view((slice(None), region[1]))
        return zip(target.tensors, new.tensors, strict=True)

    def checksums(self, dtype: torch.dtype) -> dict[str, int]:
        """Returns a sum for each rectangle that is held, by its corner.

        Modulo 2 ** 64, those of all rectangles add up to the same number, however ranks divide the weight.
        """
        sums = {}
        for region in self.regions():
            held, total = self.place_of(region), 0
            for piece in [whole(held.shape)] if held.format == DENSE else PLAIN.split(held.shape, _PIECE, BLOCK):
                values = held.view(piece).dequantize()
                corner = region[0].start + piece[0].start, region[1].start if region[1:] else 0
                total += _placed_sum(values.to(dtype) if self.codec else values, *corner)
            sums[repr([part.start for part in region])] = total % 2**64
        return sums


def fill_all(fills: Iterable[tuple[Weight, Encoded[Tensor], Region | None]]) -> None:
    """Writes weights from whole tensors, or regions from the slices that `Codec.locate` named, in few calls into torch.

    A region must not cut through weights that share a scale on the device.
    """
    copies, alike = list[tuple[Tensor, Tensor]](), defaultdict[Hashable, list[_Fill]](list)
    for weight, given, region in fills:
        for part, tensors in _parts(weight, given, region):
            if not isinstance(codec := given.codec, PackedCodec):
                copies += weight.copies_from(Encoded(codec, tensors), part)
                continue
            kinds = tuple((tensors[role].dtype, tensors[role].shape) for role in codec.required)
            key = codec, weight.matrix.format, weight.shape, repr(part), kinds
            alike[key].append(_Fill(weight, codec, tensors, part))
    if copies:
        _copy_all(*zip(*copies, strict=True))
    for batch in alike.values():
        size = max(MOST_WEIGHTS // math.prod(batch[0].weight.matrix.shape), 1)
        for first in range(0, len(batch), size):
            with _repacking:
                _repack(batch[first : first + size])


class _Fill(NamedTuple):
    weight: Weight
    codec: PackedCodec
    tensors: Mapping[str, Tensor]
    region: Region | None


def _parts(
    weight: Weight, given: Encoded[Tensor], region: Region | None
) -> Iterator[tuple[Region | None, Mapping[str, Tensor]]]:
    """Cuts a whole weight if only a part of it is held, or if it is too large to repack at once."""
    codec, tensors = given.codec, given.tensors
    is_large = isinstance(codec, PackedCodec) and math.prod(weight.shape) > MOST_WEIGHTS
    if region or not (is_large or weight.sides):
        yield region, tensors
        return
    headers = {role: Header.of(tensor) for role, tensor in tensors.items()}
    for cut in codec.split(weight.shape, MOST_WEIGHTS, weight.row_step) if is_large else [None]:
        for part in weight.regions(cut):
            located = codec.locate(weight.widened(part, codec), headers)
            yield part, {role: tensors[role][at] for role, at in located.items()}


def _repack(fills: Sequence[_Fill]) -> None:
    """Repacks the same region of weights that have one shape, codec and format, as one batch on their device."""
    weight, codec, tensors, region = fills[0]
    matrix, batch = weight.matrix, {}
    for role in codec.required:
        batch[role] = matrix.tensors[0].new_empty((len(fills), *tensors[role].shape), dtype=tensors[role].dtype)
        _copy_all(batch[role].unbind(), [fill.tensors[role] for fill in fills])
    new = codec.repack_batch(batch, weight.shape, region or whole(weight.shape), matrix.format)
    assert new.format == matrix.format
    targets = [fill.weight.place_of(region).tensors for fill in fills]
    for stacked, parts in zip(new.tensors, zip(*targets, strict=True), strict=True):
        _copy_all(parts, stacked.to(parts[0].dtype).chunk(len(fills)))


def _copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources), non_blocking=targets[0].is_cuda)


class Fingerprint:
    """Recognises a copy of a served matrix without reading that matrix, whose memory a sleep may have freed."""

    def __init__(self, served: Weight, dtype: torch.dtype) -> None:
        self.shape, self._dtype, self._regions = served.shape, dtype, served.regions()
        # A trainer may have held the model in another dtype than the served one, and so have rounded its copy.
        dtypes = {dtype, torch.bfloat16, torch.float16} if self._regions else ()
        self._digests = {each: _digest(served.matrix, each) for each in dtypes}

    def matches(self, copy: Tensor) -> bool:
        """Returns whether a matrix of the same shape converts to the values held here, or is those values rounded."""
        return all(
            any(
                _digest(dense(part), dtype) == digest and (dtype == self._dtype or _is_exact_in(part, dtype))
                for dtype, digest in self._digests.items()
            )
            for part in map(copy.__getitem__, self._regions)
        )


def _placed_sum(values: Tensor, first_row: int = 0, first_column: int = 0) -> int:
    """Sums the bits of a part of a weight, weighted by row and by column so that a reordering shows.

    Every device gives the same result. A part that has only some of the columns must begin and end on eight bytes.
    """
    rows = values.reshape(len(values), -1)
    has_words = rows.shape[1] * rows.itemsize % 8 == 0
    words = rows.view(torch.int64) if has_words else rows.view(torch.int16).long()  # wrapping sums need no wider copy
    sums = torch.cat([words.sum(1), words.sum(0)]).cpu().numpy().view(np.uint64)
    places = np.arange(len(words)) + first_row, ~(np.arange(words.shape[1]) + first_column * rows.itemsize // 8)
    mixed = (np.concatenate(places).view(np.uint64) + np.uint64(2**32)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    # A row's factor is odd and a column's even, so that no change of one value can cancel out.
    factors = (mixed ^ mixed >> np.uint64(29)) << np.uint64(1) | (np.arange(len(sums)) < len(words))
    return int((sums * factors).sum())


def _pieces(matrix: Matrix) -> Iterator[Tensor]:
    return (matrix.view(region).dequantize() for region in PLAIN.split(matrix.shape, _PIECE, STRIP))


def _digest(matrix: Matrix, dtype: torch.dtype) -> list[int]:
    return [_placed_sum(piece.to(dtype)) for piece in _pieces(matrix)]


def _is_exact_in(matrix: Tensor, dtype: torch.dtype) -> bool:
    return all(torch.equal(piece.to(dtype).to(piece.dtype), piece) for piece in _pieces(dense(matrix)))
