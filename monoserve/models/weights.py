"""Allocates a model's weights, each in its format, and keeps them under their names in the checkpoint."""

import itertools
import logging
import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from monoserve.device.memory import Arena
from monoserve.device.offload import Offload
from monoserve.models.codecs.codec import VALUES, Encoded, QuantizedCodec
from monoserve.models.codecs.plain import PLAIN
from monoserve.models.config import ModelConfig
from monoserve.models.kv_scales import KvScales
from monoserve.models.quantization import Quantization
from monoserve.models.weight import Weight
from monoserve_kernels.formats.dense import DENSE, dense
from monoserve_kernels.fp8 import FP8
from monoserve_kernels.products.projection import Matrix, WeightFormat

log = logging.getLogger(__name__)

_GAIN = re.compile(r"(norm(_\d)?\.weight|scale|scalar)$")


class Weights:
    def __init__(
        self,
        config: ModelConfig,
        arena: Arena,
        offload: Offload,
        dtype: torch.dtype,
        quantization: Quantization | None,
        kv_dtype: torch.dtype,
    ) -> None:
        self.by_name: dict[str, Weight] = {}
        self.unused: set[str] = set()  # modules that a checkpoint or an adapter may have, and that nothing computes
        self.kv_scales = KvScales(arena, kv_dtype == FP8)
        self.mixture = mixture = config.mixture
        self.dtype = dtype
        self._arena, self._offload = arena, offload
        self.quantization = quantization
        self._matrices: list[Matrix] = []
        self._expert_bytes = mixture and mixture.experts * mixture.inner_size * config.hidden_size * dtype.itemsize

    @property
    def formats(self) -> tuple[WeightFormat, ...]:
        """The formats of the layers' matrices, each of which may need scratch memory."""
        return tuple(dict.fromkeys(matrix.format for matrix in self._matrices))

    @property
    def bytes_per_weight(self) -> float:
        """The mean size of a weight in the layers' matrices, with its share of the scales."""
        num_bytes = sum(tensor.nbytes for matrix in self._matrices for tensor in matrix.tensors)
        return num_bytes / sum(math.prod(matrix.shape) for matrix in self._matrices)

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(weight.matrix.shape) for weight in self.by_name.values())

    def declare(self, rows: Mapping[str, int], *columns: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocates one dense tensor that stacks the named tensors of the checkpoint, given the rows of each."""
        stacked = self._arena.empty((sum(rows.values()), *columns), dtype or self.dtype)
        parts = stacked.split(list(rows.values()))
        self.by_name |= {name: Weight(dense(part)) for name, part in zip(rows, parts, strict=True)}
        return stacked

    def declare_matrix(self, rows: Mapping[str, int], inputs: int, of_experts: bool) -> Matrix:
        """Allocates one matrix that stacks the weights of the named modules. It may be quantised and offloaded."""
        codecs = [self.quantization.codec_for(module) if self.quantization else None for module in rows]
        sizes = list(rows.values())
        # A token reads only a few experts, so experts are offloaded first. Other matrices get the room left over.
        may_leave = of_experts or not self._expert_bytes or self._offload.room < self._expert_bytes

        def for_values(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            offloaded = self._offload.empty(shape, dtype) if may_leave else None
            return self._arena.empty(shape, dtype) if offloaded is None else offloaded

        chosen = self._choose_format(codecs, sizes, inputs)
        self._matrices.append(
            matrix := chosen.allocate((sum(sizes), inputs), self.dtype, for_values, self._arena.empty)
        )
        spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        for module, codec, (start, end) in zip(rows, codecs, spans, strict=True):
            self.by_name[f"{module}.weight"] = Weight(matrix.view((slice(start, end),)), codec)
        return matrix

    def randomize(self, seed: int) -> None:
        self.kv_scales.fill([], keep_others=False)
        device = self._arena.device
        generator = torch.Generator(device).manual_seed(seed % 2**64)
        for name, weight in self.by_name.items():
            if weight.codec:
                values = torch.empty(weight.matrix.shape, dtype=self.dtype, device=device)
                weight.fill(Encoded(PLAIN, {VALUES: values.normal_(0, 0.02, generator=generator)}))
            else:
                weight.values.normal_(1.0 if _GAIN.search(name) else 0.0, 0.02, generator=generator)

    def report(self) -> None:
        """Logs how many quantised weights have to be held dense, and how much is offloaded."""
        held = [(weight.codec.format, weight.matrix.format) for weight in self.by_name.values() if weight.codec]
        for wanted in dict.fromkeys(wanted for wanted, _ in held):
            if dequantized := held.count((wanted, DENSE)):
                label, total = wanted.label, dequantized + held.count((wanted, wanted))
                reason = f"this device has no {label}"
                if wanted.runs_on(self._arena.device):
                    reason = f"their shapes do not suit the {label} kernels"
                log.warning(
                    "%d of %d %s weights are dequantised, and save no memory: %s", dequantized, total, label, reason
                )
        if self._offload.num_bytes + self._offload.room:
            log.info("%.2f GiB of the weights are in host memory", self._offload.num_bytes / 2**30)

    def _choose_format(self, codecs: list[QuantizedCodec | None], sizes: list[int], inputs: int) -> WeightFormat:
        """Returns the format of the stacked modules' codecs if they agree on one that can be used, and else dense."""
        wanted, *others = {codec.format if codec else DENSE for codec in set(codecs)}
        return wanted if not others and wanted.runs_on(self._arena.device) and wanted.suits(sizes, inputs) else DENSE
