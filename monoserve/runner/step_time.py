"""Estimates how long a step takes, from the shapes of the models and the device's peak rates.

The scheduler sizes prefill chunks and drafts by this. Timing real steps would make those, and so the rounding of 16-bit
types, depend on chance.
"""

import math
from typing import NamedTuple

import torch

from monoserve.device.memory import GIB
from monoserve.device.peaks import peak_rates
from monoserve.models.cost import CostModel
from monoserve.scheduler.step_times import StepShape

_BUS_RATE = 50e9  # bytes a second, for offloaded weights
_COLLECTIVES_S = 20e-6  # a guess at the latency of a layer's two sums over ranks
_ATTENTION_SPEED = 0.75  # of attention's arithmetic, beside that of a matrix product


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
    """The scheduler's `StepTimes`."""

    def __init__(
        self,
        rates: Rates,
        target: CostModel,
        drafter: CostModel | None = None,
        offloaded_gib: float = 0,
        tp: int = 1,
        pp: int = 1,
    ) -> None:
        """`rates` are one device's. With several stages, a step's time is that for which it keeps one of them busy."""
        self._target, self._drafter, self._drafter_rates = target, drafter, rates
        layer_s = (rates.layer_s + _COLLECTIVES_S * (tp > 1)) / pp
        self._rates = rates = Rates(rates.flops * tp * pp, rates.bytes * tp * pp, layer_s, rates.several)
        self._bus_s = offloaded_gib * GIB / _BUS_RATE
        token = target.of_step(1, 0, 0, 0)
        self._token_s = token.flops / rates.flops + 2 * token.write_bytes / rates.bytes  # each is read back

    def of_step(self, shape: StepShape) -> float:
        verified, length = shape.rows + shape.members * shape.depth, shape.context // shape.rows
        seconds = self._bus_s + self._products(self._target, verified + shape.prefill_tokens, verified)
        seconds += shape.rows * self._attention(self._target, length, 1)
        seconds -= self._target.of_step(shape.prefill_tokens, 0, 0, 0).flops / self._rates.flops
        if drafter := self._drafter:
            attention_s = shape.members * self._attention(drafter, length, 1)
            seconds += shape.depth * (self._products(drafter, shape.members, shape.members) + attention_s)
            seconds += drafter.of_step(round(shape.lag), 0, 0, 0).flops / self._drafter_rates.flops
        return seconds

    def of_chunk(self, start: int, count: int) -> float:
        return count * self._token_s + self._attention(self._target, start, count)

    def _products(self, model: CostModel, tokens: int, logits: int) -> float:
        rates, cost = self._rates_of(model), model.of_step(tokens, logits, 0, 0)
        reading = cost.read_bytes / rates.bytes * (rates.several if tokens > 1 else 1)
        return model.num_layers * rates.layer_s + math.hypot(reading, cost.flops / rates.flops)  # they overlap in part

    def _attention(self, model: CostModel, start: int, count: int) -> float:
        flops, read_bytes = model.of_attention(start, count)
        rates = self._rates_of(model)
        return max(flops / (_ATTENTION_SPEED * rates.flops), read_bytes / rates.bytes)

    def _rates_of(self, model: CostModel) -> Rates:
        return self._rates if model is self._target else self._drafter_rates
