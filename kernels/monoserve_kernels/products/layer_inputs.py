"""Makes each layer's own input from a second embedding of the token and a projection of the first."""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl
from monoserve_kernels.products.norm import gain_of, normalized
from monoserve_kernels.products.projection import Norm

_HALF_ROOT = 0.5**0.5


@jit()
def _blend_inputs(
    projected: Pointer,
    norm: Value,
    table: Pointer,
    tokens: Pointer,
    scale: Value,
    out: Pointer,
    places: Pointer,
    PADDING: tl.constexpr,
    HALF_ROOT: tl.constexpr,
    LAYERS: tl.constexpr,
    LAYER_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    release_next()
    row, layer, column = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < WIDTH
    gain = gain_of(tl.load(norm.weight + column, mask=inside, other=0.0), norm)
    wait_for_previous()
    token = tl.load(tokens + row).to(tl.int64)
    if places is not None:
        token = tl.where(tl.load(places + row) >= 0, PADDING, token)
    own = tl.load(table + (token * LAYERS + layer) * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    values = tl.load(projected + (row * LAYERS + layer) * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + norm.eps) * gain
    tl.store(out + layer * LAYER_STRIDE + row * WIDTH + column, (values + scale * own) * HALF_ROOT, mask=inside)


def _launch(
    projected: Tensor,
    norm: Norm,
    table: Tensor,
    tokens: Tensor,
    scale: float,
    out: Tensor,
    places: Tensor | None = None,
    padding: int = 0,
) -> None:
    layers, count, width = out.shape
    launch(
        _blend_inputs,
        (count, layers),
        projected=projected,
        norm=norm,
        table=table,
        tokens=tokens,
        scale=scale,
        out=out,
        places=places,
        PADDING=padding,
        HALF_ROOT=_HALF_ROOT,
        LAYERS=layers,
        LAYER_STRIDE=out.stride(0),
        WIDTH=width,
        BLOCK=power_of_2(width),
        num_warps=1,
    )


def _twin(
    projected: Tensor,
    norm: Norm,
    table: Tensor,
    tokens: Tensor,
    scale: float,
    out: Tensor,
    places: Tensor | None = None,
    padding: int = 0,
) -> None:
    """Writes (norm(projected) + scale * table[tokens]) / sqrt(2) to `out`. Each layer's part is normalised alone.

    projected: [tokens, layers * width]
    table: [vocabulary, layers * width]
    out: [layers, tokens, width]
    places: as in `ImageInputs`; the token of an image counts as the token `padding`
    """
    if places is not None:
        tokens = tokens.masked_fill(places[: len(tokens)] >= 0, padding)
    own, values = (each.float().unflatten(1, (len(out), -1)) for each in (table[tokens], projected))
    out.copy_(((normalized(values, *norm) + scale * own) * _HALF_ROOT).transpose(0, 1))


blend_inputs = Operation(_launch, _twin)
