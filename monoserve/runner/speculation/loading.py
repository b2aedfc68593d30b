"""Builds the drafter that --speculative-config asks for, in the stages in which the runner takes its memory."""

import logging
import math
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

import torch

from monoserve.core.capacity import Capacity
from monoserve.core.errors import StartupError
from monoserve.core.settings import SourceSettings
from monoserve.core.speculation import MAX_DEPTH, SpeculativeConfig
from monoserve.device.memory import Arena
from monoserve.device.offload import Offload
from monoserve.device.streams import Stream
from monoserve.models.config import ModelConfig
from monoserve.models.cost import CostModel
from monoserve.models.decoder import Decoder
from monoserve.models.draft_source import DraftSource, find_draft_source
from monoserve.models.eagle import EagleHead
from monoserve.models.matching import match_stored
from monoserve.models.quantization import choose_quantization
from monoserve.models.registry import build_model
from monoserve.models.shards import read_into
from monoserve.models.weights import Weights
from monoserve.runner.budget import BlockLayout, Budget
from monoserve.runner.runner import Runner
from monoserve.runner.speculation.draft_model import ModelDrafter
from monoserve.runner.speculation.drafter import Drafter, LookupDrafter
from monoserve.runner.speculation.eagle import EagleDrafter
from monoserve.runner.speculation.pace import Pace, Rates
from monoserve.runner.speculation.passes import Passes
from monoserve.runner.step import Step
from monoserve.scheduler.speculation import DrafterTraits

log = logging.getLogger(__name__)

_USUAL_DEPTH = 4


class DrafterLoader:
    """For a server that makes no drafts. The methods come in the order in which they are called."""

    depth = 0
    taps: tuple[int, ...] = ()  # the target's layers that the drafter reads

    def lay_out(self, block: BlockLayout) -> BlockLayout:
        return block

    def declare(self, target: Decoder, arena: Arena, kv_dtype: torch.dtype, is_dummy: bool) -> None:
        """Takes memory for the weights."""

    def build(self, step: Step, capacity: Capacity, arena: Arena) -> Drafter | None:
        return None

    def take_pool(self, budget: Budget, num_blocks: int) -> None:
        pass

    def fill(self, stream: Stream) -> None:
        """Gives the weights their values."""

    def traits(self, runner: Runner, cost: CostModel, offloaded_bytes: int) -> DrafterTraits | None:
        """What the scheduler must know."""
        return None

    def refill(self, stream: Stream) -> None:
        """After a sleep that dropped the weights. No answer depends on them, so the server wakes in any case."""
        try:
            self.fill(stream)
        except (StartupError, torch.OutOfMemoryError) as error:
            log.warning("Drafts will be of no use, since their model could not be reloaded: %s", error)


class _Speculating(DrafterLoader):
    _cost: CostModel | None = None
    _catches_up = False

    def __init__(self, speculation: SpeculativeConfig) -> None:
        self._speculation, self._max_length = speculation, speculation.max_model_len
        self.depth = speculation.num_speculative_tokens or _USUAL_DEPTH

    def traits(self, runner: Runner, cost: CostModel, offloaded_bytes: int) -> DrafterTraits:
        step, length = runner.step, self._max_length or runner.capacity.max_model_len
        pace = Pace(Rates.of(runner.device), cost, self._cost, offloaded_bytes) if self._speculation.adaptive else None
        usual = min(reach.work.narrow_tokens for reach in step.context.kv.groups.values())
        fast = (max(step.narrow_tokens - 1, 1), usual - 1) if runner.device.type == "cuda" else (self.depth, self.depth)
        log.info("Drafting up to %d tokens a step, with %s", self.depth, self._speculation.model or "ngram")
        return DrafterTraits(length, self._catches_up, pace, fast)


class _ForLookup(_Speculating):
    def build(self, step: Step, capacity: Capacity, arena: Arena) -> Drafter:
        return LookupDrafter(step.state, capacity, self._speculation.lookup_sizes)


class _WithModel(_Speculating, ABC):
    _passes: Passes

    def __init__(self, speculation: SpeculativeConfig, source: DraftSource) -> None:
        super().__init__(speculation)
        self._source, self._config, self._max_length = source, source.config, source.max_length

    def declare(self, target: Decoder, arena: Arena, kv_dtype: torch.dtype, is_dummy: bool) -> None:
        config, dtype = self._config, target.embedding.dtype
        self._ids = self._source.read_ids(len(target.embedding), is_dummy)
        quantization = choose_quantization(config.quantization, self._speculation.quantization)
        self._weights = Weights(config, arena, Offload(arena.device, 0), dtype, quantization, kv_dtype)
        self._declare_model(target, is_dummy)
        self._cost = CostModel(config, dtype.itemsize, self._weights.bytes_per_weight)
        self._is_dummy = is_dummy

    def fill(self, stream: Stream) -> None:
        if self._is_dummy:
            stream.run(lambda: self._weights.randomize(1)).synchronize()
            return
        try:
            places = match_stored(self._weights, shards := self._source.index_weights(), whole=True)
            kv_scales = self._weights.kv_scales.read(shards)
        except StartupError as error:
            raise StartupError(f"{self._speculation.model} cannot draft: {error}") from None
        read_into([(stored, self._weights.by_name[name]) for name, stored in places.items()], stream)
        stream.run(lambda: self._weights.kv_scales.fill(kv_scales, keep_others=False)).synchronize()

    @abstractmethod
    def _declare_model(self, target: Decoder, is_dummy: bool) -> None: ...

    def _make_passes(self, step: Step, capacity: Capacity, tokens: int, shift: int, arena: Arena) -> None:
        length = min(capacity.max_model_len, self._source.max_length)
        own = replace(capacity, max_model_len=length, max_num_batched_tokens=tokens, max_depth=0)
        self._passes = Passes(step, self._config, own, self._weights.formats, self._ids, shift, arena)


class _ForDraftModel(_WithModel):
    _catches_up = True

    def lay_out(self, block: BlockLayout) -> BlockLayout:
        config = self._config
        _check_fp8_kv(config, block.dtype)
        self._block = BlockLayout.of(config, block.size, block.dtype)
        return block._replace(further_bytes=self._block.num_bytes, rows=max(block.rows, self._block.rows))

    def build(self, step: Step, capacity: Capacity, arena: Arena) -> Drafter:
        self._make_passes(step, capacity, max(capacity.max_catch_up, capacity.max_num_seqs), 0, arena)
        return ModelDrafter(step, self._model, self._passes, capacity)

    def take_pool(self, budget: Budget, num_blocks: int) -> None:
        self._passes.context.kv.pool = budget.new_arena().empty((num_blocks, *self._block.shape), self._block.dtype)

    def _declare_model(self, target: Decoder, is_dummy: bool) -> None:
        self._model = build_model(self._config, self._weights)


class _ForEagle(_WithModel):
    def __init__(self, speculation: SpeculativeConfig, source: DraftSource) -> None:
        super().__init__(speculation, source)
        assert source.eagle
        self._eagle, self.taps = source.eagle, source.eagle.target_layers
        self.depth = speculation.num_speculative_tokens or min(source.eagle.depth or _USUAL_DEPTH, MAX_DEPTH)

    def lay_out(self, block: BlockLayout) -> BlockLayout:
        """A block gains layers until the head's fit in, and it is a whole number of layers of either shape."""
        config, (layers, _, heads, _, head_size) = self._config, block.shape
        _check_fp8_kv(config, block.dtype)
        theirs, own = heads * head_size, config.num_kv_heads * config.head_size
        self._first_layer, unit = -(-layers * theirs // own), math.lcm(theirs, own)
        total = -(-(self._first_layer + config.num_layers) * own // unit) * unit
        rows = 2 * block.size * total // min(head_size, config.head_size)
        return block._replace(shape=(total // theirs, *block.shape[1:]), rows=rows)

    def build(self, step: Step, capacity: Capacity, arena: Arena) -> Drafter:
        self._make_passes(step, capacity, capacity.max_num_batched_tokens, 1, arena)
        self._passes.context.kv.first_layer = self._first_layer
        return EagleDrafter(step, self._head, self._passes, capacity, self._source.max_length, arena)

    def _declare_model(self, target: Decoder, is_dummy: bool) -> None:
        has_embedding = not is_dummy and self._source.has_embedding
        self._head = EagleHead(self._eagle, self._weights, target.embedding, has_embedding)


def choose_loader(
    speculation: SpeculativeConfig | None, settings: SourceSettings, target: ModelConfig, text_folder: Path
) -> DrafterLoader:
    if not speculation:
        return DrafterLoader()
    if speculation.method == "ngram":
        return _ForLookup(speculation)
    source = find_draft_source(speculation, settings, target, text_folder)
    return (_ForEagle if source.eagle else _ForDraftModel)(speculation, source)


def _check_fp8_kv(config: ModelConfig, dtype: torch.dtype) -> None:
    if config.head_size * dtype.itemsize % 16:
        raise StartupError(
            f"FP8 KV needs heads whose size is a multiple of 16, and the drafter's is {config.head_size}"
        )
