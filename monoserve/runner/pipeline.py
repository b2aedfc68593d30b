"""Passes each step through the stages of a pipeline. Nothing here waits for the device.

Activations go *onward* on the transfer stream, from each rank to the one with its place in the next stage. The last
stage sends the step's *outcome* back to all earlier ones on the copy stream. A stage *adopts* an outcome, and so learns
the new tokens, only when a step needs them. Until then it goes on with other sequences.

Whatever is queued here waits only for calls that rank 0 has made already, so no kernel ever waits for a host.
"""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from monoserve.core.capacity import Capacity
from monoserve.core.plan import Plan
from monoserve.device.collectives import Mesh
from monoserve.device.memory import Arena
from monoserve.device.streams import Event, Streams
from monoserve.observe.labels import label
from monoserve.runner.model_runner import ModelRunner
from monoserve_kernels.operation import ceil_div

_ALIGNMENT = 16  # bytes


@dataclass(slots=True)
class Parcel:
    """Tensors in one run of memory, which one call can send."""

    data: Tensor
    tensors: list[Tensor]  # where they lie on this rank, while the step has the compute stream
    used: Event | None = None  # the last work on `data`

    def pack(self) -> None:
        for packed, tensor in self._pairs():
            packed.copy_(tensor)

    def unpack(self) -> None:
        for packed, tensor in self._pairs():
            tensor.copy_(packed)

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        places = zip(_offsets(self.tensors), self.tensors, strict=False)
        return [(self.data[at : at + each.nbytes].view(each.dtype).view(each.shape), each) for at, each in places]


def _offsets(tensors: list[Tensor]) -> list[int]:
    return list(itertools.accumulate((ceil_div(each.nbytes, _ALIGNMENT) * _ALIGNMENT for each in tensors), initial=0))


class _Ring:
    """Memory for a few parcels, which take it in turn."""

    def __init__(self, count: int, largest: list[Tensor], arena: Arena) -> None:
        self._memory = itertools.cycle([arena.empty((_offsets(largest)[-1],), torch.uint8) for _ in range(count)])
        self._parcels: deque[Parcel] = deque(maxlen=count)

    def take(self, tensors: list[Tensor]) -> Parcel:
        """The new parcel's `used` is that of the one whose memory it gets."""
        used = self._parcels[0].used if len(self._parcels) == self._parcels.maxlen else None
        self._parcels.append(Parcel(next(self._memory)[: _offsets(tensors)[-1]], tensors, used))
        return self._parcels[-1]


class Pipeline:
    def __init__(self, model: ModelRunner, mesh: Mesh, streams: Streams, capacity: Capacity, arena: Arena) -> None:
        self._model, self._share, self._mesh, self._streams = model, model.share, mesh, streams
        share, layers, tokens, rows = model.share, model.layers, capacity.max_num_batched_tokens, capacity.max_num_seqs
        # A step starts only when the head of the step `pp` before it is queued, so no more parcels are ever in use.
        self._inbox = _Ring(share.pp * (not share.is_first), self._carried(layers.start, tokens, rows, True), arena)
        self._outbox = _Ring(2 * (not share.is_last), self._carried(layers.stop, tokens, rows, True), arena)
        self._outcomes = _Ring(share.pp, self._outcome(tokens, rows), arena)
        self._unadopted: deque[tuple[Plan, Parcel]] = deque()

    def forget(self) -> None:
        """The rows and the parcels' memory have been dropped."""
        self._unadopted.clear()

    def receive(self, plan: Plan) -> Parcel:
        parcel = self._inbox.take(self._carried_of(plan, self._model.layers.start))
        work = partial(self._mesh.onward.receive, parcel.data, self._share.stage - 1)
        parcel.used = self._streams.transfer.run(_labelled("transfer: receive", work), parcel.used)
        return parcel

    def unpack(self, parcel: Parcel) -> None:
        parcel.used = self._streams.compute.run(parcel.unpack, parcel.used)

    def send(self, plan: Plan) -> Parcel:
        """Sends what the forward pass has left. Returns the parcel for the step's outcome."""
        parcel, outcome = self._outbox.take(self._carried_of(plan, self._model.layers.stop)), self._outcome_of(plan)
        outcome.used = self._streams.compute.run(parcel.pack, parcel.used)
        work = partial(self._mesh.onward.send, parcel.data, self._share.stage + 1)
        parcel.used = self._streams.transfer.run(_labelled("transfer: send", work), outcome.used)
        self._unadopted.append((plan, outcome))
        return outcome

    def pack_outcome(self, plan: Plan) -> Parcel:
        outcome = self._outcome_of(plan)
        outcome.used = self._streams.compute.run(outcome.pack)
        return outcome

    def return_outcome(self, outcome: Parcel, results: list[Tensor]) -> None:
        """Sends or receives an outcome, and then the results that rank 0 is to download."""

        def work() -> None:
            for tensor in (outcome.data, *(results if self._share.index == 0 else ())):
                self._mesh.back.broadcast(tensor, self._share.pp - 1)

        outcome.used = self._streams.copy.run(_labelled("copy: outcome", work), outcome.used)

    def adopt(self, lag: int, adopt: Callable[[Plan], None]) -> None:
        """Adopts all outcomes but the last `lag`. `adopt` runs on the compute stream, once one has been unpacked."""
        while len(self._unadopted) > lag:
            plan, outcome = self._unadopted.popleft()
            self.unpack(outcome)
            self._streams.compute.run(partial(adopt, plan))

    def count_after(self, plan: Plan) -> int:
        """Returns how many outcomes that are still to be adopted come after this plan's, which is the oldest."""
        return sum(each is not plan for each, _ in self._unadopted)

    def _carried_of(self, plan: Plan, layer: int) -> list[Tensor]:
        has_taps = bool(plan.capture or self._model.drafter_layers)
        return self._carried(layer, sum(plan.num_tokens), plan.drafting.members, has_taps)

    def _carried(self, layer: int, tokens: int, drafting: int, has_taps: bool) -> list[Tensor]:
        """Returns all that the layers from `layer` on need of those before."""
        context = self._model.context
        tensors = [context.residual[:tokens], *([self._model.tails[:drafting]] if drafting else ())]
        if has_taps and self._share.index == 0:
            tensors += [tap[:tokens] for index, tap in context.taps.items() if index < layer]
        return tensors if context.layer_inputs is None else [*tensors, context.layer_inputs[layer:, :tokens]]

    def _outcome_of(self, plan: Plan) -> Parcel:
        return self._outcomes.take(self._outcome(sum(plan.num_tokens), len(plan.rows)))

    def _outcome(self, tokens: int, rows: int) -> list[Tensor]:
        """An EAGLE head on rank 0 also needs the hidden states, and the batch, which later steps have overwritten."""
        model, context = self._model, self._model.context
        if not model.drafter_layers or self._share.index:
            return [model.tails[:rows]]
        states = [context.taps.get(layer, context.residual)[:tokens] for layer in model.drafter_layers]
        return [model.tails[:rows], model.state.whole_batch, *states]


def _labelled(name: str, work: Callable[[], None]) -> Callable[[], None]:
    def run() -> None:
        with label(name):
            work()

    return run
