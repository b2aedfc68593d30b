"""Builds the drafter that --speculative-config asks for, in the stages in which the runner takes its memory."""

import logging
import math
from dataclasses import replace

import torch

from monoserve.core.capacity import Capacity
from monoserve.core.errors import StartupError
from monoserve.core.speculation import SpeculativeConfig
from monoserve.device.memory import Arena
from monoserve.device.offload import Offload
from monoserve.device.streams import Stream
from monoserve.models.config import ModelConfig
from monoserve.models.cost import CostModel
from monoserve.models.decoder import Decoder
from monoserve.models.draft_source import DraftSource
from monoserve.models.eagle import EagleHead
from monoserve.models.matching import match_stored
from monoserve.models.names import EMBEDDING
from monoserve.models.quantization import choose_quantization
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
    """For prompt lookup, which has no model. The others build on it."""

    taps: tuple[int, ...] = ()  # the target's layers that the drafter reads
    cost: CostModel | None = None
    max_length: int | None = None
    catches_up = False

    def __init__(self, speculation: SpeculativeConfig) -> None:
        self.speculation = speculation
        self.depth = speculation.num_speculative_tokens or _USUAL_DEPTH

    def lay_out(self, block: BlockLayout) -> BlockLayout:
        return block

    def declare(self, target: Decoder, arena: Arena, is_dummy: bool) -> None:
        """Takes memory for the weights."""

    def build(self, step: Step, capacity: Capacity, arena: Arena) -> Drafter:
        return LookupDrafter(step.state, capacity, self.speculation.lookup_sizes)

    def take_pool(self, budget: Budget, num_blocks: int) -> None:
        pass

    def fill(self, stream: Stream) -> None:
        """Gives the weights their values."""

    def traits(self, runner: Runner, cost: CostModel, offloaded_bytes: int) -> DrafterTraits:
        """What the scheduler must know."""
        step, length = runner.step, self.max_length or runner.capacity.max_model_len
        pace = Pace(Rates.of(runner.device), cost, self.cost, offloaded_bytes) if self.speculation.adaptive else None
        usual = min(reach.work.narrow_tokens for reach in step.context.reaches.values())
        fast = (max(step.narrow_tokens - 1, 1), usual - 1) if runner.device.type == "cuda" else (self.depth, self.depth)
        return DrafterTraits(length, self.catches_up, pace, fast)

    def refill(self, stream: Stream) -> None:
        """After a sleep that dropped them. The server's answers do not depend on them, so it wakes in any case."""
        try:
            self.fill(stream)
        except StartupError as error:
            log.warning("Drafts will be of no use until a restart, since their model could not be reloaded: %s", error)


class _WithModel(DrafterLoader):
    _passes: Passes

    def __init__(self, speculation: SpeculativeConfig, source: DraftSource) -> None:
        super().__init__(speculation)
        self._source, self._config, self.max_length = source, source.config, source.max_length

    def declare(self, target: Decoder, arena: Arena, is_dummy: bool) -> None:
        config, dtype = self._config, target.embedding.dtype
        index = {} if is_dummy else self._source.index()
        index, self._ids = self._source.split_vocabulary(index, len(target.embedding))
        quantization = choose_quantization(config.quantization, self.speculation.quantization)
        self._weights = Weights(config, arena, Offload(arena.device, 0), dtype, quantization)
        self._declare_model(target, has_embedding=EMBEDDING in index)
        self._is_fp8 = any(weight.scales is not None for weight in self._weights.by_name.values())
        self.cost = CostModel(config, dtype.itemsize, 1 if self._is_fp8 else dtype.itemsize)
        try:
            self._places = None if is_dummy else match_stored(self._weights, index, whole=True)
        except StartupError as error:
            raise StartupError(f"{self.speculation.model} cannot draft: {error}") from None

    def fill(self, stream: Stream) -> None:
        if self._places is None:
            stream.run(lambda: self._weights.randomize(1)).synchronize()
        else:
            read_into([(stored, self._weights.by_name[name]) for name, stored in self._places.items()], stream)

    def _declare_model(self, target: Decoder, has_embedding: bool) -> None:
        raise NotImplementedError

    def _make_passes(self, step: Step, capacity: Capacity, tokens: int, lag: int, arena: Arena) -> None:
        length = min(capacity.max_model_len, self._source.max_length)
        own = replace(capacity, max_model_len=length, max_num_batched_tokens=tokens, max_depth=0)
        self._passes = Passes(step, self._config, own, self._is_fp8, self._ids, lag, arena)


class _ForDraftModel(_WithModel):
    catches_up = True

    def lay_out(self, block: BlockLayout) -> BlockLayout:
        config = self._config
        _check_fp8_kv(config, block.dtype)
        self._block = BlockLayout.of(config, block.size, block.dtype)
        return block._replace(further_bytes=self._block.num_bytes, rows=max(block.rows, self._block.rows))

    def build(self, step: Step, capacity: Capacity, arena: Arena) -> Drafter:
        self._make_passes(step, capacity, max(capacity.max_catch_up, capacity.max_num_seqs), 0, arena)
        return ModelDrafter(step, self._model, self._passes, capacity)

    def take_pool(self, budget: Budget, num_blocks: int) -> None:
        self._passes.context.pool = budget.new_arena().empty((num_blocks, *self._block.shape), self._block.dtype)

    def _declare_model(self, target: Decoder, has_embedding: bool) -> None:
        self._model = Decoder(self._config, self._weights)


class _ForEagle(_WithModel):
    def __init__(self, speculation: SpeculativeConfig, source: DraftSource) -> None:
        super().__init__(speculation, source)
        assert source.eagle
        self._eagle, self.taps = source.eagle, source.eagle.target_layers
        self.depth = speculation.num_speculative_tokens or min(source.eagle.depth or _USUAL_DEPTH, 32)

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
        self._passes.context.first_layer = self._first_layer
        return EagleDrafter(step, self._head, self._passes, capacity, self._source.max_length, arena)

    def _declare_model(self, target: Decoder, has_embedding: bool) -> None:
        self._head = EagleHead(self._eagle, self._weights, target.embedding, has_embedding)


def choose_loader(speculation: SpeculativeConfig, source: DraftSource | None) -> DrafterLoader:
    if not source:
        return DrafterLoader(speculation)
    return (_ForEagle if source.eagle else _ForDraftModel)(speculation, source)


def _check_fp8_kv(config: ModelConfig, dtype: torch.dtype) -> None:
    if config.head_size * dtype.itemsize % 16:
        raise StartupError(
            f"FP8 KV needs heads whose size is a multiple of 16, and the drafter's is {config.head_size}"
        )
