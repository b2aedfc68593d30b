"""The product of FP8 inputs and an FP8 weight."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.fp8 import exact_weight
from monoserve_kernels.operation import Operation
from monoserve_kernels.products import tiles
from monoserve_kernels.products.matmul import matmul
from monoserve_kernels.products.projection import Projection
from monoserve_kernels.products.quantize import Quantized


def _launch(out: Tensor, x: Quantized, projection: Projection, spare: Tensor) -> None:
    if tile := tiles.choose_for_fp8(x.tokens, projection, out.dtype):
        matmul(x.values, projection, out, tile, x.scales)
        return
    assert projection.scales is not None
    operands = x.values, projection.weight.T, x.scales.T, projection.scales.T
    if len(x.values) > x.tokens:  # rare, since all but the largest graph have sizes that need no padding
        product = torch._scaled_mm(*operands, out_dtype=out.dtype)[: x.tokens]
    else:
        product = torch._scaled_mm(*operands, out_dtype=out.dtype, out=spare[: x.tokens] if projection.added else out)
    _finish(product, projection, out)


def _twin(out: Tensor, x: Quantized, projection: Projection, spare: Tensor) -> None:
    """The projection has no gate, and its norm has been applied. If it is added, `spare` is as wide as `out`."""
    assert projection.scales is not None
    _finish(x.exact() @ exact_weight(projection.weight, projection.scales).T, projection, out)


def _finish(product: Tensor, projection: Projection, out: Tensor) -> None:
    if projection.bias is not None:
        product += projection.bias
    if product is not out:
        (out.add_ if projection.added else out.copy_)(product)


scaled_matmul = Operation(_launch, _twin)
