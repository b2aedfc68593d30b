"""A linear layer, with what can be fused before and after it."""

from typing import Literal, NamedTuple

from torch import Tensor

Gate = Literal["silu", "gelu"]  # gelu in its tanh form


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    offset: float = 0.0  # added to the weight


class Adapters(NamedTuple):
    """A projection's LoRA matrices in every slot. For experts, a dimension for those follows the first."""

    a: Tensor  # [slots, parts * rank, inputs]
    b: Tensor  # [slots, the weight's rows, rank]
    parts: tuple[int, ...]  # the rows of each matrix that is stacked in the weight


class Projection(NamedTuple):
    """For experts, the weight and its scales have a first dimension for those, and there is no bias."""

    weight: Tensor  # [outputs, inputs]; with a gate, twice the outputs, the gate's first
    bias: Tensor | None = None
    norm: Norm | None = None  # RMS norm of the inputs
    gate: Gate | None = None  # the result is this of the first half, times the second
    added: bool = False  # the result is added to what the output holds
    scales: Tensor | None = None  # float32, of an FP8 weight: [its rows, 1], or one for each square of fp8.BLOCK
    adapters: Adapters | None = None

    @property
    def is_blocked(self) -> bool:
        return self.scales is not None and self.scales.shape[-2] != self.weight.shape[-2]


class Scratch(NamedTuple):
    """For what is not fused."""

    normed: Tensor  # [tokens, inputs]
    gate_up: Tensor  # [tokens, 2 * outputs]. With neither FP8 nor adapters, fewer rows will do: it goes in rounds
    quantized: Tensor | None = None  # flat, as are the rest; see `quantize.room`
    scales: Tensor | None = None
    shrunk: Tensor | None = None  # see `lora.room`
    partial: Tensor | None = None
