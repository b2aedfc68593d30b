"""Runs a mixture-of-experts layer, from its norm to the residual sum. The routing never leaves the device."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from monoserve_kernels.experts.grouped_matmul import grouped_matmul
from monoserve_kernels.experts.lora import adapt_experts
from monoserve_kernels.experts.matvec import expert_matvec, suits_expert_matvec
from monoserve_kernels.experts.routing import Routing, combine, route
from monoserve_kernels.operation import Operation
from monoserve_kernels.products.activation import activate
from monoserve_kernels.products.project import normalize, project, project_adapted
from monoserve_kernels.products.projection import Projection, Scratch


class Experts(NamedTuple):
    router: Projection  # has the same norm as `up`
    up: Projection  # gated
    down: Projection
    renormalize: bool  # whether the routing weights of a token's experts are scaled to add up to one


class ExpertScratch(NamedTuple):
    routing: Routing
    logits: Tensor  # [tokens, experts]
    between: Tensor  # [pairs, inner size]
    results: Tensor  # [pairs, hidden size]
    gate_up: Tensor  # [pairs, 2 * inner size]; unused if there are no adapters and the format `fuses_gate`


def _launch(
    x: Tensor, experts: Experts, own: ExpertScratch, scratch: Scratch, live: Tensor | None, slots: Tensor | None
) -> None:
    count = x.shape[0]
    if slots is None and suits_expert_matvec(count, own.routing.chosen.shape[1], experts.up):
        project(x, experts.router, logits := own.logits[:count], scratch)
        route(logits, live, experts.renormalize, False, own.routing)
        expert_matvec(x, experts.up, experts.down, own.routing, own.between, x)
    else:
        _grouped(x, experts, own, scratch, live, slots)


def _grouped(
    x: Tensor, experts: Experts, own: ExpertScratch, scratch: Scratch, live: Tensor | None, slots: Tensor | None
) -> None:
    """Adds the layer's result to `x`, except in the padding from row `live` on. `slots` is as in `project_adapted`."""
    (router, up, down, renormalize), routing, count = experts, own.routing, x.shape[0]
    assert up.gate
    pairs = count * routing.chosen.shape[1]
    gate_up, between, results = own.gate_up[:pairs], own.between[:pairs], own.results[:pairs]
    normed = normalize(x, router, scratch)
    project_adapted(normed, router._replace(norm=None), logits := own.logits[:count], scratch, slots)
    route(logits, live, renormalize, True, routing)

    def apply(inputs: Tensor, projection: Projection, out: Tensor) -> None:
        grouped_matmul(out, projection.weight.format.expert_inputs(inputs, projection, scratch), projection, routing)
        if slots is not None and projection.adapters:
            adapt_experts(inputs, projection.adapters, slots, routing, out)

    if slots is None and up.weight.format.fuses_gate:
        apply(normed, up, between)
        apply(between, down, results)
    else:
        apply(normed, up._replace(norm=None, gate=None), gate_up)
        if slots is None and down.weight.format.quantizes_inputs(pairs, down):
            apply(gate_up, down._replace(input_gate=up.gate), results)
        else:
            activate(gate_up, up.gate, between)
            apply(between, down, results)
    combine(results, routing, x)


mix_experts = Operation(_launch, _grouped)
