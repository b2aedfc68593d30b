"""The codec of weight-only FP8. The files are those of `Fp8Codec`, but the activations are not rounded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.models.codecs.codec import SCALES, VALUES, Header, QuantizedCodec
from monoserve.models.codecs.fp8 import Fp8Codec
from monoserve.models.codecs.packed import WIDE_FLOATS, Layout, PackedCodec
from monoserve_kernels.formats.packed import Codes, Fp8Weights
from monoserve_kernels.fp8 import BLOCK, FP8, as_stored
from monoserve_kernels.products.projection import Region


@dataclass(frozen=True)
class Fp8WeightsCodec(PackedCodec):
    stored: Fp8Codec

    packed_dtype = FP8
    format = Fp8Weights()
    label = "weight-only FP8"
    takes_floats = True

    @classmethod
    def recognize(cls, method: str, settings: Mapping[str, Any]) -> Self | None:
        """Recognises ModelOpt's blocks. For other tools `Fp8Codec` does that, and `weight_only` then converts it."""
        is_recognized = method == "modelopt" and settings["quant_algo"].upper() == "FP8_PB_WO"
        return cls(Fp8Codec((BLOCK, BLOCK))) if is_recognized else None

    @property
    def roles(self) -> Mapping[str, str]:
        return self.stored.roles

    @property
    def required(self) -> frozenset[str]:
        return self.stored.required

    @property
    def description(self) -> str:
        return self.stored.description

    def lay_out(self) -> Mapping[str, Layout]:
        assert self.stored.block, "`check` reads the block off the scales"
        return {
            VALUES: Layout("weight", (FP8,), (1, 1)),
            SCALES: Layout("weight_scale", WIDE_FLOATS, self.stored.block),
        }

    def incomplete(self, names: str) -> StartupError:
        return self.stored.incomplete(names)

    def check(self, name: str, shape: tuple[int, ...], headers: Mapping[str, Header]) -> Self:
        if (scales := headers.get(SCALES)) and scales.shape[1::2] == (1, 1):  # ModelOpt's are [rows, 1, columns, 1]
            headers = {**headers, SCALES: scales._replace(shape=scales.shape[::2])}
        return replace(self, stored=self.stored.check(name, shape, headers))

    def locate(self, region: Region, headers: Mapping[str, Header]) -> dict[str, Region]:
        located = super().locate(region, headers)
        if len(headers[SCALES].shape) == 4:
            columns = self.layouts[SCALES].covering(self._cover(region))[1]
            located[SCALES] = located[SCALES][0], slice(None), columns
        return located

    def peak(self, name: str, largest: Mapping[str, float]) -> float:
        return self.stored.peak(name, largest)

    def unpack(self, batch: Mapping[str, Tensor], region: Region) -> Codes:
        values, (height, _), rows = batch[VALUES], self.layouts[SCALES].cell, region[0]
        blocks = torch.arange(rows.start, rows.stop, device=values.device) // height - rows.start // height
        scales = batch[SCALES].float().view(len(values), (rows.stop - 1) // height - rows.start // height + 1, -1)
        if scales.shape[2] == 1 and self.layouts[SCALES].cell[1] != BLOCK:  # as a factor, a row's scale stays exact
            return Codes(as_stored(values), torch.ones_like(scales[:, blocks]), factors=scales[:, blocks, 0])
        return Codes(as_stored(values), scales[:, blocks])


def weight_only(codec: QuantizedCodec) -> QuantizedCodec:
    """Returns the codec that reads the same files, and leaves the activations in the model's dtype.

    FP8 in narrower blocks than the format's needs none, since it is held dense.
    """
    if isinstance(codec, Fp8Codec) and (not codec.block or codec.block[1] % BLOCK == 0):
        return Fp8WeightsCodec(codec)
    return codec
