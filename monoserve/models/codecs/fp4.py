"""The codecs of 4-bit floats: NVFP4 as ModelOpt and compressed-tensors store it, and MXFP4 as it and gpt-oss do.

Each byte holds two E2M1 codes. A checkpoint that was calibrated for 4-bit activations is served with 16-bit ones.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.models.codecs.codec import SCALES, VALUES, Scheme, Unsupported, check_storage
from monoserve.models.codecs.packed import ALL, WIDE_FLOATS, Layout, PackedCodec, nibbles
from monoserve_kernels.formats.packed import Codes, Mxfp4, Nvfp4
from monoserve_kernels.fp8 import FP8
from monoserve_kernels.products.projection import Region

_FACTOR = "global scales"
_BYTES = (torch.uint8,)
_LARGEST_CODE = 6.0


@dataclass(frozen=True)
class Nvfp4Codec(PackedCodec):
    """A weight is its code * its group's E4M3 scale, and then times or over the matrix's global scale."""

    divides: bool = False  # compressed-tensors divides by the global scale, and ModelOpt multiplies

    packed_dtype = torch.uint8
    format = Nvfp4()

    @classmethod
    def recognize(cls, method: str, settings: Mapping[str, Any]) -> Self | None:
        if method == "modelopt" and settings["quant_algo"].upper() in ("NVFP4", "W4A16_NVFP4"):
            if (group := settings.get("group_size")) not in (None, cls.format.group):
                raise Unsupported(f"to NVFP4 in groups of {group}", "NVFP4 has groups of 16")
            return cls()
        if method == "compressed-tensors" and _is_fp4(settings, "tensor_group", cls.format.group):
            check_storage(settings, "nvfp4-pack-quantized")
            return cls(divides=True)
        return None

    @property
    def label(self) -> str:
        return f"the 4-bit NVFP4 of {'compressed-tensors' if self.divides else 'ModelOpt'}"

    def lay_out(self) -> Mapping[str, Layout]:
        values, factor = ("weight_packed", "weight_global_scale") if self.divides else ("weight", "weight_scale_2")
        return {
            VALUES: Layout(values, _BYTES, (1, 2)),
            SCALES: Layout("weight_scale", (FP8,), (1, self.format.group)),
            _FACTOR: Layout(factor, WIDE_FLOATS, (ALL, ALL), ()),
        }

    def peak(self, name: str, largest: Mapping[str, float]) -> float:
        if not math.isfinite(factor := largest[_FACTOR]) or (self.divides and not factor):
            raise StartupError(f"the global scale of {name} is {factor}")
        return _LARGEST_CODE * largest[SCALES] * (1 / factor if self.divides else factor)

    def unpack(self, batch: Mapping[str, Tensor], region: Region) -> Codes:
        factors = batch[_FACTOR].float().view(-1, 1)
        return Codes(nibbles(batch[VALUES]), batch[SCALES], factors=factors.reciprocal() if self.divides else factors)


@dataclass(frozen=True)
class Mxfp4Codec(PackedCodec):
    """A weight is its code * 2 ** (its group's byte - 127)."""

    packed_dtype = torch.uint8
    format = Mxfp4()
    label = "the 4-bit MXFP4 of compressed-tensors"
    inspected = frozenset({SCALES})

    @classmethod
    def recognize(cls, method: str, settings: Mapping[str, Any]) -> Self | None:
        if method != "compressed-tensors" or not _is_fp4(settings, "group", cls.format.group):
            return None
        check_storage(settings, "mxfp4-pack-quantized")
        return cls()

    def lay_out(self) -> Mapping[str, Layout]:
        return {
            VALUES: Layout("weight_packed", _BYTES, (1, 2)),
            SCALES: Layout("weight_scale", _BYTES, (1, self.format.group)),
        }

    def check_contents(self, name: str, tensors: Mapping[str, Tensor], first_column: int = 0) -> None:
        if (largest := int(tensors[SCALES].cpu().numpy().max())) > self.format.largest_exponent:
            raise StartupError(
                f"the scales of {name} reach 2 ** {largest - 127}, and MXFP4 is served only up to "
                f"2 ** {self.format.largest_exponent - 127}"
            )

    def peak(self, name: str, largest: Mapping[str, float]) -> float:
        return math.ldexp(_LARGEST_CODE, int(largest[SCALES]) - 127)

    def unpack(self, batch: Mapping[str, Tensor], region: Region) -> Codes:
        return Codes(nibbles(batch[VALUES]), batch[SCALES])


@dataclass(frozen=True)
class GptOssCodec(Mxfp4Codec):
    """An expert's share of `*_blocks` and `*_scales` has the same layout, once `renaming.py` has cut it out."""

    label = "the 4-bit MXFP4 of gpt-oss"

    @classmethod
    def recognize(cls, method: str, settings: Mapping[str, Any]) -> Self | None:
        return cls() if method == "mxfp4" else None

    def incomplete(self, names: str) -> StartupError:
        return StartupError(
            f"in {self.label}, the experts' blocks and scales must come together, and do not for {names}"
        )


def _is_fp4(settings: Mapping[str, Any], strategy: str, group: int) -> bool:
    scheme = msgspec.convert(settings["weights"], Scheme)
    is_e2m1 = (scheme.type, scheme.num_bits, scheme.symmetric) == ("float", 4, True)
    return is_e2m1 and (scheme.strategy, scheme.group_size) == (strategy, group)
