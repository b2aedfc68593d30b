"""A linear layer, with what can be fused before and after it."""

from typing import NamedTuple

from torch import Tensor


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Projection(NamedTuple):
    weight: Tensor  # [outputs, inputs]; if gated, twice the outputs, the gate's first
    bias: Tensor | None = None
    norm: Norm | None = None  # RMS norm of the inputs
    gated: bool = False  # the result is silu(gate) * up
    added: bool = False  # the result is added to what the output holds


class Scratch(NamedTuple):
    """For what is not fused."""

    normed: Tensor  # [tokens, inputs]
    gate_up: Tensor  # [any number, 2 * outputs]: further tokens take further rounds
