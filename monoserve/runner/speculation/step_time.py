"""Estimates how long a step takes with drafts and without, from the shapes of the models.

Only the ratios matter. Timing real steps would make the drafts, and so the rounding of 16-bit types, depend on chance.
"""

import math
from typing import NamedTuple

import torch

from monoserve.device.peaks import peak_rates
from monoserve.models.cost import CostModel
from monoserve.scheduler.speculation.depth import StepShape

_BUS_RATE = 50e9  # bytes a second, for offloaded weights


class Rates(NamedTuple):
    flops: float  # FLOPs and bytes are per second
    bytes: float
    layer_s: float  # the time of one layer's launches
    several: float  # the factor on the time to read the weights, once a step has more than one token

    @classmethod
    def of(cls, device: torch.device) -> "Rates":
        if device.type == "cpu":
            return cls(55e9, 15e9, 400e-6, 1.9)  # as on two cores
        flops, bandwidth = peak_rates(device)
        return cls(0.75 * (flops or 200 * bandwidth), 0.93 * bandwidth, 9e-6, 1.1)


class StepTimeModel:
    def __init__(self, rates: Rates, target: CostModel, drafter: CostModel | None, offloaded_bytes: int = 0) -> None:
        self._rates, self._target, self._drafter = rates, target, drafter
        self._bus_s = offloaded_bytes / _BUS_RATE

    def __call__(self, shape: StepShape) -> float:
        """Returns the step's seconds, less the arithmetic of its prefill tokens, which costs the same in any step."""
        verified = shape.rows + shape.members * shape.depth
        seconds = self._bus_s + self._pass(self._target, verified + shape.prefill_tokens, verified, shape.context)
        seconds -= self._target.of_step(shape.prefill_tokens, 0, 0, 0).flops / self._rates.flops
        if drafter := self._drafter:
            context = shape.context * shape.members // shape.rows
            seconds += shape.depth * self._pass(drafter, shape.members, shape.members, context)
            seconds += drafter.of_step(round(shape.lag), 0, 0, 0).flops / self._rates.flops
        return seconds

    def _pass(self, model: CostModel, tokens: int, logits: int, context: int) -> float:
        rates, cost = self._rates, model.of_step(tokens, logits, 0, 0)
        reading = cost.read_bytes / rates.bytes * (rates.several if tokens > 1 else 1)
        products = math.hypot(reading, cost.flops / rates.flops)  # they overlap, but not wholly
        return model.num_layers * rates.layer_s + products + context * model.kv_bytes / rates.bytes
