"""A model's weights, by their names in the checkpoint, and where each one lies."""

from collections.abc import Mapping

import torch
from torch import Tensor

from monoserve.device.memory import Arena
from monoserve.device.offload import Offload
from monoserve.models.config import ModelConfig
from monoserve.models.kv_scales import KvScales
from monoserve.models.quantization import Quantization
from monoserve.models.weight import Weight
from monoserve_kernels import fp8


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
        self.kv_scales = KvScales(arena, config.num_kv_heads, kv_dtype == fp8.FP8)
        self.mixture = mixture = config.mixture
        self.dtype = dtype
        self._arena, self._offload = arena, offload
        self._quantization = quantization
        self._expert_bytes = mixture and mixture.experts * mixture.inner_size * config.hidden_size * dtype.itemsize

    def declare(self, rows: Mapping[str, int], *columns: int) -> Tensor:
        """One tensor that stacks the named tensors of the checkpoint, each with its number of rows."""
        stacked = self._arena.empty((sum(rows.values()), *columns), self.dtype)
        self.by_name |= zip(rows, map(Weight, stacked.split(list(rows.values()))), strict=True)
        return stacked

    def declare_matrix(self, rows: Mapping[str, int], inputs: int, of_experts: bool) -> tuple[Tensor, Tensor | None]:
        """As `declare`, by module, for a layer's large matrices: those may be FP8, with scales, or offloaded."""
        quantization, sizes = self._quantization, list(rows.values())
        block = (quantization.block or (1, inputs)) if quantization else None
        blocks = [block if quantization and quantization.covers(module) else None for module in rows]
        stays_fp8 = bool(block and all(blocks) and fp8.has_fp8(self._arena.device) and _suits(block, sizes, inputs))
        shape, dtype = (sum(sizes), inputs), fp8.FP8 if stays_fp8 else self.dtype
        # A token reads only a few experts, so those go first. Other matrices fill what is too little for them.
        may_leave = of_experts or not self._expert_bytes or self._offload.room < self._expert_bytes
        stacked = self._offload.empty(shape, dtype) if may_leave else None
        stacked = self._arena.empty(shape, dtype) if stacked is None else stacked
        scales = None
        parts_scales: list[Tensor | None] = [None] * len(sizes)
        if block and stays_fp8:
            scales = self._arena.empty((shape[0] // block[0], inputs // block[1]), torch.float32)
            parts_scales = list(scales.split([size // block[0] for size in sizes]))
        parts = map(Weight, stacked.split(sizes), blocks, parts_scales)
        self.by_name |= zip((f"{module}.weight" for module in rows), parts, strict=True)
        return stacked, scales

    def randomize(self, seed: int) -> None:
        self.kv_scales.fill([], keep_others=False)
        generator = torch.Generator(self._arena.device).manual_seed(seed % 2**64)
        for name, weight in self.by_name.items():
            if weight.block:
                weight.fill(torch.empty_like(weight.values, dtype=self.dtype).normal_(0, 0.02, generator=generator))
            else:
                weight.values.normal_(1.0 if name.endswith("norm.weight") else 0.0, 0.02, generator=generator)


def _suits(block: tuple[int, int], sizes: list[int], inputs: int) -> bool:
    """Whether the FP8 kernels can take such a matrix."""
    if block == (1, inputs):
        return inputs % 16 == 0 and all(size % 8 == 0 for size in sizes)
    return block == (fp8.BLOCK, fp8.BLOCK) and all(size % fp8.BLOCK == 0 for size in (inputs, *sizes))
