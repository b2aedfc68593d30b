"""What a model declares about each layer's state. The runner derives the cache groups from it."""

from dataclasses import dataclass

from monoserve.models.rope import Rope


@dataclass(frozen=True)
class AttentionSpec:
    """Describes one attention layer: the KV that it keeps, and how it reads that KV."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rope: Rope
    window: int | None = None  # how many tokens a query sees, itself included; None for all
