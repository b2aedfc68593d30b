"""What a KV cache holds, and how that changes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from monoserve.core.adapter import AdapterId

GPU, CPU = "GPU", "CPU"  # the KV pool, whatever its device, and the host tier

Kind = Literal["stored", "evicted", "forgotten", "cleared"]


class BlockKey(NamedTuple):
    """What a full block holds."""

    hash: bytes  # stands for the adapter, the salt and every token up to the block's end
    parent: bytes | None  # the hash of the block before it
    tokens: Sequence[int]
    cache_salt: str  # on a first block alone
    adapter: AdapterId | None = None


class CacheChange(NamedTuple):
    """Evicted blocks were pushed out, and could be of use again. Forgotten ones must not be used again."""

    kind: Kind  # "cleared" has no keys, and is for every medium
    medium: str
    keys: list[BlockKey]
