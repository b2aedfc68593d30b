"""The served model with its buffers, which are all allocated here, once. Nothing here waits for the device."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from monoserve.core.capacity import Capacity
from monoserve.core.plan import Plan
from monoserve.core.settings import AdapterSettings
from monoserve.device.collectives import Mesh
from monoserve.device.memory import Arena
from monoserve.models.across import Turns
from monoserve.models.adapters import AdapterLayout
from monoserve.models.config import ModelConfig
from monoserve.models.context import Context
from monoserve.models.decoder import Decoder
from monoserve.models.kv_cache import RecurrentGroup
from monoserve.models.share import Share
from monoserve.models.weights import Weights
from monoserve.runner import buffers
from monoserve.runner.cache_layout import PoolLayout
from monoserve.runner.image_inputs import ImageRows
from monoserve.runner.kv_buffers import allocate_kv, allocate_work, initialize_kv
from monoserve.runner.state import DeviceState
from monoserve_kernels.copy_rows import copy_rows
from monoserve_kernels.delta_net.work import DeltaWork
from monoserve_kernels.tails import advance_rows, read_tails, tail_width, write_tails
from monoserve_kernels.vision.pages import ImagePages


class ResidentAdapters:
    """Tracks what the device's adapter slots hold, and which rows use one. The scheduler assigns the slots."""

    def __init__(self) -> None:
        self._digests: dict[int, bytes] = {}  # by slot, once the steps in flight have landed
        self._rows: set[int] = set()

    def admit(self, plan: Plan, packed: Mapping[bytes, Tensor]) -> tuple[dict[int, Tensor], bool]:
        """Returns what must be copied to which slot before this step, and whether any member has an adapter.

        Call it for every plan, in order.
        """
        copies = {}
        for arrival in plan.arrivals:
            if not (digest := arrival.adapter_digest):
                self._rows.discard(arrival.row)
                continue
            self._rows.add(arrival.row)
            if self._digests.get(arrival.adapter_slot) != digest:
                self._digests[arrival.adapter_slot], copies[arrival.adapter_slot] = digest, packed[digest]
        return copies, bool(self._rows) and not self._rows.isdisjoint(plan.rows)


class ModelRunner:
    def __init__(
        self,
        model: Decoder,
        weights: Weights,
        config: ModelConfig,
        pool: PoolLayout,
        capacity: Capacity,
        hidden_layers: tuple[int, ...],
        drafter_layers: tuple[int, ...],
        adapters: AdapterSettings,
        arena: Arena,
        share: Share,
        mesh: Mesh,
    ) -> None:
        """The states of `hidden_layers` go to the host, and those of `drafter_layers` stay for an EAGLE head."""
        dtype = weights.dtype
        self.num_layers, self.dtype, self.hidden_layers = config.num_layers, dtype, hidden_layers
        self.drafter_layers, self.share, self.layers = drafter_layers, share, share.layers(config.num_layers)
        self._model, self._mesh, config = model, mesh, share.narrow(config)
        images = None
        if (vision := config.vision) and (policy := capacity.fixed):
            self._image_layout = policy.tokens_per_page, vision.tower.outputs
            has_axes = any(spec.rope.mrope_section for spec in config.attention)
            images = ImageRows(policy.tokens_per_page * share.is_first, vision.tower.token_grid if has_axes else None)
        self.state = state = DeviceState(capacity, config.vocab_size, arena, images)
        self.tails = arena.empty((capacity.max_num_seqs, tail_width(capacity.max_depth)), torch.int32)
        shape = (capacity.max_num_batched_tokens, len(hidden_layers), config.hidden_size)
        # A second copy of the taps, so that it can leave for the host while the next step fills those.
        self.hidden = arena.empty(shape, dtype) if hidden_layers and not share.index else None
        self.adapter_layout = layout = (
            AdapterLayout(model.linears, adapters.max_lora_rank) if adapters.enable_lora else None
        )
        self.adapter_weights = arena.empty((adapters.max_loras, layout.size) if layout else (1, 1), dtype)
        self.adapter_slots = ResidentAdapters()
        self.variants = (False, True) if layout else (False,)  # of each graph: without adapters, and with them
        if layout:
            layout.attach(self.adapter_weights)
        uses = buffers.Uses(
            dtype,
            formats=weights.formats,
            adapter_rank=layout.rank if layout else 0,
            taps=tuple(layer for layer in sorted({*hidden_layers, *drafter_layers}) if layer < config.num_layers),
            stage=mesh.stage if share.tp > 1 else None,
            share=share,
        )
        kv = allocate_kv(pool.served, capacity, dtype, state.batch, state.table, arena, state.shared, state.images)
        if share.dcp > 1:
            heads, size = max(spec.heads for spec in config.attention), max(spec.head_size for spec in config.attention)
            kv.turns = Turns.allocate(mesh.turns, capacity.max_num_batched_tokens, heads, size, dtype, arena)
        if pool.states:
            members, tokens = capacity.max_num_seqs, capacity.max_num_batched_tokens
            work = DeltaWork.allocate(arena.empty, pool.states.shape, max_members=members, max_tokens=tokens)
            drafts = self.state.drafts if capacity.max_depth else None
            kv.recurrent = RecurrentGroup(pool.states, self.state.recurrent, drafts, work)
        # The logits and the scores are the head's. They lie on memory that the layers have finished with.
        self.context, self.logits, self.scores = buffers.allocate(config, capacity, uses, kv, arena)
        # A member with draft tokens is bound by reading its KV, like any that decodes, so it gets narrow tiles.
        place, most_tokens = pool.served[0], capacity.max_depth + 1
        self._narrow_groups = {
            spec: group._replace(work=allocate_work(spec, capacity, dtype, place, arena, most_tokens))
            for spec, group in (kv.groups.items() if capacity.max_depth else ())
        }
        self.narrow_tokens = min((group.work.narrow_tokens for group in self._narrow_groups.values()), default=0)

    def initialize(self) -> None:
        """Leaves an empty batch, which can be run and captured without touching any request or page."""
        self.state.clear()
        self.tails.fill_(-1)
        # Padding may name any slot, and a slot that held NaN would spoil its neighbours in a tile.
        self.adapter_weights.zero_()
        self.adapter_slots = ResidentAdapters()
        buffers.initialize(self.context)
        initialize_kv(self.context.kv)

    @contextmanager
    def abridged(self) -> Iterator[None]:
        """Inside, a pass launches the same kernels on the same buffers, but for far fewer layers and alone."""
        whole = self._model, self.context
        self._model = self._model.abridged()
        taps = dict(enumerate(self.context.taps.values(), self.layers.start))  # at layers that it has
        self.context = replace(self.context, taps=taps)
        try:
            with self._mesh.muted():
                yield
        finally:
            self._model, self.context = whole

    def forward(self, num_tokens: int, decoding: bool, adapted: bool = False) -> None:
        takes_images = self.state.images and self.share.is_first and not decoding
        context = replace(self.context, image_pages=self.image_pages) if takes_images else self.context
        self._forward(num_tokens, context, decoding, adapted)

    def image_pages(self) -> ImagePages:
        return ImagePages(self.context.kv.pool.view(self.dtype), *self._image_layout)

    def forward_narrow(self, num_tokens: int, adapted: bool = False) -> None:
        """Runs the forward pass for members of at most `narrow_tokens` tokens."""
        context = replace(self.context, kv=replace(self.context.kv, groups=self._narrow_groups))
        self._forward(num_tokens, context, False, adapted)

    def _forward(self, num_tokens: int, context: Context, decoding: bool, adapted: bool) -> None:
        self._model.forward(context.kv.gather(num_tokens), context, decoding, adapted)
        if not self.share.samples:
            advance_rows(self.state.batch.rows, self.state.batch, self.state.table)

    def share_tails(self, members: int) -> None:
        """Gives the whole stage the tokens that its first rank has sampled or drafted, in their rows and in `tails`."""
        tails, state = self.tails[:members], self.state
        if self.share.index == 0:
            read_tails(tails, state.batch, state.table)
        self._mesh.stage.broadcast(tails, 0)
        if self.share.index:
            write_tails(tails, state.table)

    def adopt_tails(self, members: int) -> None:
        """Writes tails that have come from another stage into their rows."""
        write_tails(self.tails[:members], self.state.table)

    def compute_logits(self, places: Tensor, live: Tensor | None, adapted: bool) -> Tensor:
        """Finishes the pass for the tokens at these places of the batch."""
        return self._model.logits(places, live, self.context, adapted, into=self.logits)

    def finish_all(self, num_tokens: int, adapted: bool = False) -> None:
        """Finishes the last layer for all tokens. This follows the head, so that it changes no sampled token."""
        self._model.finish_all(num_tokens, self.context, adapted)

    def collect(self, num_tokens: int) -> None:
        """Fills `hidden`. The last layer's states need `finish_all` first."""
        assert self.hidden is not None
        context = self.context
        for index, layer in enumerate(self.hidden_layers):
            copy_rows(self.hidden[:num_tokens, index], context.taps.get(layer, context.residual)[:num_tokens])
