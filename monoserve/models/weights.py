"""Allocates a model's weights, each in its format, and keeps them under their names in the checkpoint.

Every rank declares every weight, so that each can check a whole checkpoint. It allocates only the parts that it holds.
"""

import itertools
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from monoserve.device.memory import Arena
from monoserve.device.offload import Offload
from monoserve.models.codecs.codec import VALUES, Encoded, QuantizedCodec
from monoserve.models.codecs.packed import MOST_WEIGHTS, PackedCodec, common_format
from monoserve.models.codecs.plain import PLAIN
from monoserve.models.config import ModelConfig
from monoserve.models.cost import BytesPerWeight
from monoserve.models.kv_scales import KvScales
from monoserve.models.names import HEAD, HEAD_MODULE, is_in_tower
from monoserve.models.quantization import Quantization
from monoserve.models.side import Side
from monoserve.models.weight import Weight
from monoserve_kernels.formats.dense import DENSE, dense
from monoserve_kernels.formats.packed import Packed
from monoserve_kernels.fp8 import FP8
from monoserve_kernels.packed.layout import STRIP
from monoserve_kernels.products.projection import Empty, Matrix, WeightFormat

log = logging.getLogger(__name__)

_GAIN = re.compile(r"((norm|_ln)_?(\d|pre|post)?\.weight|scale|scalar|_max)$")


def holds_packed(device: torch.device) -> bool:
    """Returns whether packed weights stay packed. A CPU would have to decode them again in every step."""
    return device.type == "cuda"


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
        self.always_dense: set[str] = set()  # weights that are decoded if a checkpoint has them quantised
        self.tower: set[str] = set()  # the weights that only images need
        self.kv_scales = KvScales(arena, kv_dtype == FP8)
        self.mixture = mixture = config.mixture
        self.hidden_size = config.hidden_size
        self.dtype, self.device = dtype, arena.device
        self._arena, self._offload = arena, offload
        self.quantization = quantization
        self._is_holding = True
        self._of_layers: list[Matrix] = []  # the stacked matrices, apart from those of experts
        self._of_experts: list[Matrix] = []
        self._expert_bytes = mixture and mixture.experts * mixture.inner_size * config.hidden_size * dtype.itemsize

    @property
    def formats(self) -> tuple[WeightFormat, ...]:
        """The formats of the matrices, each of which may need scratch memory."""
        return tuple(dict.fromkeys(matrix.format for matrix in (*self._of_layers, *self._of_experts, *self._heads)))

    @property
    def bytes_per_weight(self) -> BytesPerWeight:
        def mean(matrices: Sequence[Matrix]) -> float:
            num_bytes = sum(tensor.nbytes for matrix in matrices for tensor in matrix.tensors)
            return num_bytes / sum(math.prod(matrix.shape) for matrix in matrices) if matrices else self.dtype.itemsize

        return BytesPerWeight(mean(self._of_layers), mean(self._of_experts), mean(self._heads))

    @property
    def _heads(self) -> list[Matrix]:
        return [self.by_name[HEAD].matrix] if HEAD in self.by_name and self.by_name[HEAD].is_held else []

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.by_name.values())

    @property
    def of_text(self) -> list[str]:
        """The names of the weights that every request needs. An update that has them all is a whole one."""
        return [name for name in self.by_name if name not in self.tower]

    @property
    def held(self) -> dict[str, Weight]:
        return {name: weight for name, weight in self.by_name.items() if weight.is_held}

    @contextmanager
    def only_if(self, is_held: bool) -> Iterator[None]:
        """Unless `is_held`, what the block declares is another rank's. It gets tensors with a shape and no memory."""
        before, self._is_holding = self._is_holding, self._is_holding and is_held
        try:
            yield
        finally:
            self._is_holding = before

    def declare_kv_scales(self, attention: str, kv_heads: Side) -> Tensor | None:
        return self.kv_scales.declare(attention, kv_heads if self._is_holding else replace(kv_heads, runs=()))

    def declare(self, rows: Mapping[str, int | Side], *columns: int | Side, dtype: torch.dtype | None = None) -> Tensor:
        """Allocates one dense tensor that stacks the named tensors of the checkpoint, given the rows of each."""
        sides, across = [Side.of(side) for side in rows.values()], [Side.of(side) for side in columns]
        sizes = [side.held for side in sides]
        stacked = self._empty((sum(sizes), *(side.held for side in across)), dtype or self.dtype)
        for name, side, part in zip(rows, sides, stacked.split(sizes), strict=True):
            self._keep(Weight(dense(part), name=name), side, *across)
        self.always_dense.update(rows)
        return stacked

    def declare_matrix(self, rows: Mapping[str, int | Side], inputs: int | Side, of_experts: bool) -> Matrix:
        """Allocates one matrix that stacks the weights of the named modules. It may be quantised and offloaded."""
        # A token reads only a few experts, so experts are offloaded first. Other matrices get the room left over.
        may_leave = of_experts or not self._expert_bytes or self._offload.room < self._expert_bytes

        def for_values(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            offloaded = self._offload.empty(shape, dtype) if may_leave and self._is_holding else None
            return self._empty(shape, dtype) if offloaded is None else offloaded

        matrix = self._allocate(rows, Side.of(inputs), for_values)
        if self._is_holding:
            (self._of_experts if of_experts else self._of_layers).append(matrix)
        return matrix

    def declare_head(self, vocabulary: Side, inputs: int) -> Matrix:
        """Allocates the LM head, which may be quantised, and is never offloaded."""
        return self._allocate({HEAD_MODULE: vocabulary}, Side.of(inputs), self._empty)

    def _allocate(self, rows: Mapping[str, int | Side], inputs: Side, for_values: Empty) -> Matrix:
        codecs = [self.quantization.codec_for(module) if self.quantization else None for module in rows]
        sides = [Side.of(side) for side in rows.values()]
        sizes, chosen = [side.held for side in sides], self._choose_format(codecs, sides, inputs)
        matrix = chosen.allocate((sum(sizes), inputs.held), self.dtype, for_values, self._empty)
        spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        for module, codec, side, (start, end) in zip(rows, codecs, sides, spans, strict=True):
            self._keep(Weight(matrix.view((slice(start, end),)), codec, f"{module}.weight"), side, inputs)
        return matrix

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._arena.empty(shape, dtype) if self._is_holding else torch.empty(shape, dtype=dtype, device="meta")

    def _keep(self, weight: Weight, rows: Side, *columns: Side) -> None:
        sides = rows if self._is_holding else replace(rows, runs=()), *columns
        is_whole = all(side.held == side.size for side in sides)
        self.by_name[weight.name] = weight if is_whole else replace(weight, sides=sides)
        if is_in_tower(weight.name):
            self.tower.add(weight.name)

    def randomize(self, seed: int) -> None:
        self.kv_scales.fill([], keep_others=False)
        device = self._arena.device
        generator = torch.Generator(device).manual_seed(seed % 2**64)
        for name, weight in self.held.items():
            if isinstance(weight.matrix.format, Packed):
                continue
            if weight.codec and not isinstance(weight.codec, PackedCodec):
                values = torch.empty(weight.matrix.shape, dtype=self.dtype, device=device)
                given = Encoded(PLAIN, {VALUES: values.normal_(0, 0.02, generator=generator)})
                replace(weight, sides=None).fill(given)
            else:
                weight.values.normal_(1.0 if _GAIN.search(name) else 0.0, 0.02, generator=generator)
        for matrix in (*self._of_layers, *self._heads):
            self._randomize_packed(matrix, generator, repeats=False)
        for matrix in self._of_experts:  # rounding 100 billion weights would take long, and a token meets few repeats
            self._randomize_packed(matrix, generator, repeats=True)

    def _randomize_packed(self, matrix: Matrix, generator: torch.Generator, repeats: bool) -> None:
        """Fills a packed matrix piece by piece, to need little memory. With `repeats`, all pieces are the first."""
        if not isinstance(matrix.format, Packed):
            return
        new = None
        for region in PLAIN.split(matrix.shape, MOST_WEIGHTS, STRIP):
            piece = matrix.view(region)
            if new is None or not repeats:
                values = torch.empty(piece.shape, dtype=self.dtype, device=self._arena.device)
                new = matrix.format.quantize(values.normal_(0, 0.02, generator=generator))
            for target, source in zip(piece.tensors, new.tensors, strict=True):
                target.copy_(source[: len(target)])

    def report(self) -> None:
        """Logs how many quantised weights have to be held dense, and how much is offloaded."""
        held = [(weight.codec.format, weight.matrix.format) for weight in self.held.values() if weight.codec]
        if self.quantization and not any(weight.codec for weight in self.by_name.values()):
            log.warning("config.json has a quantization_config, but none of the layers' weights is quantised")
        for wanted in dict.fromkeys(wanted for wanted, _ in held):
            if dequantized := held.count((wanted, DENSE)):
                label, total = wanted.label, sum(each == wanted for each, _ in held)
                reason = f"this device has no {label} kernels"
                if self._can_hold(wanted):
                    reason = f"their shapes do not suit the {label} kernels, or they are stacked with other weights"
                log.warning(
                    "%d of %d %s weights are dequantised, and save no memory: %s", dequantized, total, label, reason
                )
        if self._offload.num_bytes + self._offload.room:
            log.info("%.2f GiB of the weights are in host memory", self._offload.num_bytes / 2**30)

    def _choose_format(self, codecs: list[QuantizedCodec | None], rows: list[Side], inputs: Side) -> WeightFormat:
        """Returns the format that the stacked modules' codecs have in common if it can be used, and else dense."""
        formats = {codec.format if codec else DENSE for codec in set(codecs)}
        wanted = common_format(formats)
        bounds = [bound for side in rows for run in side.runs for bound in (run.start, run.stop)]
        # A slice must not cut through the weights that share a scale or a word.
        unit = math.lcm(*(each.column_step for each in formats if isinstance(each, Packed)))
        is_aligned = inputs.first % unit == 0 and (inputs.held % unit == 0 or inputs.runs[0].stop == inputs.size)
        suits = is_aligned and wanted.suits(bounds, inputs.held) and wanted.suits(bounds, inputs.first)
        return wanted if self._can_hold(wanted) and suits else DENSE

    def _can_hold(self, wanted: WeightFormat) -> bool:
        device = self._arena.device
        return wanted.runs_on(device) and (holds_packed(device) or not isinstance(wanted, Packed))
