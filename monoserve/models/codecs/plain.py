"""The codec of weights that are not quantised: one tensor of floats, with the weight's own name and shape."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.models.codecs.codec import VALUES, Codec, Header
from monoserve_kernels.formats.dense import dense
from monoserve_kernels.fp8 import FP8
from monoserve_kernels.products.projection import Matrix, Region, WeightFormat

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64, "F8_E4M3": FP8}


@dataclass(frozen=True)
class Plain(Codec):
    def check(self, name: str, shape: tuple[int, ...], headers: Mapping[str, Header]) -> Self:
        values = headers[VALUES]
        if values.shape != shape or values.dtype not in FLOATS.values():
            raise StartupError(
                f"{name} is {values.type_name} {list(values.shape)} in the checkpoint, but config.json "
                f"calls for {list(shape)} in bfloat16, float16, float32 or FP8 (e4m3)"
            )
        return self

    def peak(self, name: str, largest: Mapping[str, float]) -> float:
        return largest[VALUES]

    def locate(self, region: Region, headers: Mapping[str, Header]) -> dict[str, Region]:
        return {VALUES: region}

    def repack(
        self, tensors: Mapping[str, Tensor], shape: tuple[int, ...], region: Region, wanted: WeightFormat
    ) -> Matrix:
        return dense(tensors[VALUES])


PLAIN = Plain()
