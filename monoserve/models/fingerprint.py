"""Recognises a copy of a served matrix without reading the matrix, whose memory a sleep may have given back."""

import hashlib

import torch
from torch import Tensor

from monoserve.models.weight import Weight

_PIECE = 2**23  # values that are converted at a time


class Fingerprint:
    def __init__(self, served: Tensor) -> None:
        self.shape, self._dtype = tuple(served.shape), served.dtype
        # A trainer may have held the model in another dtype than the served one, and so have rounded its copy.
        self._digests = {dtype: _digest(served, dtype) for dtype in {served.dtype, torch.bfloat16, torch.float16}}

    def matches(self, copy: Tensor) -> bool:
        """Whether a matrix of the same shape would be served as the same values, or is just those, rounded."""
        return any(
            _digest(copy, dtype) == digest and (dtype == self._dtype or _is_exact_in(copy, dtype))
            for dtype, digest in self._digests.items()
        )


def _pieces(matrix: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.split(matrix, max(_PIECE // matrix.shape[1], 1)))


def _digest(matrix: Tensor, dtype: torch.dtype) -> bytes:
    return hashlib.sha256(b"".join(Weight(piece.to(dtype)).checksum() for piece in _pieces(matrix))).digest()


def _is_exact_in(matrix: Tensor, dtype: torch.dtype) -> bool:
    return all(torch.equal(piece.to(dtype).to(piece.dtype), piece) for piece in _pieces(matrix))
