"""The codec of FP8 checkpoints, as Qwen and DeepSeek, compressed-tensors and ModelOpt store them.

A weight is E4M3 values of its own shape, and float scales: one in all, one for each row, or one for each block.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import msgspec
import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.core.settings import Count
from monoserve.models.codecs.codec import SCALES, VALUES, Header, QuantizedCodec, Scheme
from monoserve.models.codecs.plain import FLOATS, PLAIN
from monoserve_kernels.formats.dense import dense
from monoserve_kernels.formats.fp8 import Fp8
from monoserve_kernels.fp8 import BLOCK, FP8
from monoserve_kernels.operation import ceil_div
from monoserve_kernels.products.projection import Matrix, Region, WeightFormat

_ROLES = {"weight": VALUES, "weight_scale": SCALES, "weight_scale_inv": SCALES}  # both scales are multiplied by


class _Settings(msgspec.Struct):
    fmt: str = "e4m3"
    expert_dtype: Literal["fp8"] | None = None
    weight_block_size: tuple[Count, Count] | None = None


@dataclass(frozen=True)
class Fp8Codec(QuantizedCodec):
    # The rows and columns that share a scale. A config may leave that open, and `check` then reads it off the scales.
    block: tuple[int, int] | None = None

    packed_dtype = FP8

    @classmethod
    def recognize(cls, method: str, settings: Mapping[str, Any]) -> Self | None:
        if method == "fp8":
            fields = msgspec.convert(settings, _Settings)
            if fields.fmt != "e4m3":
                raise StartupError(f"the checkpoint's FP8 is {fields.fmt}; only e4m3 is supported")
            return cls(fields.weight_block_size)
        if method == "compressed-tensors":
            scheme = msgspec.convert(settings["weights"], Scheme)
            is_fp8 = (scheme.type, scheme.num_bits, scheme.symmetric) == ("float", 8, True)
            if is_fp8 and scheme.strategy in ("tensor", "channel", "block"):
                return cls(scheme.block_structure if scheme.strategy == "block" else None)
        if method == "modelopt" and settings["quant_algo"].upper() in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
            return cls()
        return None

    @property
    def roles(self) -> Mapping[str, str]:
        return _ROLES

    @property
    def format(self) -> Fp8:
        return Fp8(self.block)

    @property
    def description(self) -> str:
        return f"FP8 is in blocks of {self.block}" if self.block else "FP8 is scaled by row or by tensor"

    def incomplete(self, names: str) -> StartupError:
        return StartupError(f"FP8 values and their scales must come together, and do not for {names}")

    def check(self, name: str, shape: tuple[int, ...], headers: Mapping[str, Header]) -> Self:
        if VALUES not in headers:
            raise self.incomplete(name)
        PLAIN.check(name, shape, headers)
        values, scales = headers[VALUES], headers.get(SCALES)
        if not scales or values.dtype != FP8:
            raise StartupError(
                f"{name} is {values.type_name} {'with' if scales else 'without'} scales; FP8 weights must have scales, "
                "and other weights must not"
            )
        if scales.dtype not in FLOATS.values() or not (block := self._block_of(shape, scales.shape)):
            raise StartupError(f"the scales of {name}, {list(scales.shape)}, are not floats for its rows or its blocks")
        return replace(self, block=block)

    def peak(self, name: str, largest: Mapping[str, float]) -> float:
        if not largest[SCALES] <= torch.finfo(torch.float32).max:
            raise StartupError(f"the scales of {name} are not finite in float32: they hold {largest[SCALES]}")
        return largest[VALUES] * largest[SCALES]  # every block has a value near FP8's top, so this product does occur

    def locate(self, region: Region, headers: Mapping[str, Header]) -> dict[str, Region]:
        assert self.block
        sides = zip(region, self.block, strict=True)
        blocks = tuple(slice(part.start // side, ceil_div(part.stop, side)) for part, side in sides)
        return {VALUES: region, SCALES: blocks[: len(headers[SCALES].shape)]}

    def repack(
        self, tensors: Mapping[str, Tensor], shape: tuple[int, ...], region: Region, wanted: WeightFormat
    ) -> Matrix:
        assert self.block
        values, (height, width), (rows, columns) = tensors[VALUES], self.block, region
        scales = tensors[SCALES].float().reshape(ceil_div(rows.stop, height) - rows.start // height, -1)
        by_row = scales.repeat_interleave(height, 0)[rows.start % height :][: len(values)]
        if isinstance(wanted, Fp8):
            # The values stay as they are if each of the wanted blocks lies within one stored block.
            wanted_height, wanted_width = wanted.block_for(shape[1])
            is_aligned = rows.start % wanted_height == 0 and (columns.start % width == 0 or not wanted.block)
            if is_aligned and height % wanted_height == 0 and width == wanted_width:
                return Matrix(wanted, tuple(values.shape), (values, by_row[::wanted_height]))
        if by_row.shape[1] > 1:
            by_row = by_row.repeat_interleave(width, 1)[:, columns.start % width :][:, : values.shape[1]]
        return dense(values.float() * by_row)

    def as_they_are(self, tensors: Mapping[str, Tensor], target: Matrix) -> tuple[Tensor, ...] | None:
        if not isinstance(target.format, Fp8) or self.block != target.format.block_for(target.shape[1]):
            return None
        scales = tensors[SCALES]
        return tensors[VALUES], scales if scales.dim() == 2 else scales.reshape(-1, 1)

    def _block_of(self, shape: tuple[int, ...], scales: tuple[int, ...]) -> tuple[int, int] | None:
        """Returns the rows and columns that share a scale, given the shapes of a weight and of its scales."""
        if len(shape) != 2:
            return None
        rows, columns = shape
        if math.prod(scales) == 1:
            return rows, columns
        if scales in ((rows,), (rows, 1)):
            return 1, columns
        blocks = filter(None, (self.block, (BLOCK, BLOCK)))
        return next((each for each in blocks if scales == (ceil_div(rows, each[0]), ceil_div(columns, each[1]))), None)


# Any server takes updates in these encodings, since `check` recognises them by the shape of their scales alone.
SELF_DESCRIBING = (Fp8Codec(), Fp8Codec((BLOCK, BLOCK)))
