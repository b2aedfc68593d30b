"""Applies projections in any weight format, with or without adapters. The weight's format chooses the kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.operation import Operation
from monoserve_kernels.products.activation import activate
from monoserve_kernels.products.lora import expand, shrink
from monoserve_kernels.products.norm import rms_norm
from monoserve_kernels.products.projection import Projection, Scratch


def _launch(x: Tensor, projection: Projection, out: Tensor, scratch: Scratch) -> None:
    projection.weight.format.project(x, projection, out, scratch)


def _twin(x: Tensor, projection: Projection, out: Tensor, scratch: Scratch) -> None:
    """Projects `x`, which is [tokens, inputs], into `out`, which is [tokens, outputs]."""
    weight = projection.weight
    if weight.format.quantizes_inputs(len(x), projection):  # the rounding of the inputs is part of the specification
        weight.format.project(x, projection, out, scratch)
    else:
        project_unfused(x, projection, weight.dequantize().to(x.dtype), out, scratch)


project = Operation(_launch, _twin)


def project_adapted(x: Tensor, projection: Projection, out: Tensor, scratch: Scratch, slots: Tensor | None) -> None:
    """Applies a projection and each token's adapter. `slots` has each token's slot or -1, or is None for no adapter."""
    if slots is None or projection.adapters is None:
        project(x, projection, out, scratch)
        return
    assert scratch.shrunk is not None and scratch.partial is not None
    x, width = normalize(x, projection, scratch), projection.adapters.a.shape[1]
    shrunk = scratch.shrunk[: len(x) * width].view(-1, width)
    product = scratch.gate_up[: len(x)] if projection.gate else out
    shrink(x, projection.adapters, slots, scratch.partial, shrunk)
    project(x, projection._replace(norm=None, gate=None), product, scratch)
    if projection.gate and len(projection.adapters.parts) == 1:  # `expand` fuses the gate only across two parts
        expand(shrunk, projection.adapters, slots, product, None, product)
        activate(product, projection.gate, out)
    else:
        expand(shrunk, projection.adapters, slots, product, projection.gate, out)


def feed_forward(
    x: Tensor, up: Projection, down: Projection, between: Tensor, out: Tensor, scratch: Scratch, slots: Tensor | None
) -> None:
    """Runs a gated MLP: `up` into `between`, and then `down` into `out`.

    If `down` quantises its inputs, the kernel that does so applies the gate too, which saves a launch.
    """
    if slots is None and down.weight.format.quantizes_inputs(count := x.shape[0], down):
        project(x, up._replace(gate=None), gate_up := scratch.gate_up[:count], scratch)
        project(gate_up, down._replace(input_gate=up.gate), out, scratch)
    else:
        project_adapted(x, up, between, scratch, slots)
        project_adapted(between, down, out, scratch, slots)


def normalize(x: Tensor, projection: Projection, scratch: Scratch) -> Tensor:
    """Returns the inputs after the projection's norm, if it has one."""
    if projection.norm is None:
        return x
    rms_norm(x, projection.norm, normed := scratch.normed[: x.shape[0]])
    return normed


def project_unfused(x: Tensor, projection: Projection, weight: Tensor, out: Tensor, scratch: Scratch) -> None:
    """Applies a projection as a norm, a BLAS product and an activation. `weight` is its matrix in the dtype of `x`."""
    x = normalize(x, projection, scratch)
    if not projection.gate:
        _linear(x, projection, weight, out)
        return
    for first in range(0, len(x), len(scratch.gate_up)):
        part = slice(first, first + len(scratch.gate_up))
        _linear(x[part], projection, weight, gate_up := scratch.gate_up[: len(x) - first])
        activate(gate_up, projection.gate, out[part])


def _linear(x: Tensor, projection: Projection, weight: Tensor, out: Tensor) -> None:
    bias = projection.bias
    if not x.is_cuda and len(x) <= 32 and out.shape[1] % 32 == 0:
        # A CPU's BLAS may run such a thin product on one thread, but it spreads a batch of products over all threads.
        strips = weight.view(-1, 32, x.shape[1])
        if len(x) < 8:
            product = torch.bmm(strips, x.T.expand(len(strips), -1, -1)).view(-1, len(x)).T
        else:
            product = torch.bmm(x.expand(len(strips), -1, -1), strips.mT).transpose(0, 1).flatten(1)
        (out.add_ if projection.added else out.copy_)(product if bias is None else product + bias)
    elif projection.added:
        out.addmm_(x, weight.T)
        if bias is not None:
            out += bias
    elif bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)
