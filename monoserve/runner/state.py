"""The request table and a step's inputs on the device, and the changes to them that a plan calls for.

They are all views of one int32 buffer, so any change is a list of addresses and values, which one kernel applies.
"""

import itertools
import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import astuple
from torch import Tensor

from monoserve.core.cache import Recurrent
from monoserve.core.capacity import MAX_VERIFIED, Capacity
from monoserve.core.plan import MAX_ARRIVING_TOKENS, NO_DRAFTS, Arrival, Drafting, Plan, SharedRun
from monoserve.core.sampling import MAX_BAD_TOKENS, MAX_BIASES, MAX_STOP_TOKENS
from monoserve.device.memory import Arena, host_empty
from monoserve.runner.image_inputs import ImageRows
from monoserve_kernels.delta_net.layout import DeltaRows
from monoserve_kernels.state import (
    FLOAT_FIELDS,
    MASKED,
    PENALIZED,
    Batch,
    Drafts,
    ImageInputs,
    RequestTable,
    SharedPrefixes,
)

# Members are sampled this many at a time, which bounds the memory for logits. A step's verified tokens are one slice.
SLICE = MAX_VERIFIED
_GREEDY_BELOW = 1e-5  # a smaller temperature is greedy in effect, and dividing by it could overflow
_VERIFIED_FIELDS = ("size", "rows", "lengths", "last")


class Staging:
    """One step's writes to the device state, in pinned host memory. No address may be written twice in a step."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self._device = device
        self._count = 0
        longest = capacity.max_model_len + 2 * capacity.max_num_batched_tokens
        self.shown_drafts = host_empty((capacity.max_verified,), torch.int32, device)  # the one thing that is read back
        self._allocate(MAX_ARRIVING_TOKENS + 2 * longest + 32 * capacity.max_sampled)

    def __len__(self) -> int:
        return self._count

    def clear(self) -> None:
        self._count = 0

    def write_one(self, address: int, value: int) -> None:
        at = self._reserve(1)
        self._address_array[at], self._value_array[at] = address, value

    def write(self, address: int, values: Sequence[int]) -> None:
        if (count := len(values)) == 1:  # numpy's slices take several times as long
            self.write_one(address, values[0])
        elif count:
            at = self._reserve(count)
            self._address_array[at : at + count] = np.arange(address, address + count)
            self._value_array[at : at + count] = values

    def write_each(self, addresses: Sequence[int], values: Sequence[int]) -> None:
        at = self._reserve(len(values))
        self._address_array[at : self._count], self._value_array[at : self._count] = addresses, values

    def writes(self) -> tuple[Tensor, Tensor]:
        return self._addresses[: self._count], self._values[: self._count]

    def _reserve(self, count: int) -> int:
        at = self._count
        self._count += count
        if self._count > len(self._value_array):  # rare: many arrivals with long lists of biases or with allowed tokens
            addresses, values = self._address_array[:at], self._value_array[:at]
            self._allocate(2 * self._count)
            self._address_array[:at], self._value_array[:at] = addresses, values
        return at

    def _allocate(self, size: int) -> None:
        self._addresses = host_empty((size,), torch.int64, self._device)
        self._values = host_empty((size,), torch.int32, self._device)
        self._address_array, self._value_array = self._addresses.numpy(), self._values.numpy()


class DeviceState:
    def __init__(self, capacity: Capacity, vocab_size: int, arena: Arena, images: ImageRows | None = None) -> None:
        rows, tokens, tables = capacity.max_num_seqs, capacity.max_num_batched_tokens, len(capacity.policies)
        self._max_blocks = _aligned(-(-capacity.max_model_len // capacity.block_size))
        self._has_drafter = bool(capacity.max_depth)
        shapes: dict[str, tuple[int, ...]] = {f"table.{name}": (rows,) for name in RequestTable._fields}
        shapes |= {f"batch.{name}": (rows,) for name in Batch._fields}
        shapes |= {
            "table.tokens": (rows, capacity.max_model_len + 1),  # scoring a full context still samples, to no use
            "table.pages": (tables, rows, self._max_blocks),
            "table.bias_tokens": (rows, MAX_BIASES),
            "table.bias_values": (rows, MAX_BIASES),
            "table.stop_tokens": (rows, 2 * MAX_STOP_TOKENS),
            "table.allowed": (rows, -(-vocab_size // 32)),
            "table.bad_tokens": (rows, MAX_BAD_TOKENS),
            "batch.size": (1,),
            "batch.live": (1,),
            "batch.starts": (rows + 1,),
            "batch.kv_indices": (tables, _aligned(tokens)),
            "slice_sizes": (-(-rows // SLICE), _aligned(1)),
        }
        shapes |= dict.fromkeys(["drafts.members", "drafts.depth", "verified.size", "catch_up.size"], (1,))
        shapes |= {f"verified.{name}": (capacity.max_verified,) for name in _VERIFIED_FIELDS[1:]}
        shapes |= {"catch_up.rows": (rows,), "catch_up.starts": (rows + 1,), "drafter_computed": (rows,)}
        shapes |= {"shared.size": (1,), "shared.runs": (rows, 4), "shared.blocks": (rows,)}
        shapes |= {"counting": (max(tokens, rows) + 1,)}
        shapes |= dict.fromkeys(["batch.tokens", "batch.positions", "batch.adapter_slots"], (tokens,))
        shapes |= {"scored": (3, tokens), "scored_slice": (3, SLICE), "scored_size": (1,)}
        self._policy = policy = capacity.recurrent or Recurrent(snapshot_pages=0, log_pages=0)
        shapes |= {
            "recurrent.checkpoint_pages": (rows, policy.snapshot_pages),
            "recurrent.log_pages": (rows, policy.log_pages),
            "recurrent.snapshot_pages": (rows, policy.snapshot_pages),
            "recurrent.checkpoint_at": (rows,),
            "recurrent.snapshot_at": (rows,),
            "restores": (rows * policy.snapshot_pages, 2),
        }
        if images:
            shapes |= {"images.size": (1,), "images.shifts": (rows,), "images.given": (5, _aligned(tokens))}
        starts = list(itertools.accumulate((_aligned(math.prod(shape)) for shape in shapes.values()), initial=0))
        self.buffer = arena.empty((starts[-1],), torch.int32)
        self._starts = dict(zip(shapes, starts, strict=False))
        self._widths = {name: math.prod(shape[1:]) for name, shape in shapes.items()}
        self._columns = {name: self._starts[f"table.{name}"] for name in RequestTable._fields}

        def view(name: str) -> Tensor:
            part = self.buffer.narrow(0, self._starts[name], math.prod(shapes[name])).view(shapes[name])
            return part.view(torch.float32) if name.removeprefix("table.") in FLOAT_FIELDS else part

        self.table = RequestTable(*(view(f"table.{name}") for name in RequestTable._fields))
        self.batch = Batch(*(view(f"batch.{name}") for name in Batch._fields))
        self.whole_batch = self.buffer[self._starts[f"batch.{Batch._fields[0]}"] : self._starts["slice_sizes"]]
        self._keeps_batch = capacity.num_stages == 1  # in a pipeline, an earlier step's may be put back
        # For each token that gets prompt logprobs: its place in the batch, the next token, and how many alternatives.
        # A graph reads a copy of one slice of them.
        self.scored, self.scored_slice, self.scored_size = view("scored"), view("scored_slice"), view("scored_size")
        self._slice_sizes = view("slice_sizes")
        self.counting = view("counting")  # 0, 1, 2 and so on
        self.shared = SharedPrefixes(*(view(f"shared.{name}") for name in SharedPrefixes._fields))
        self.recurrent = DeltaRows(*(view(f"recurrent.{name}") for name in DeltaRows._fields))
        self.restores = view("restores")  # the pages of the snapshots that arrivals resume from, each with its target
        self.drafts = Drafts(view("drafts.members"), view("drafts.depth"))
        # In a step that drafts, each token that is verified is sampled as a member of this batch.
        verified = {name: view(f"verified.{name}") for name in _VERIFIED_FIELDS}
        self.verified = self.batch._replace(starts=self.counting, **verified)
        # A drafter's own `num_computed`, and the host's part of the batch with which a draft model catches up.
        self.drafter_computed = view("drafter_computed")
        self.catch_up = {name: view(f"catch_up.{name}") for name in ("size", "rows", "starts")}
        self.images, self._image_rows = None, images
        if images:
            given = view("images.given")
            self.images = ImageInputs(view("images.size"), view("images.shifts"), given[0], given[1], given[2:])
        # What the last plan left on the device.
        self._members: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
        self._drafting = NO_DRAFTS
        self._runs: tuple[SharedRun, ...] = ()
        self._masked: set[int] = set()  # rows
        self._is_penalized = [False] * rows
        self._has_images = False

    def clear(self) -> None:
        self.buffer.zero_()
        torch.arange(len(self.counting), out=self.counting)
        self._members, self._drafting, self._runs, self._masked = ((), ()), NO_DRAFTS, (), set()

    def slice_from(self, first: int) -> Batch:
        """Returns the SLICE members from `first` on, as a batch."""
        by_member = {name: getattr(self.batch, name)[first:] for name in ("rows", "starts", "lengths", "last")}
        return self.batch._replace(size=self._slice_sizes[first // SLICE, :1], **by_member)

    def stage(self, plan: Plan, starts: Sequence[int], masked: Sequence[int], staging: Staging) -> None:
        """Lists what the plan changes. `starts` has each member's first place in the batch, and then the total.

        `masked` has the members whose masks the host writes in this step.
        """
        staging.clear()
        if self._members != (plan.rows, plan.num_tokens) or not self._keeps_batch:
            self._members = (plan.rows, plan.num_tokens)
            staging.write_one(self._at("batch.size"), len(plan.rows))
            staging.write(self._at("batch.rows"), plan.rows)
            staging.write(self._at("batch.starts"), starts)
            for i, first in enumerate(range(0, len(self.batch.rows), SLICE)):
                staging.write_one(self._at("slice_sizes", i), min(max(len(plan.rows) - first, 0), SLICE))
        if self._drafting != plan.drafting:
            self._stage_drafting(plan.drafting, staging)
        if self._runs != plan.shared:
            self._stage_runs(plan.shared, staging)
        for arrival in plan.arrivals:
            self._stage_arrival(arrival, staging)
        if plan.arrivals or masked or self._masked:
            self._stage_flags(plan, {plan.rows[member] for member in masked}, staging)
        for new in plan.page_writes:
            staging.write(self._at("table.pages", new.table) + new.row * self._max_blocks + new.first_block, new.pages)
        if self._policy.snapshot_pages and (plan.arrivals or plan.snapshots):
            self._stage_states(plan, staging)
        if self._image_rows and (plan.arrivals or plan.image_chunks or self._has_images):
            self._stage_images(self._image_rows, plan, starts, staging)
        done = 0
        for span in plan.prompt_spans:
            first, count = starts[span.member] + span.offset, len(span.targets)
            staging.write(self._at("scored", 0) + done, np.arange(first, first + count).data)
            staging.write(self._at("scored", 1) + done, span.targets)
            staging.write(self._at("scored", 2) + done, np.full(count, span.num_logprobs).data)
            done += count

    def _stage_flags(self, plan: Plan, masked: set[int], staging: Staging) -> None:
        for row in (masked ^ self._masked).union([arrival.row for arrival in plan.arrivals]):
            flags = PENALIZED * self._is_penalized[row] + MASKED * (row in masked)
            staging.write_one(self._columns["adjusted"] + row, flags)
        self._masked = masked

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

    def _stage_runs(self, runs: tuple[SharedRun, ...], staging: Staging) -> None:
        self._runs, blocks = runs, np.zeros(len(self.shared.blocks), np.int32)
        for run in runs:
            blocks[run.first_member : run.end_member] = run.end_block
        staging.write_one(self._at("shared.size"), len(runs))
        staging.write(self._at("shared.runs"), [field for run in runs for field in astuple(run)])
        staging.write(self._at("shared.blocks"), blocks.data)

    def _stage_states(self, plan: Plan, staging: Staging) -> None:
        split, restores = self._policy.snapshot_pages, list[int]()
        for arrival in plan.arrivals:
            staging.write(self._at("recurrent.checkpoint_pages", arrival.row), arrival.state_pages[:split])
            staging.write(self._at("recurrent.log_pages", arrival.row), arrival.state_pages[split:])
            staging.write_one(self._at("recurrent.checkpoint_at", arrival.row), arrival.num_computed)
            restores += itertools.chain.from_iterable(zip(arrival.restores, arrival.state_pages, strict=False))
        staging.write(self._at("restores"), restores)
        positions = {arrival.row: 0 for arrival in plan.arrivals}  # the row's last owner may have left one unwritten
        for snapshot in plan.snapshots:
            staging.write(self._at("recurrent.snapshot_pages", snapshot.row), snapshot.pages)
            positions[snapshot.row] = snapshot.num_tokens
        staging.write_each([self._at("recurrent.snapshot_at", row) for row in positions], list(positions.values()))

    def _stage_images(self, rows: ImageRows, plan: Plan, starts: Sequence[int], staging: Staging) -> None:
        for arrival in plan.arrivals:
            staging.write_one(self._at("images.shifts", arrival.row), rows.arrive(arrival))
        if not (plan.image_chunks or self._has_images):
            return
        given, self._has_images = rows.of_step(plan, starts), bool(plan.image_chunks)
        staging.write_one(self._at("images.size"), given.shape[1])
        for index, values in enumerate(given):
            staging.write(self._at("images.given", index), values.data)

    def _stage_arrival(self, arrival: Arrival, staging: Staging) -> None:
        row, sampling = arrival.row, arrival.sampling
        allowed, bad_words = sampling.bans or (b"", ())
        is_penalized = self._is_penalized[row] = bool(
            sampling.penalties != (1, 0, 0) or sampling.logit_bias or sampling.banned_stops or sampling.bans
        )
        scalars = {
            "num_tokens": len(arrival.prompt) + len(arrival.output),
            "num_prompt": len(arrival.prompt),
            "num_computed": arrival.num_computed,
            "adapter_slot": arrival.adapter_slot,
            "temperature": sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "seed_low": sampling.seed % 2**32 - 2**31,
            "seed_high": sampling.seed // 2**32 - 2**31,
            "num_logprobs": -1 if sampling.num_logprobs is None else sampling.num_logprobs,
            "repetition_penalty": sampling.penalties[0],
            "frequency_penalty": sampling.penalties[1],
            "presence_penalty": sampling.penalties[2],
            "num_biases": len(sampling.logit_bias),
            "min_tokens": sampling.min_tokens,
            "num_stops": len(sampling.banned_stops),
            "has_allowed": bool(allowed),
            "num_bad_tokens": len(bad_words),
        }
        staging.write_each(
            [self._columns[name] + row for name in scalars],
            [_bits(value) if name in FLOAT_FIELDS else int(value) for name, value in scalars.items()],
        )
        # Only penalties and drafters read the tokens that have KV already.
        first = 0 if is_penalized or self._has_drafter else arrival.num_computed
        staging.write(self._at("table.tokens", row) + first, arrival.prompt[first:])
        staging.write(self._at("table.tokens", row) + len(arrival.prompt), arrival.output)
        if is_penalized:
            staging.write(self._at("table.stop_tokens", row), sampling.banned_stops)
            staging.write(self._at("table.bias_tokens", row), list(sampling.logit_bias))
            staging.write(self._at("table.bias_values", row), list(map(_bits, sampling.logit_bias.values())))
            staging.write(self._at("table.allowed", row), memoryview(allowed).cast("i"))
            staging.write(self._at("table.bad_tokens", row), bad_words)

    def _at(self, name: str, index: int = 0) -> int:
        return self._starts[name] + index * self._widths[name]


def _aligned(count: int) -> int:
    """Rounds up to 16 bytes. Triton compiles a kernel anew for a pointer that is not so aligned."""
    return -(-count // 4) * 4


def _bits(value: float) -> int:
    """Returns the bits of the nearest float32, as an int32."""
    return int.from_bytes(struct.pack("<f", value), "little", signed=True)
