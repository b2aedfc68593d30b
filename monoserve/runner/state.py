"""The request table and a step's inputs, as views of one int32 buffer: any change is a list of addresses and values."""

import itertools
import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from monoserve.core.capacity import MAX_CHECKS, Capacity
from monoserve.core.plan import Arrival, Drafting, Plan
from monoserve.core.sampling import MAX_BIASES, MAX_STOP_TOKENS
from monoserve.device.memory import Arena
from monoserve.runner.host_buffers import Staging
from monoserve_kernels.state import FLOAT_FIELDS, MASKED, PENALIZED, Batch, Drafts, RequestTable

SLICE = MAX_CHECKS  # members sampled at a time, which bounds the memory for logits; a step's checks are one slice
_GREEDY_BELOW = 1e-5  # a smaller temperature is greedy in effect, and dividing by it could overflow
_CHECK_FIELDS = ("size", "rows", "lengths", "last")


class DeviceState:
    def __init__(self, capacity: Capacity, arena: Arena) -> None:
        rows, tokens = capacity.max_num_seqs, capacity.max_num_batched_tokens
        shapes: dict[str, tuple[int, ...]] = {f"table.{name}": (rows,) for name in RequestTable._fields}
        shapes |= {f"batch.{name}": (rows,) for name in Batch._fields}
        shapes |= {
            "table.tokens": (rows, capacity.max_model_len + 1),  # scoring a full context still samples, to no use
            "table.blocks": (rows, -(-capacity.max_model_len // capacity.block_size)),
            "table.bias_tokens": (rows, MAX_BIASES),
            "table.bias_values": (rows, MAX_BIASES),
            "table.stop_tokens": (rows, 2 * MAX_STOP_TOKENS),
            "batch.size": (1,),
            "batch.live": (1,),
            "batch.starts": (rows + 1,),
            "slice_sizes": (-(-rows // SLICE), 4),  # spread out, to be aligned
        }
        shapes |= dict.fromkeys(["drafts.members", "drafts.depth", "checks.size", "catch_up.size"], (1,))
        shapes |= {f"checks.{name}": (capacity.max_checks,) for name in _CHECK_FIELDS[1:]}
        shapes |= {"catch_up.rows": (rows,), "catch_up.starts": (rows + 1,), "drafter_computed": (rows,)}
        shapes |= {"counting": (max(tokens, rows) + 1,)}
        by_token = ["batch.tokens", "batch.positions", "batch.kv_indices", "batch.adapter_slots", "targets", "wanted"]
        shapes |= dict.fromkeys(by_token, (tokens,))
        sizes = [-(-math.prod(shape) // 4) * 4 for shape in shapes.values()]  # Triton likes 16-byte alignment
        starts = list(itertools.accumulate(sizes, initial=0))
        self.buffer = arena.empty((starts[-1],), torch.int32)
        self._starts = dict(zip(shapes, starts, strict=False))
        self._widths = {name: math.prod(shape[1:]) for name, shape in shapes.items()}
        self._columns = {name: self._starts[f"table.{name}"] for name in RequestTable._fields}

        def view(name: str) -> Tensor:
            part = self.buffer.narrow(0, self._starts[name], math.prod(shapes[name])).view(shapes[name])
            return part.view(torch.float32) if name.removeprefix("table.") in FLOAT_FIELDS else part

        self.table = RequestTable(*(view(f"table.{name}") for name in RequestTable._fields))
        self.batch = Batch(*(view(f"batch.{name}") for name in Batch._fields))
        # For prompt logprobs, at each token of the batch: the next token, and how many alternatives (-1: skip it).
        self.targets, self.wanted = view("targets"), view("wanted")
        self._slice_sizes = view("slice_sizes")
        self.counting = view("counting")  # 0, 1, 2 and so on
        self.drafts = Drafts(view("drafts.members"), view("drafts.depth"))
        checks = {name: view(f"checks.{name}") for name in _CHECK_FIELDS}
        self.checks = self.batch._replace(starts=self.counting, **checks)  # what a step that drafts samples
        # A drafter's own `num_computed`, and the host's part of the batch with which a draft model catches up.
        self.drafter_computed = view("drafter_computed")
        self.catch_up = {name: view(f"catch_up.{name}") for name in ("size", "rows", "starts")}
        # As the last plan left them.
        self._members: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
        self._drafting = Drafting()

    def clear(self) -> None:
        self.buffer.zero_()
        torch.arange(len(self.counting), out=self.counting)
        self._members, self._drafting = ((), ()), Drafting()

    def slice_from(self, first: int) -> Batch:
        """The SLICE members from there on, as a batch."""
        by_member = {name: getattr(self.batch, name)[first:] for name in ("rows", "starts", "lengths", "last")}
        return self.batch._replace(size=self._slice_sizes[first // SLICE, :1], **by_member)

    def stage(self, plan: Plan, starts: Sequence[int], staging: Staging) -> None:
        """Lists what the plan changes. `starts` has each member's first place in the batch, then the total."""
        staging.clear()
        if self._members != (plan.rows, plan.num_tokens):
            self._members = (plan.rows, plan.num_tokens)
            staging.write_one(self._at("batch.size"), len(plan.rows))
            staging.write(self._at("batch.rows"), plan.rows)
            staging.write(self._at("batch.starts"), starts)
            for i, first in enumerate(range(0, len(self.batch.rows), SLICE)):
                staging.write_one(self._at("slice_sizes", i), min(max(len(plan.rows) - first, 0), SLICE))
        if self._drafting != plan.drafting:
            self._stage_drafting(plan.drafting, staging)
        for arrival in plan.arrivals:
            self._stage_arrival(arrival, staging)
        for new in plan.new_blocks:
            staging.write_one(self._at("table.blocks", new.row) + new.index, new.block)
        if plan.prompt_spans:
            wanted = [-1] * starts[-1]
            for span in plan.prompt_spans:
                first = starts[span.member] + span.offset
                wanted[first : first + len(span.targets)] = [span.num_logprobs] * len(span.targets)
                staging.write(self._at("targets", first), span.targets)
            staging.write(self._at("wanted"), wanted)

    def _stage_drafting(self, drafting: Drafting, staging: Staging) -> None:
        self._drafting, catch_ups = drafting, drafting.catch_ups
        staging.write_one(self._at("drafts.members"), drafting.members)
        staging.write_one(self._at("drafts.depth"), drafting.depth)
        if catch_ups:
            starts = list(itertools.accumulate((each.count for each in catch_ups), initial=0))
            staging.write_one(self._at("catch_up.size"), len(catch_ups))
            staging.write(self._at("catch_up.rows"), [each.row for each in catch_ups])
            staging.write(self._at("catch_up.starts"), starts)
        for each in catch_ups:
            if each.start is not None:
                staging.write_one(self._at("drafter_computed", each.row), each.start)

    def _stage_arrival(self, arrival: Arrival, staging: Staging) -> None:
        row, request, params = arrival.row, arrival.request, arrival.request.params
        penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        # Under a grammar, the masks see to min_tokens.
        stops = sorted(request.stop_tokens) if params.min_tokens and not request.grammar else []
        is_penalized = bool(penalties != (1, 0, 0) or params.logit_bias or stops)
        scalars = {
            "num_tokens": len(request.prompt) + len(arrival.output),
            "num_prompt": len(request.prompt),
            "num_computed": arrival.num_computed,
            "adapter_slot": arrival.adapter_slot,
            "temperature": params.temperature if params.temperature >= _GREEDY_BELOW else 0,
            "top_k": min(max(params.top_k, 0), 2**31 - 1),
            "top_p": params.top_p,
            "min_p": params.min_p,
            "seed_low": request.seed % 2**32 - 2**31,
            "seed_high": request.seed // 2**32 - 2**31,
            "num_logprobs": -1 if params.logprobs is None else params.logprobs,
            "adjusted": PENALIZED * is_penalized + MASKED * bool(request.grammar),
            "repetition_penalty": params.repetition_penalty,
            "frequency_penalty": params.frequency_penalty,
            "presence_penalty": params.presence_penalty,
            "num_biases": len(params.logit_bias),
            "min_tokens": params.min_tokens,
            "num_stops": len(stops),
        }
        staging.write_each(
            [self._columns[name] + row for name in scalars],
            [_bits(value) if name in FLOAT_FIELDS else int(value) for name, value in scalars.items()],
        )
        staging.write(self._at("table.tokens", row), request.prompt)
        staging.write(self._at("table.tokens", row) + len(request.prompt), arrival.output)
        staging.write(self._at("table.blocks", row), arrival.blocks)
        if is_penalized:
            staging.write(self._at("table.stop_tokens", row), stops)
            staging.write(self._at("table.bias_tokens", row), list(params.logit_bias))
            staging.write(self._at("table.bias_values", row), list(map(_bits, params.logit_bias.values())))

    def _at(self, name: str, row: int = 0) -> int:
        return self._starts[name] + row * self._widths[name]


def _bits(value: float) -> int:
    """Of the nearest float32, as an int32."""
    return int.from_bytes(struct.pack("<f", value), "little", signed=True)
