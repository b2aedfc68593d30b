"""Applies a `Projection` with the kernel that `tiles` chooses, or else with cuBLAS between two small kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels import tiles
from monoserve_kernels.activation import gated_silu
from monoserve_kernels.matmul import matmul
from monoserve_kernels.matvec import matvec
from monoserve_kernels.norm import rms_norm
from monoserve_kernels.operation import Operation
from monoserve_kernels.projection import Projection, Scratch


def _launch(x: Tensor, projection: Projection, out: Tensor, scratch: Scratch) -> None:
    pieces = tiles.choose(len(x), projection)
    if isinstance(pieces, tiles.Slab):
        matvec(x, projection, out, pieces)
    elif pieces:
        matmul(_normalize(x, projection, scratch), projection, out, pieces)
    else:
        _unfused(x, projection, out, scratch)


def _normalize(x: Tensor, projection: Projection, scratch: Scratch) -> Tensor:
    if projection.norm is None:
        return x
    rms_norm(x, projection.norm, normed := scratch.normed[: len(x)])
    return normed


def _unfused(x: Tensor, projection: Projection, out: Tensor, scratch: Scratch) -> None:
    """`x` is [tokens, inputs] and `out` [tokens, outputs]. A projection is not both gated and added."""
    x = _normalize(x, projection, scratch)
    if not projection.gated:
        _linear(x, projection, out)
        return
    for first in range(0, len(x), len(scratch.gate_up)):
        part = slice(first, first + len(scratch.gate_up))
        _linear(x[part], projection, gate_up := scratch.gate_up[: len(x) - first])
        gated_silu(gate_up, out[part])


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


project = Operation(_launch, _unfused)
