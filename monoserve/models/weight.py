"""One of a checkpoint's tensors as the model holds it, and how it is filled from values of any kind."""

import hashlib
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from monoserve_kernels import fp8


@dataclass(frozen=True)
class Weight:
    values: Tensor
    block: tuple[int, int] | None = None  # if it is rounded to FP8: the rows and columns that share a scale
    scales: Tensor | None = None  # if `values` is FP8. Where the device cannot use that, they are dequantised instead

    def fill(self, given: Tensor, given_scales: Tensor | None = None, first: int = 0) -> None:
        """Some rows, from the start of a block on. FP8 comes with the scales of the whole."""
        target = self.values[first : first + len(given)]
        if given_scales is None and self.block is None:
            target.copy_(given, non_blocking=target.is_cuda)
            return
        given = given.to(target.device, non_blocking=target.is_cuda)
        if given_scales is not None:
            block = self.block_of(tuple(given_scales.shape))
            assert block
            scales = given_scales.to(target.device, torch.float32).reshape(-(-len(self.values) // block[0]), -1)
            by_row = scales.repeat_interleave(block[0], 0)[first : first + len(given)]
            if self.scales is not None and self.block and block[0] % self.block[0] == 0 and block[1] == self.block[1]:
                self._put(first, given, by_row[:: self.block[0]])
                return
            given = fp8.dequantized(given, by_row, (1, block[1]))
            if self.scales is None:
                target.copy_(given)
                return
        assert self.block
        self._put(first, *fp8.quantized(given, self.block))

    def block_of(self, scales: tuple[int, ...]) -> tuple[int, int] | None:
        """What shares a scale, if FP8 values for it come with scales of this shape."""
        if self.values.dim() != 2:
            return None
        rows, columns = self.values.shape
        if math.prod(scales) == 1:
            return rows, columns
        if scales in ((rows,), (rows, 1)):
            return 1, columns
        blocks = filter(None, (self.block, (fp8.BLOCK, fp8.BLOCK)))
        return next((block for block in blocks if scales == (-(-rows // block[0]), -(-columns // block[1]))), None)

    def checksum(self) -> bytes:
        """Of the sums of each row and each column, so that a reordering shows. It is the same on any device."""
        digest = hashlib.sha256()
        for tensor in (self.values,) if self.scales is None else (self.values, self.scales):
            rows = torch.atleast_2d(tensor)
            words = rows.view(torch.int64 if rows.shape[1] * rows.itemsize % 8 == 0 else torch.int16)
            sums = torch.cat([words.sum(dim, dtype=words.dtype) for dim in (0, 1)])  # these wrap, and need no copy
            digest.update(sums.cpu().numpy().tobytes())
        return digest.digest()

    def _put(self, first: int, values: Tensor, scales: Tensor) -> None:
        assert self.block
        if self.scales is None:
            values = fp8.dequantized(values, scales, self.block)
        else:
            self.scales[first // self.block[0] :][: len(scales)] = scales
        self.values[first : first + len(values)] = values
