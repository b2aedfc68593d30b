"""Builds the drafter that --speculative-config asks for, in the stages in which start-up takes the device's memory."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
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
from monoserve.models.kv_cache import LayerPlace
from monoserve.models.layer_state import AttentionSpec
from monoserve.models.matching import match_stored
from monoserve.models.quantization import choose_quantization
from monoserve.models.registry import build_model
from monoserve.models.shards import read_into
from monoserve.models.weights import Weights
from monoserve.runner.model_runner import ModelRunner
from monoserve.runner.sampler import Sampler
from monoserve.runner.speculation.draft_model import ModelDrafter
from monoserve.runner.speculation.drafter import Drafter, LookupDrafter
from monoserve.runner.speculation.eagle import EagleDrafter
from monoserve.runner.speculation.passes import Passes
from monoserve.scheduler.speculation.drafts import DrafterTraits

log = logging.getLogger(__name__)

_USUAL_DEPTH = 4


class DrafterBuilder:
    """The stages of building a drafter, in the order in which they are called. This base class builds none."""

    depth = 0
    taps: tuple[int, ...] = ()  # the target's layers that the drafter reads
    reads_embedding = False  # it may look tokens up in the target's
    catches_up = False  # the drafter's KV lags behind after steps that do not draft
    cost: CostModel | None = None  # of the drafter's model, once it has been declared

    def attention(self, kv_dtype: torch.dtype) -> Sequence[AttentionSpec]:
        """Declares the state of the drafter's layers."""
        return ()

    def declare(self, target: Decoder, arena: Arena, kv_dtype: torch.dtype, is_dummy: bool) -> None:
        """Takes memory for the weights."""

    def build(
        self, target: ModelRunner, sampler: Sampler, places: Sequence[LayerPlace], capacity: Capacity, arena: Arena
    ) -> Drafter | None:
        return None

    def fill(self, stream: Stream) -> None:
        """Reads the drafter's weights, or fills them with random values for a dummy model."""

    def traits(self, target: ModelRunner, capacity: Capacity) -> DrafterTraits | None:
        """Returns what the scheduler must know of the drafter."""
        return None

    def refill(self, stream: Stream) -> None:
        """Reads the weights again after a sleep dropped them. No output depends on them, so a failure only warns."""
        try:
            self.fill(stream)
        except (StartupError, torch.OutOfMemoryError) as error:
            log.warning("Drafts will be of no use, since their model could not be reloaded: %s", error)


class _Speculating(DrafterBuilder):
    def __init__(self, speculation: SpeculativeConfig) -> None:
        self._speculation, self._max_length = speculation, speculation.max_model_len
        self.depth = speculation.num_speculative_tokens or _USUAL_DEPTH

    def traits(self, target: ModelRunner, capacity: Capacity) -> DrafterTraits:
        device, length = target.logits.device, self._max_length or capacity.max_model_len
        usual = min(group.work.narrow_tokens for group in target.context.kv.groups.values())
        fast = (max(target.narrow_tokens - 1, 1), usual - 1) if device.type == "cuda" else (self.depth, self.depth)
        log.info("Drafting up to %d tokens a step, with %s", self.depth, self._speculation.model or "ngram")
        return DrafterTraits(length, self.catches_up, self._speculation.adaptive, fast)


class _ForLookup(_Speculating):
    def build(
        self, target: ModelRunner, sampler: Sampler, places: Sequence[LayerPlace], capacity: Capacity, arena: Arena
    ) -> Drafter:
        return LookupDrafter(target.state, capacity, self._speculation.lookup_sizes)


class _WithModel(_Speculating, ABC):
    def __init__(self, speculation: SpeculativeConfig, source: DraftSource) -> None:
        super().__init__(speculation)
        self._source, self._config, self._max_length = source, source.config, source.max_length

    def attention(self, kv_dtype: torch.dtype) -> Sequence[AttentionSpec]:
        for size in (spec.head_size for spec in self._config.attention):
            if size * kv_dtype.itemsize % 16:
                raise StartupError(f"FP8 KV needs heads whose size is a multiple of 16, and the drafter's is {size}")
        return self._config.attention

    def declare(self, target: Decoder, arena: Arena, kv_dtype: torch.dtype, is_dummy: bool) -> None:
        config, dtype = self._config, target.embedding.dtype
        self._ids = self._source.read_ids(target.vocab_size, is_dummy)
        tensor_names = None if is_dummy else self._source.checkpoint.tensor_names
        quantization = choose_quantization(config.quantization, self._speculation.quantization, tensor_names)
        self._weights = Weights(config, arena, Offload(arena.device, 0), dtype, quantization, kv_dtype)
        self._declare_model(target, is_dummy)
        self.cost = CostModel(config, dtype.itemsize, self._weights.bytes_per_weight)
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

    def _make_passes(
        self,
        target: ModelRunner,
        sampler: Sampler,
        places: Sequence[LayerPlace],
        capacity: Capacity,
        shift: int,
        arena: Arena,
    ) -> Passes:
        own = replace(capacity, max_model_len=min(capacity.max_model_len, self._source.max_length), max_depth=0)
        return Passes(target, sampler, self._config, places, own, self._weights.formats, self._ids, shift, arena)


class _ForDraftModel(_WithModel):
    catches_up = True

    def build(
        self, target: ModelRunner, sampler: Sampler, places: Sequence[LayerPlace], capacity: Capacity, arena: Arena
    ) -> Drafter:
        own = replace(capacity, max_num_batched_tokens=max(capacity.max_catch_up, capacity.max_num_seqs))
        return ModelDrafter(target, self._model, self._make_passes(target, sampler, places, own, 0, arena), capacity)

    def _declare_model(self, target: Decoder, is_dummy: bool) -> None:
        self._model = build_model(self._config, self._weights)


class _ForEagle(_WithModel):
    reads_embedding = True

    def __init__(self, speculation: SpeculativeConfig, source: DraftSource) -> None:
        super().__init__(speculation, source)
        assert source.eagle
        self._eagle, self.taps = source.eagle, source.eagle.target_layers
        self.depth = speculation.num_speculative_tokens or min(source.eagle.depth or _USUAL_DEPTH, MAX_DEPTH)

    def build(
        self, target: ModelRunner, sampler: Sampler, places: Sequence[LayerPlace], capacity: Capacity, arena: Arena
    ) -> Drafter:
        passes = self._make_passes(target, sampler, places, capacity, 1, arena)
        return EagleDrafter(target, self._head, passes, capacity, self._source.max_length, arena)

    def _declare_model(self, target: Decoder, is_dummy: bool) -> None:
        has_embedding = not is_dummy and self._source.has_embedding
        self._head = EagleHead(self._eagle, self._weights, target.embedding, has_embedding)


def choose_drafter(
    speculation: SpeculativeConfig | None, settings: SourceSettings, target: ModelConfig, text_folder: Path
) -> DrafterBuilder:
    if not speculation:
        return DrafterBuilder()
    if speculation.method == "ngram":
        return _ForLookup(speculation)
    source = find_draft_source(speculation, settings, target, text_folder)
    return (_ForEagle if source.eagle else _ForDraftModel)(speculation, source)
