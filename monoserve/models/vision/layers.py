"""The layers of a transformer encoder, for a batch whose sequences are packed into rows. They know nothing of images.

A layer allocates nothing, and treats each row alone except in attention. So rows of padding may hold anything.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from monoserve_kernels.vision.attention import attend_fully
from monoserve_kernels.vision.layer_norm import Affine, layer_norm
from monoserve_kernels.vision.rope import rotate_heads

Activation = Literal["gelu", "gelu_pytorch_tanh"]  # as transformers names the exact GELU and its approximation


class Store(Protocol):
    """What the layers need of `Weights`."""

    def declare(self, rows: Mapping[str, int], *columns: int) -> Tensor: ...


class Activations(NamedTuple):
    """Between two blocks, the hidden state is `residual` + `branch`, and `scratch` holds nothing."""

    residual: Tensor  # [rows, width]
    branch: Tensor  # [rows, width]: the last layer's output, which the next norm adds to the residual
    scratch: Tensor  # flat
    items: Tensor  # attention's list of work
    turns: Tensor  # [rows, 2, head size / 2]: rope's cosines and sines

    def take(self, *widths: int, rows: int = 0) -> list[Tensor]:
        """Cuts contiguous matrices of these widths from the scratch memory. By default they have all the rows."""
        rows = rows or len(self.residual)
        starts = itertools.accumulate(widths, initial=0)
        return [
            self.scratch[rows * start : rows * (start + width)].view(rows, width)
            for start, width in zip(starts, widths, strict=False)
        ]


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [inputs, outputs]: a view of the declared weight
    bias: Tensor | None = None
    activation: Activation | None = None

    @classmethod
    def declare(
        cls,
        weights: Store,
        outputs: Mapping[str, int],
        *inputs: int,
        bias: bool = True,
        activation: Activation | None = None,
    ) -> "Linear":
        """Stacks the named modules. A convolution whose stride is its size has several dimensions of inputs."""
        weight = weights.declare({f"{name}.weight": size for name, size in outputs.items()}, *inputs)
        biases = weights.declare({f"{name}.bias": size for name, size in outputs.items()}) if bias else None
        return cls(weight.flatten(1).T, biases, activation)

    @property
    def width(self) -> int:
        return self.weight.shape[1]

    def __call__(self, x: Tensor, out: Tensor) -> Tensor:
        if self.bias is None:
            torch.mm(x, self.weight, out=out)
        elif self.activation == "gelu_pytorch_tanh" and x.is_cuda and x.itemsize == 2:
            # cuBLASLt applies this GELU as it writes the product. On a CPU, the same call applies the exact one.
            return torch._addmm_activation(self.bias, x, self.weight, use_gelu=True, out=out)
        else:
            torch.addmm(self.bias, x, self.weight, out=out)
        if self.activation:
            torch.ops.aten.gelu_(out, approximate="none" if self.activation == "gelu" else "tanh")
        return out


class LayerNorm:
    def __init__(self, weights: Store, name: str, width: int, eps: float) -> None:
        self._norm = Affine(weights.declare({f"{name}.weight": width}), weights.declare({f"{name}.bias": width}), eps)

    def __call__(self, x: Tensor, out: Tensor, plus: Tensor | None = None, keeps_sum: bool = False) -> Tensor:
        """Normalises `x` + `plus`. A norm that is wider than they are takes several of their rows as one."""
        width = len(self._norm.weight)
        plus = None if plus is None else plus.view(-1, width)
        layer_norm(x.view(-1, width), self._norm, out.view(-1, width), plus, keeps_sum)
        return out


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    output: Linear
    heads: int
    rope_distance: int = 0  # between the two values of a rotated pair, or 0 for no rope

    @classmethod
    def declare(
        cls, weights: Store, name: str, output: str, width: int, heads: int, rope_distance: int = 0
    ) -> "Attention":
        """Declares the module `name`, which has q_proj, k_proj, v_proj and a last projection called `output`."""
        qkv = Linear.declare(weights, {f"{name}.{part}_proj": width for part in "qkv"}, width)
        return cls(qkv, Linear.declare(weights, {f"{name}.{output}": width}, width), heads, rope_distance)

    def __call__(self, x: Tensor, state: Activations) -> None:
        """Replaces `x` by the layer's output."""
        qkv = self.qkv(x, *state.take(self.qkv.width)).view(len(x), 3, self.heads, -1)
        if self.rope_distance:
            rotate_heads(qkv, state.turns, self.rope_distance)
        attend_fully(qkv, state.items, qkv.shape[3] ** -0.5)
        self.output(qkv[:, 0].flatten(1), x)


@dataclass(frozen=True)
class MLP:
    up: Linear
    down: Linear

    @classmethod
    def declare(cls, weights: Store, names: Sequence[str], width: int, inner: int, activation: Activation) -> "MLP":
        up = Linear.declare(weights, {names[0]: inner}, width, activation=activation)
        return cls(up, Linear.declare(weights, {names[1]: width}, inner))

    def __call__(self, x: Tensor, state: Activations) -> None:
        """Replaces `x` by the layer's output."""
        self.down(self.up(x, *state.take(self.up.width)), x)


@dataclass(frozen=True)
class Block:
    """x += attention(norm(x)), and then x += mlp(norm(x))."""

    attention_norm: LayerNorm
    attention: Attention
    mlp_norm: LayerNorm
    mlp: MLP

    def __call__(self, state: Activations) -> None:
        residual, branch = state.residual, state.branch
        self.attention(self.attention_norm(residual, branch, plus=branch, keeps_sum=True), state)
        self.mlp(self.mlp_norm(residual, branch, plus=branch, keeps_sum=True), state)
