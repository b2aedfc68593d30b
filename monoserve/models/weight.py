"""One named weight on the device: how it is filled from any encoding, and how its values are recognised later."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from monoserve.models.codecs.codec import VALUES, Encoded, QuantizedCodec, whole
from monoserve.models.codecs.plain import PLAIN
from monoserve_kernels.formats.dense import DENSE, dense
from monoserve_kernels.products.projection import Matrix, Region

_PIECE = 2**23  # the values that a fingerprint converts at a time


@dataclass(frozen=True)
class Weight:
    """A weight with a codec is quantised. If the device cannot use the codec's format, `matrix` is dense instead."""

    matrix: Matrix  # usually a view of some rows of a stacked matrix
    codec: QuantizedCodec | None = None  # as the quantisation config gives it

    @property
    def values(self) -> Tensor:
        return self.matrix.tensors[0]

    @property
    def row_step(self) -> int:
        """The number of rows that are rounded together, and so have to be filled together."""
        return max(cell.rows for cell in self.codec.format.cells(self.matrix.shape[-1])) if self.codec else 1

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
            new = self.codec.format.quantize(new.dequantize())
        if target.format == DENSE:
            new = dense(new.dequantize())
        return zip(target.tensors, new.tensors, strict=True)

    def checksum(self) -> bytes:
        return _checksum(*self.matrix.tensors)


def fill_all(fills: Iterable[tuple[Weight, Encoded[Tensor], Region | None]]) -> None:
    """Writes whole weights, or regions of them from the slices that `Codec.locate` named, in one call into torch.

    A region must not cut through weights that share a scale on the device.
    """
    copies = [copy for weight, given, region in fills for copy in weight.copies_from(given, region)]
    targets, sources = zip(*copies, strict=True)
    torch._foreach_copy_(targets, sources, non_blocking=targets[0].is_cuda)


class Fingerprint:
    """Recognises a copy of a served dense matrix without reading that matrix, whose memory a sleep may have freed."""

    def __init__(self, served: Tensor) -> None:
        self.shape, self._dtype = tuple(served.shape), served.dtype
        # A trainer may have held the model in another dtype than the served one, and so have rounded its copy.
        self._digests = {dtype: _digest(served, dtype) for dtype in {served.dtype, torch.bfloat16, torch.float16}}

    def matches(self, copy: Tensor) -> bool:
        """Returns whether a matrix of the same shape converts to the served values, or is those values rounded."""
        return any(
            _digest(copy, dtype) == digest and (dtype == self._dtype or _is_exact_in(copy, dtype))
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


def _pieces(matrix: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.split(matrix, max(_PIECE // matrix.shape[1], 1)))


def _digest(matrix: Tensor, dtype: torch.dtype) -> bytes:
    return hashlib.sha256(b"".join(_checksum(piece.to(dtype)) for piece in _pieces(matrix))).digest()


def _is_exact_in(matrix: Tensor, dtype: torch.dtype) -> bool:
    return all(torch.equal(piece.to(dtype).to(piece.dtype), piece) for piece in _pieces(matrix))
