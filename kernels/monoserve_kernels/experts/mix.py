"""Runs a mixture-of-experts layer, from its norm to the residual sum. The routing never leaves the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from monoserve_kernels.experts.grouped_matmul import grouped_matmul
from monoserve_kernels.experts.lora import adapt_experts
from monoserve_kernels.experts.matvec import expert_matvec, suits_expert_matvec
from monoserve_kernels.experts.routing import Weighing, combine, route, weigh_pairs
from monoserve_kernels.operation import Operation
from monoserve_kernels.pairs import Routing
from monoserve_kernels.products.activation import activate
from monoserve_kernels.products.project import normalize, project, project_adapted
from monoserve_kernels.products.projection import Projection, Scratch


class Experts(NamedTuple):
    router: Projection
    up: Projection  # gated. Its norm may be the router's, which is then computed once
    down: Projection  # if it is added, so is the experts' weighted sum
    weighing: Weighing

    @property
    def holds_all(self) -> bool:
        """False if other ranks hold some of the experts. Their part of the sum is then left out."""
        return self.up.weight.shape[0] == self.router.weight.shape[0]


class ExpertScratch(NamedTuple):
    routing: Routing
    logits: Tensor  # [tokens, experts]
    between: Tensor  # [pairs, inner size]
    results: Tensor  # [pairs, hidden size]
    gate_up: Tensor  # [pairs, 2 * inner size]; unused if there are no adapters and the format `fuses_gate`


def _launch(
    x: Tensor,
    experts: Experts,
    own: ExpertScratch,
    scratch: Scratch,
    live: Tensor | None,
    slots: Tensor | None,
    out: Tensor,
    beside: Callable[[], None] = lambda: None,
) -> None:
    count, top_k = x.shape[0], own.routing.chosen.shape[1]
    on_inputs = experts.weighing.on_inputs
    if slots is None and experts.holds_all and suits_expert_matvec(x, top_k, experts.up, experts.down, on_inputs):
        project(x, experts.router, logits := own.logits[:count], scratch)
        route(logits, live, experts.weighing, False, own.routing)
        beside()  # that block's weights can load while `route` runs, and the experts' cannot
        expert_matvec(x, experts.up, experts.down, own.routing, own.between, out, on_inputs)
    else:
        _grouped(x, experts, own, scratch, live, slots, out, beside)


def _grouped(
    x: Tensor,
    experts: Experts,
    own: ExpertScratch,
    scratch: Scratch,
    live: Tensor | None,
    slots: Tensor | None,
    out: Tensor,
    beside: Callable[[], None] = lambda: None,
) -> None:
    """Writes or adds the layer's result to `out`, except in the padding from row `live` on.

    `out` may be `x` or `scratch.normed`, since only the last kernel writes it. `slots` is as in `project_adapted`.
    `beside` runs another block that reads `x`. It may use `scratch`, but not `own`.
    """
    beside()
    (router, up, down, weighing), routing, count = experts, own.routing, x.shape[0]
    assert up.gate and not (weighing.on_inputs and up.bias is not None)
    pairs = count * routing.chosen.shape[1]
    gate_up, between, results = own.gate_up[:pairs], own.between[:pairs], own.results[:pairs]
    normed = normalize(x, router, scratch)
    project_adapted(normed, router._replace(norm=None), logits := own.logits[:count], scratch, slots)
    route(logits, live, weighing, True, routing)
    if up.norm is not router.norm:
        normed = normalize(x, up, scratch)

    def apply(inputs: Tensor, projection: Projection, into: Tensor) -> None:
        grouped_matmul(into, projection.weight.format.expert_inputs(inputs, projection, scratch), projection, routing)
        if slots is not None and projection.adapters:
            adapt_experts(inputs, projection.adapters, slots, routing, into)

    if slots is None and up.weight.format.fuses_gate:
        if weighing.on_inputs:
            weigh_pairs(normed, routing, results)  # which is free until the down projection
        apply(results if weighing.on_inputs else normed, up, between)
        apply(between, down, results)
    else:
        apply(normed, up._replace(norm=None, gate=None), gate_up)
        if weighing.on_inputs:  # after the product, since quantised inputs have room for tokens and not for pairs
            weigh_pairs(gate_up, routing, gate_up)
        if slots is None and down.weight.format.quantizes_inputs(pairs, down):
            apply(gate_up, down._replace(input_gate=up.gate), results)
        else:
            activate(gate_up, up.gate, between)
            apply(between, down, results)
    combine(results, routing, out, down.added, experts.holds_all, not weighing.on_inputs)


mix_experts = Operation(_launch, _grouped)
