"""A mixture of experts, from its norm to the residual sum. The host never learns where a token went."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from monoserve_kernels.experts.grouped_matmul import grouped_matmul
from monoserve_kernels.experts.lora import adapt_experts
from monoserve_kernels.experts.matvec import expert_matvec
from monoserve_kernels.experts.routing import Routing, combine, route
from monoserve_kernels.operation import Operation
from monoserve_kernels.products import tiles
from monoserve_kernels.products.activation import activate
from monoserve_kernels.products.project import normalize, project, project_adapted
from monoserve_kernels.products.projection import Projection, Scratch
from monoserve_kernels.products.quantize import inputs_for


class Experts(NamedTuple):
    router: Projection  # it and `up` have the same norm
    up: Projection  # gated
    down: Projection
    renormalize: bool  # the shares of a token's experts add up to one


class ExpertScratch(NamedTuple):
    routing: Routing
    logits: Tensor  # [tokens, experts]
    between: Tensor  # [pairs, inner size]
    results: Tensor  # [pairs, hidden size]
    gate_up: Tensor  # [pairs, 2 * inner size]; unused, unless there is FP8 or an adapter


def _launch(
    x: Tensor, experts: Experts, own: ExpertScratch, scratch: Scratch, live: Tensor | None, slots: Tensor | None
) -> None:
    if slots is None and tiles.suits_expert_slabs(len(x), own.routing.chosen.shape[1], experts.up):
        project(x, experts.router, logits := own.logits[: len(x)], scratch)
        route(logits, live, experts.renormalize, False, own.routing)
        expert_matvec(x, experts.up, experts.down, own.routing, own.between, x)
    else:
        _grouped(x, experts, own, scratch, live, slots)


def _grouped(
    x: Tensor, experts: Experts, own: ExpertScratch, scratch: Scratch, live: Tensor | None, slots: Tensor | None
) -> None:
    """Adds the result to `x`, but for the padding from `live` on. `slots` is as for `project_adapted`."""
    (router, up, down, renormalize), routing = experts, own.routing
    assert up.gate
    pairs = len(x) * routing.chosen.shape[1]
    gate_up, between, results = own.gate_up[:pairs], own.between[:pairs], own.results[:pairs]
    normed = normalize(x, router, scratch)
    project_adapted(normed, router._replace(norm=None), logits := own.logits[: len(x)], scratch, slots)
    route(logits, live, renormalize, True, routing)

    def apply(inputs: Tensor, projection: Projection, out: Tensor) -> None:
        operand = inputs if projection.scales is None else inputs_for(projection, inputs, scratch)
        grouped_matmul(out, operand, projection, routing)
        if slots is not None and projection.adapters:
            adapt_experts(inputs, projection.adapters, slots, routing, out)

    if slots is None and up.scales is None:
        apply(normed, up, between)
        apply(between, down, results)
    else:
        apply(normed, up._replace(norm=None, gate=None), gate_up)
        if slots is None and down.scales is not None:
            grouped_matmul(results, inputs_for(down, gate_up, scratch, up.gate), down, routing)
        else:
            activate(gate_up, up.gate, between)
            apply(between, down, results)
    combine(results, routing, x)


mix_experts = Operation(_launch, _grouped)
