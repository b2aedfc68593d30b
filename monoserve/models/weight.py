"""One named weight on the device: how it is filled from any encoding, and how its values are recognised later."""

import hashlib
import math
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from monoserve.models.codecs.codec import VALUES, Encoded, Header, QuantizedCodec, whole
from monoserve.models.codecs.packed import MOST_WEIGHTS, PackedCodec
from monoserve.models.codecs.plain import PLAIN
from monoserve_kernels.formats.dense import DENSE, dense
from monoserve_kernels.formats.packed import Packed
from monoserve_kernels.packed.layout import STRIP
from monoserve_kernels.products.projection import Matrix, Region

_PIECE = 2**23  # the values that a fingerprint converts at a time
_repacking = threading.Lock()  # so that the readers need the temporary memory of one batch, and not of one each


@dataclass(frozen=True)
class Weight:
    """A weight with a codec is quantised. If the device cannot use the codec's format, `matrix` is dense instead."""

    matrix: Matrix  # usually a view of some rows of a stacked matrix
    codec: QuantizedCodec | None = None  # as the quantisation config gives it
    name: str = ""  # for messages

    @property
    def values(self) -> Tensor:
        return self.matrix.tensors[0]

    @property
    def row_step(self) -> int:
        """The number of rows that are rounded together, and so have to be filled together."""
        return max(cell.rows for cell in self.codec.format.cells(self.matrix.shape[-1])) if self.codec else 1

    def check_contents(self, given: Encoded[Tensor], region: Region | None) -> None:
        if given.codec.inspected:
            given.codec.check_contents(self.name, given.tensors, region[1].start if region else 0)

    def fill(self, given: Encoded[Tensor]) -> None:
        fill_all([(self, given, None)])

    def copies_from(self, given: Encoded[Tensor], region: Region | None) -> Iterable[tuple[Tensor, Tensor]]:
        """Converts what needs converting, and returns the target and the source of each copy that is left to do."""
        target = self.matrix.view(region) if region else self.matrix
        values = target.tensors[0]
        if given.codec is PLAIN and not self.codec:  # one copy converts the values and moves them to the device
            return [(values, given.tensors[VALUES])]
        if not region and (ready := given.codec.as_they_are(given.tensors, target)):
            return zip(target.tensors, ready, strict=True)
        tensors = {
            role: tensor.to(values.device, non_blocking=values.is_cuda) for role, tensor in given.tensors.items()
        }
        new = given.codec.repack(tensors, self.matrix.shape, region or whole(target.shape), target.format)
        # Plain values are rounded even if they are then held dense, so that every device serves the same weights.
        if self.codec and (given.codec is PLAIN or new.format != target.format):
            rounding, floats = self.codec.format, new.dequantize()
            if isinstance(rounding, Packed) and target.format == DENSE:  # its shape may not suit packing
                new = dense(rounding.decode(rounding.encode(floats)))
            else:
                new = rounding.quantize(floats)
        if target.format == DENSE:
            new = dense(new.dequantize())
        return zip(target.tensors, new.tensors, strict=True)

    def checksum(self) -> bytes:
        return _checksum(*self.matrix.tensors)


def fill_all(fills: Iterable[tuple[Weight, Encoded[Tensor], Region | None]]) -> None:
    """Writes whole weights, or regions of them from the slices that `Codec.locate` named, in few calls into torch.

    A region must not cut through weights that share a scale on the device.
    """
    copies, alike = list[tuple[Tensor, Tensor]](), defaultdict[Hashable, list[_Fill]](list)
    for weight, given, region in fills:
        if not isinstance(codec := given.codec, PackedCodec):
            copies += weight.copies_from(given, region)
            continue
        for part, tensors in _parts(weight, codec, given.tensors, region):
            kinds = tuple((tensors[role].dtype, tensors[role].shape) for role in codec.required)
            key = codec, weight.matrix.format, weight.matrix.shape, repr(part), kinds
            alike[key].append(_Fill(weight.matrix, codec, tensors, part))
    if copies:
        _copy_all(*zip(*copies, strict=True))
    for batch in alike.values():
        size = max(MOST_WEIGHTS // math.prod(batch[0].matrix.shape), 1)
        for first in range(0, len(batch), size):
            with _repacking:
                _repack(batch[first : first + size])


class _Fill(NamedTuple):
    matrix: Matrix
    codec: PackedCodec
    tensors: Mapping[str, Tensor]
    region: Region | None


def _parts(
    weight: Weight, codec: PackedCodec, tensors: Mapping[str, Tensor], region: Region | None
) -> Iterator[tuple[Region | None, Mapping[str, Tensor]]]:
    """Cuts a whole weight that is too large to repack at once."""
    if region or math.prod(weight.matrix.shape) <= MOST_WEIGHTS:
        yield region, tensors
        return
    headers = {role: Header.of(tensor) for role, tensor in tensors.items()}
    for part in codec.split(weight.matrix.shape, MOST_WEIGHTS, weight.row_step):
        yield part, {role: tensors[role][at] for role, at in codec.locate(part, headers).items()}


def _repack(fills: Sequence[_Fill]) -> None:
    """Repacks the same region of weights that have one shape, codec and format, as one batch on their device."""
    matrix, codec, tensors, region = fills[0]
    batch = {}
    for role in codec.required:
        batch[role] = matrix.tensors[0].new_empty((len(fills), *tensors[role].shape), dtype=tensors[role].dtype)
        _copy_all(batch[role].unbind(), [fill.tensors[role] for fill in fills])
    new = codec.repack_batch(batch, matrix.shape, region or whole(matrix.shape), matrix.format)
    assert new.format == matrix.format
    targets = [(fill.matrix.view(region) if region else fill.matrix).tensors for fill in fills]
    for stacked, parts in zip(new.tensors, zip(*targets, strict=True), strict=True):
        _copy_all(parts, stacked.to(parts[0].dtype).chunk(len(fills)))


def _copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources), non_blocking=targets[0].is_cuda)


class Fingerprint:
    """Recognises a copy of a served matrix without reading that matrix, whose memory a sleep may have freed."""

    def __init__(self, served: Matrix, dtype: torch.dtype) -> None:
        self.shape, self._dtype = served.shape, dtype
        # A trainer may have held the model in another dtype than the served one, and so have rounded its copy.
        self._digests = {each: _digest(served, each) for each in {dtype, torch.bfloat16, torch.float16}}

    def matches(self, copy: Tensor) -> bool:
        """Returns whether a matrix of the same shape converts to the served values, or is those values rounded."""
        return any(
            _digest(dense(copy), dtype) == digest and (dtype == self._dtype or _is_exact_in(copy, dtype))
            for dtype, digest in self._digests.items()
        )


def _checksum(*tensors: Tensor) -> bytes:
    """Hashes the sums of each row and each column, so that a reordering shows. Every device gives the same result."""
    digest = hashlib.sha256()
    for tensor in tensors:
        rows = torch.atleast_2d(tensor)
        words = rows.view(torch.int64 if rows.shape[1] * rows.itemsize % 8 == 0 else torch.int16)
        sums = torch.cat([words.sum(dim, dtype=words.dtype) for dim in (0, 1)])  # wrapping sums need no wider copy
        digest.update(sums.cpu().numpy().tobytes())
    return digest.digest()


def _pieces(matrix: Matrix) -> Iterator[Tensor]:
    return (matrix.view(region).dequantize() for region in PLAIN.split(matrix.shape, _PIECE, STRIP))


def _digest(matrix: Matrix, dtype: torch.dtype) -> bytes:
    return hashlib.sha256(b"".join(_checksum(piece.to(dtype)) for piece in _pieces(matrix))).digest()


def _is_exact_in(matrix: Tensor, dtype: torch.dtype) -> bool:
    return all(torch.equal(piece.to(dtype).to(piece.dtype), piece) for piece in _pieces(dense(matrix)))
