"""Divides a model among ranks, and refuses sizes that do not fit it.

The layers are cut into *stages*. Each stage has `tp` ranks, which divide its heads, its MLPs' inner values, its experts
and the vocabulary. Ranks are numbered stage by stage. What one rank holds is its *share*.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from monoserve.core.errors import StartupError
from monoserve.core.settings import ParallelSettings
from monoserve.models.config import ModelConfig
from monoserve.models.feed_forward import FeedForwardSpec, Mixture
from monoserve.models.layer_state import AttentionSpec
from monoserve.models.quantization import Quantization
from monoserve.models.side import Side
from monoserve_kernels.attention.layer_kv import Interleave
from monoserve_kernels.formats.packed import Packed
from monoserve_kernels.operation import ceil_div
from monoserve_kernels.packed.layout import STRIP

_LONGEST_BLOCK = 1024  # tokens, of all the ranks that take turns


@dataclass(frozen=True)
class Share:
    """The default is the whole model."""

    rank: int = 0
    tp: int = 1
    dcp: int = 1
    cuts: tuple[int, ...] = ()  # the first layer of each stage but the first
    unit: int = STRIP  # inner values and the vocabulary are cut at multiples of this, which keeps scales whole
    whole_experts: bool = False
    whole_embedding: bool = False  # an EAGLE head on rank 0 may look any token up

    @property
    def pp(self) -> int:
        return len(self.cuts) + 1

    @property
    def num_ranks(self) -> int:
        return self.tp * self.pp

    @property
    def stage(self) -> int:
        return self.rank // self.tp

    @property
    def index(self) -> int:
        """The rank's place within its stage."""
        return self.rank % self.tp

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == len(self.cuts)

    @property
    def sampling_rank(self) -> int:
        """One rank samples, and tells the others. They could disagree, if each did it on another kind of card."""
        return self.tp * len(self.cuts)

    @property
    def samples(self) -> bool:
        return self.rank == self.sampling_rank

    @property
    def interleave(self) -> Interleave:
        return Interleave(self.dcp, self.rank % self.dcp)

    def layers(self, num_layers: int) -> range:
        return range(*(0, *self.cuts, num_layers)[self.stage : self.stage + 2])

    def part(self, size: int, unit: int | None = None) -> Side:
        """Returns the rank's part of values that no two ranks share. The parts differ by at most one unit."""
        unit = unit or self.unit
        start, stop = (min(ceil_div(size, unit) * i // self.tp * unit, size) for i in (self.index, self.index + 1))
        return Side(size, (range(start, stop),))

    def widths(self, size: int) -> list[int]:
        """Returns how large the `part` of each rank of the stage is."""
        return [replace(self, rank=index).part(size).held for index in range(self.tp)]

    def heads(self, count: int) -> Side:
        """Several ranks get the same head if there are fewer heads than ranks."""
        first = self.index * count // self.tp
        return Side(count, (range(first, first + max(count // self.tp, 1)),))

    def asking_heads(self, count: int) -> Side:
        """Returns the query heads that read the rank's KV: its own, and those of the ranks that it takes turns with.

        Projecting those queries here takes less time than gathering them would.
        """
        return replace(self, rank=self.index // self.dcp, tp=self.tp // self.dcp).heads(count)

    def experts(self, mixture: Mixture) -> tuple[Side, Side]:
        """Returns the rank's experts, and its part of each one's inner values."""
        if self.whole_experts:
            return self.part(mixture.experts, 1), Side.of(mixture.inner_size)
        return Side.of(mixture.experts), self.part(mixture.inner_size)

    def narrow(self, config: ModelConfig) -> ModelConfig:
        """Returns the config with the sizes that this rank computes. It still lists every layer and every expert."""

        def of_attention(spec: AttentionSpec) -> AttentionSpec:
            return replace(spec, heads=self.asking_heads(spec.heads).held, kv_heads=self.heads(spec.kv_heads).held)

        def of_feed_forward(spec: FeedForwardSpec) -> FeedForwardSpec:
            mixture = spec.mixture and replace(spec.mixture, inner_size=self.experts(spec.mixture)[1].held)
            return replace(spec, mlp_size=self.part(spec.mlp_size).held, mixture=mixture)

        if delta := config.delta_net:
            keys, values = self.heads(delta.key_heads).held, self.heads(delta.value_heads).held
            delta = replace(delta, key_heads=keys, value_heads=values)
        attention, feed_forward = map(of_attention, config.attention), map(of_feed_forward, config.feed_forward)
        return replace(config, attention=tuple(attention), feed_forward=tuple(feed_forward), delta_net=delta)


WHOLE = Share()


def divide(
    config: ModelConfig, settings: ParallelSettings, quantization: Quantization | None, block_size: int
) -> Share:
    """Returns the share of rank 0."""
    unit = math.lcm(STRIP, *map(_unit_of, (codec.format for codec, _ in quantization.rules) if quantization else ()))
    share = Share(tp=settings.tensor_parallel_size, unit=unit, whole_experts=settings.enable_expert_parallel)
    if problem := _tensor_problem(config, share):
        most = max(spec.heads for spec in config.attention)
        cure = _fitting(most, lambda tp: not _tensor_problem(config, replace(share, tp=tp)))
        if not _tensor_problem(config, replace(share, whole_experts=True)):
            cure += ", and so does this one with --enable-expert-parallel"
        raise StartupError(f"--tensor-parallel-size {share.tp} does not fit this model: {problem}. {cure}")

    def takes_turns(dcp: int) -> bool:
        copies = [max(share.tp // spec.kv_heads, 1) for spec in config.attention]
        return _LONGEST_BLOCK % (dcp * block_size) == 0 and not any(count % dcp for count in copies)

    if not takes_turns(dcp := settings.decode_context_parallel_size):
        kv_heads = max(spec.kv_heads for spec in config.attention)
        raise StartupError(
            f"--decode-context-parallel-size {dcp} does not fit: it must be a power of two that divides the number of "
            f"ranks with the same KV head, and this model has {kv_heads} KV heads for --tensor-parallel-size "
            f"{share.tp}. Times --block-size, it can be at most {_LONGEST_BLOCK}. {_fitting(share.tp, takes_turns)}"
        )
    return replace(share, dcp=dcp, cuts=_choose_cuts(config, settings))


def _unit_of(held: object) -> int:
    if isinstance(held, Packed):
        return held.column_step
    return math.lcm(*(getattr(held, "block", None) or ()))


def _fitting(most: int, fits: Callable[[int], bool]) -> str:
    return f"The sizes that fit are {', '.join(str(size) for size in range(1, most + 1) if fits(size))}"


def _tensor_problem(config: ModelConfig, share: Share) -> str | None:
    tp, delta, mixture = share.tp, config.delta_net, config.mixture
    groups = [(spec.heads, spec.kv_heads, "attention heads", "KV heads") for spec in config.attention]
    groups += [(delta.value_heads, delta.key_heads, "delta net value heads", "key heads")] if delta else []
    for heads, shared, name, shared_name in groups:
        if heads % tp:
            return f"its {heads} {name} cannot be divided evenly"
        if shared % tp and tp % shared:
            return f"its {shared} {shared_name} can be neither divided nor copied evenly"
    sizes = [("vocabulary", config.vocab_size), *(("MLP", spec.mlp_size) for spec in config.feed_forward)]
    if mixture and not share.whole_experts:
        sizes.append(("experts' inner size", mixture.inner_size))
    elif mixture and mixture.experts < tp:
        return f"it has only {mixture.experts} experts"
    for name, size in sizes:
        if 0 < ceil_div(size, share.unit) < tp:
            return f"its {name} of {size} has too few parts of {share.unit}"
    return None


def _choose_cuts(config: ModelConfig, settings: ParallelSettings) -> tuple[int, ...]:
    """A layer that reads an earlier layer's KV stays in that layer's stage."""
    count, pp, given = config.num_layers, settings.pipeline_parallel_size, settings.pipeline_layer_partition
    reads = [(spec.kv_from, layer) for layer, spec in enumerate(config.attention) if spec.kv_from is not None]
    allowed = [cut for cut in range(1, count) if not any(source < cut <= layer for source, layer in reads)]
    together = f", of which those from {min(reads)[0]} on share KV and stay together" if reads else ""
    if pp > len(allowed) + 1:
        raise StartupError(
            f"--pipeline-parallel-size {pp} does not fit this model: it has {count} layers{together}. The sizes that "
            f"fit are 1 to {len(allowed) + 1}"
        )
    balanced = _balance(config, allowed, pp)
    if not given or pp == 1:
        return balanced
    cuts = tuple(itertools.accumulate(given[:-1]))
    if len(given) != pp or sum(given) != count or set(cuts) - set(allowed):
        example = ",".join(str(end - first) for first, end in itertools.pairwise((0, *balanced, count)))
        raise StartupError(
            f"--pipeline-layer-partition must divide the model's {count} layers{together} among {pp} stages, as "
            f"{example} does"
        )
    return cuts


def _balance(config: ModelConfig, allowed: Sequence[int], pp: int) -> tuple[int, ...]:
    """Gives each stage about as much work. The last one's LM head counts half, since prompts hardly use it."""
    attention = config.attention[-1]
    inner = sum(spec.active_size for spec in config.feed_forward) / config.num_layers
    head = config.vocab_size / 2 / (3 * inner + attention.qkv_size + attention.heads * attention.head_size)
    cuts = [0]
    for stages_left in range(pp, 1, -1):
        ideal = cuts[-1] + (config.num_layers + head - cuts[-1]) / stages_left
        later = [cut for cut in allowed if cut > cuts[-1]]
        cuts.append(min((abs(cut - ideal), cut) for cut in later[: len(later) - stages_left + 2])[1])
    return tuple(cuts[1:])
