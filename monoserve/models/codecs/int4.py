"""The codecs of 4-bit integers, as AWQ, GPTQ and compressed-tensors store them.

A weight is (its code - its group's zero point) * its group's scale. All three put eight codes into an int32.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, Self

import msgspec
import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.models.codecs.codec import SCALES, VALUES, Scheme, Unsupported, check_storage
from monoserve.models.codecs.packed import ALL, TRANSPOSED, WIDE_FLOATS, Layout, PackedCodec, nibbles
from monoserve_kernels.formats.packed import Codes, Int4
from monoserve_kernels.products.projection import Region

_ZEROS, _GROUPS, _BIAS = "zero points", "group indices", "biases"
_WORDS = (torch.int32,)
# Older tools give every quantised module a bias, which is zero if the model has none.
_ZERO_BIAS = Layout("bias", WIDE_FLOATS, (1, ALL), (0,), is_redundant=True)


@dataclass(frozen=True)
class _Int4Codec(PackedCodec):
    group: int = 128  # the inputs that share a scale, or ALL
    has_zeros: bool = True

    packed_dtype = torch.int32
    tool: ClassVar[str]

    def __post_init__(self) -> None:
        if self.group < 16 or self.group % 16:
            raise Unsupported(f"in groups of {self.group}", "a group must be a multiple of 16 inputs, or a whole row")

    @property
    def label(self) -> str:
        groups = "by row" if self.group == ALL else f"in groups of {self.group}"
        return f"{'' if self.has_zeros else 'symmetric '}4-bit {self.tool} {groups}"

    @cached_property
    def format(self) -> Int4:
        return Int4(math.gcd(self.group, 128), self.has_zeros)

    @cached_property
    def inspected(self) -> frozenset[str]:
        return frozenset(self.layouts.keys() - self.required)

    def check_contents(self, name: str, tensors: Mapping[str, Tensor], first_column: int = 0) -> None:
        if _GROUPS in tensors:
            groups, first = tensors[_GROUPS], first_column - first_column % self.format.column_step  # as located
            if _bytes_of(groups) != _in_order(first, groups.shape[0], self.group, groups.dtype):
                raise StartupError(
                    f"the g_idx of {name} does not put its inputs in order, as {self.label} has them; act-order "
                    "(desc_act) is not supported"
                )
        if _BIAS in tensors and tensors[_BIAS].any():
            raise StartupError(f"{name} comes with a bias that is not zero, and config.json gives that layer none")

    def peak(self, name: str, largest: Mapping[str, float]) -> float:
        return 8 * largest[SCALES]  # a group's codes span its range, so one of them is this far from the zero point


class _AwqSettings(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    version: str | None = None
    format: str | None = None  # transformers 5's name for the version
    backend: str | None = None


@dataclass(frozen=True)
class AwqCodec(_Int4Codec):
    tool = "AWQ"

    @classmethod
    def recognize(cls, method: str, settings: Mapping[str, Any]) -> Self | None:
        if method != "awq":
            return None
        fields = msgspec.convert(settings, _AwqSettings)
        _check_bits(fields.bits)
        for layout in (fields.version, fields.format, "llm-awq" if fields.backend == "llm-awq" else None):
            if layout and layout.lower() != "gemm":
                raise Unsupported(f"in the layout {layout}", "only gemm is")
        return cls(_group_of(fields.group_size))  # the files have zero points even if `zero_point` is false

    def lay_out(self) -> Mapping[str, Layout]:
        return {
            VALUES: Layout("qweight", _WORDS, (8, 1), TRANSPOSED),
            SCALES: Layout("scales", WIDE_FLOATS, (1, self.group), TRANSPOSED),
            _ZEROS: Layout("qzeros", _WORDS, (8, self.group), TRANSPOSED),
            _BIAS: _ZERO_BIAS,
        }

    def unpack(self, batch: Mapping[str, Tensor], region: Region) -> Codes:
        def upright(words: Tensor) -> Tensor:
            """A word holds the rows 0, 2, 4, 6, 1, 3, 5 and 7."""
            return torch.unflatten(nibbles(words), 2, (-1, 2, 4)).permute(0, 2, 4, 3, 1).flatten(1, 3)

        return Codes(upright(batch[VALUES]), batch[SCALES].mT, upright(batch[_ZEROS]))


class _GptqSettings(msgspec.Struct):
    bits: int = 4
    group_size: int = -1
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str | None = None
    format: str | None = None  # GPTQModel's name for it
    is_marlin_format: bool = False
    pack_dtype: str = "int32"


@dataclass(frozen=True)
class GptqCodec(_Int4Codec):
    zero_offset: int = 1  # what a stored zero point lacks. gptq_v2 stores them as they are

    tool = "GPTQ"

    @classmethod
    def recognize(cls, method: str, settings: Mapping[str, Any]) -> Self | None:
        if method != "gptq":
            return None
        fields = msgspec.convert(settings, _GptqSettings)
        _check_bits(fields.bits)
        layout = "marlin" if fields.is_marlin_format else (fields.checkpoint_format or fields.format or "gptq").lower()
        if layout not in ("gptq", "gptq_v2"):
            raise Unsupported(f"in the layout {layout}", "only gptq and gptq_v2 are")
        if fields.pack_dtype.removeprefix("torch.") != "int32":
            raise Unsupported(f"with the pack_dtype {fields.pack_dtype}", "only int32 is")
        # With static groups, or with one group for a row, the order of quantising leaves no trace in the files.
        if fields.desc_act and not fields.static_groups and fields.group_size != -1:
            raise Unsupported("in act-order (desc_act)", "use a checkpoint with desc_act false or static_groups true")
        return cls(_group_of(fields.group_size), not fields.sym, int(layout == "gptq"))

    @property
    def label(self) -> str:
        return super().label + ("" if self.zero_offset else " (gptq_v2)")

    def lay_out(self) -> Mapping[str, Layout]:
        return {
            VALUES: Layout("qweight", _WORDS, (1, 8), TRANSPOSED),
            SCALES: Layout("scales", WIDE_FLOATS, (1, self.group), TRANSPOSED),
            _ZEROS: Layout("qzeros", _WORDS, (8, self.group), TRANSPOSED, is_redundant=not self.has_zeros),
            _GROUPS: Layout("g_idx", (torch.int32, torch.int64), (ALL, 1), (1,), is_redundant=True),
            _BIAS: _ZERO_BIAS,
        }

    def check_contents(self, name: str, tensors: Mapping[str, Tensor], first_column: int = 0) -> None:
        super().check_contents(name, tensors, first_column)
        if self.has_zeros or _ZEROS not in tensors:
            return
        zeros = _bytes_of(tensors[_ZEROS])
        # Either layout's 8 will do. Qwen3.5's checkpoints have that of gptq_v2, and their configs do not say so.
        if all(zeros != eights * len(zeros) for eights in (b"\x77", b"\x88")):
            raise StartupError(
                f"the zero points of {name} are not all 8, as they are in {self.label}; check sym in "
                "quantization_config"
            )

    def unpack(self, batch: Mapping[str, Tensor], region: Region) -> Codes:
        # GPTQModel subtracts the offsets from whole words, so a zero point of 0 borrows from the next one.
        zeros = nibbles(batch[_ZEROS] + self.zero_offset * 0x11111111).mT if self.has_zeros else None
        return Codes(nibbles(batch[VALUES].mT), batch[SCALES].mT, zeros)


@dataclass(frozen=True)
class CompressedInt4Codec(_Int4Codec):
    tool = "compressed-tensors"

    @classmethod
    def recognize(cls, method: str, settings: Mapping[str, Any]) -> Self | None:
        if method != "compressed-tensors":
            return None
        scheme = msgspec.convert(settings["weights"], Scheme)
        if (scheme.type, scheme.num_bits) != ("int", 4) or scheme.strategy not in ("group", "channel"):
            return None
        if settings.get("input_activations"):
            raise Unsupported("to int4 with quantised activations, as in W4A8", "W4A16 is")
        if scheme.actorder in (True, "group", "dynamic"):
            raise Unsupported("in act-order (actorder group)", "use a checkpoint with actorder weight, or without it")
        check_storage(settings, "pack-quantized")
        return cls(ALL if scheme.strategy == "channel" else _group_of(scheme.group_size or -1), not scheme.symmetric)

    def lay_out(self) -> Mapping[str, Layout]:
        layouts = {
            VALUES: Layout("weight_packed", _WORDS, (1, 8)),
            SCALES: Layout("weight_scale", WIDE_FLOATS, (1, self.group)),
            _GROUPS: Layout("weight_g_idx", _WORDS, (ALL, 1), (1,), is_redundant=True),
        }
        return layouts | ({_ZEROS: Layout("weight_zero_point", _WORDS, (8, self.group))} if self.has_zeros else {})

    def unpack(self, batch: Mapping[str, Tensor], region: Region) -> Codes:
        return Codes(nibbles(batch[VALUES]), batch[SCALES], nibbles(batch[_ZEROS].mT).mT if self.has_zeros else None)


def _bytes_of(tensor: Tensor) -> bytes:
    """Bytes are compared without giving up the GIL, which eight readers would fight over for each of many matrices."""
    return tensor.numpy(force=True).tobytes()


@cache
def _in_order(first: int, count: int, group: int, dtype: torch.dtype) -> bytes:
    return _bytes_of((torch.arange(first, first + count, device="cpu") // group).to(dtype))


def _check_bits(bits: int) -> None:
    if bits != 4:
        raise Unsupported(f"to {bits} bits", "only 4 bits are")


def _group_of(group_size: int) -> int:
    return ALL if group_size == -1 else group_size
