"""Applies a `Projection` with the kernel that `tiles` chooses, or else with cuBLAS between two small kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.fp8 import exact_weight
from monoserve_kernels.operation import Operation
from monoserve_kernels.products import tiles
from monoserve_kernels.products.activation import activate
from monoserve_kernels.products.lora import expand, shrink
from monoserve_kernels.products.matmul import matmul
from monoserve_kernels.products.matvec import matvec
from monoserve_kernels.products.norm import rms_norm
from monoserve_kernels.products.projection import Projection, Scratch
from monoserve_kernels.products.quantize import inputs_for
from monoserve_kernels.products.scaled_matmul import scaled_matmul


def project_adapted(x: Tensor, projection: Projection, out: Tensor, scratch: Scratch, slots: Tensor | None) -> None:
    """`slots` has each token's adapter, or -1. Without it, this is `project`."""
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
    """A gated projection into `between`, then another. In FP8, the gate goes with quantising the second's inputs."""
    if slots is None and tiles.quantizes_inputs(len(x), down):
        project(x, up._replace(gate=None), gate_up := scratch.gate_up[: len(x)], scratch)
        scaled_matmul(out, inputs_for(down, gate_up, scratch, up.gate), down, scratch.normed)
    else:
        project_adapted(x, up, between, scratch, slots)
        project_adapted(between, down, out, scratch, slots)


def normalize(x: Tensor, projection: Projection, scratch: Scratch) -> Tensor:
    if projection.norm is None:
        return x
    rms_norm(x, projection.norm, normed := scratch.normed[: len(x)])
    return normed


def _launch(x: Tensor, projection: Projection, out: Tensor, scratch: Scratch) -> None:
    if tiles.quantizes_inputs(len(x), projection):
        _in_fp8(x, projection, out, scratch)
    elif isinstance(pieces := tiles.choose(len(x), projection), tiles.Slab):
        matvec(x, projection, out, pieces)
    elif pieces:
        matmul(normalize(x, projection, scratch), projection, out, pieces)
    else:
        _unfused(x, projection, out, scratch)


def _twin(x: Tensor, projection: Projection, out: Tensor, scratch: Scratch) -> None:
    """`x` is [tokens, inputs] and `out` [tokens, outputs]. A projection is not both gated and added."""
    if tiles.quantizes_inputs(len(x), projection):
        _in_fp8(x, projection, out, scratch)
    elif projection.scales is not None:
        weight = exact_weight(projection.weight, projection.scales).to(x.dtype)
        _unfused(x, projection._replace(weight=weight, scales=None), out, scratch)
    else:
        _unfused(x, projection, out, scratch)


def _in_fp8(x: Tensor, projection: Projection, out: Tensor, scratch: Scratch) -> None:
    product = scratch.gate_up[: len(x)] if projection.gate else out
    scaled_matmul(product, inputs_for(projection, x, scratch), projection._replace(gate=None), scratch.normed)
    if projection.gate:
        activate(product, projection.gate, out)


def _unfused(x: Tensor, projection: Projection, out: Tensor, scratch: Scratch) -> None:
    x = normalize(x, projection, scratch)
    if not projection.gate:
        _linear(x, projection, out)
        return
    for first in range(0, len(x), len(scratch.gate_up)):
        part = slice(first, first + len(scratch.gate_up))
        _linear(x[part], projection, gate_up := scratch.gate_up[: len(x) - first])
        activate(gate_up, projection.gate, out[part])


def _linear(x: Tensor, projection: Projection, out: Tensor) -> None:
    weight, bias = projection.weight.T, projection.bias
    if not x.is_cuda and len(x) <= 32 and out.shape[1] % 32 == 0:
        # A CPU's BLAS may leave so thin a product to one thread, but it shares out a batch of them.
        strips = projection.weight.view(-1, 32, x.shape[1])
        if len(x) < 8:
            product = torch.bmm(strips, x.T.expand(len(strips), -1, -1)).view(-1, len(x)).T
        else:
            product = torch.bmm(x.expand(len(strips), -1, -1), strips.mT).transpose(0, 1).flatten(1)
        (out.add_ if projection.added else out.copy_)(product if bias is None else product + bias)
    elif projection.added:
        out.addmm_(x, weight)
        if bias is not None:
            out += bias
    elif bias is None:
        torch.mm(x, weight, out=out)
    else:
        torch.addmm(bias, x, weight, out=out)


project = Operation(_launch, _twin)
