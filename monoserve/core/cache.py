"""The vocabulary of the KV cache: cache groups and their policies, and what a cached block holds.

A *block* is `block_size` consecutive tokens of a sequence. A *page* is the pool's unit of memory. A sequence has one
or more *page tables*, and each maps its blocks to pages. A page holds one block's KV for the layers of that table.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from monoserve.core.adapter import AdapterId

GPU, CPU = "GPU", "CPU"  # the KV pool, whatever its device, and the host tier

Kind = Literal["stored", "evicted", "forgotten", "cleared"]


@dataclass(frozen=True)
class AllTokens:
    """The policy of layers that attend to every earlier token."""

    def __str__(self) -> str:
        return "all tokens"


@dataclass(frozen=True)
class Window:
    """The policy of sliding-window layers, whose pages go back to the pool as the window moves on."""

    tokens: int  # that a query sees, itself included

    def lookback(self, block_size: int) -> int:
        """Returns how many blocks before the current one a sequence must hold."""
        return max(-(-(self.tokens - 1) // block_size), 1)

    def __str__(self) -> str:
        return f"the last {self.tokens:,} tokens"


@dataclass(frozen=True)
class Recurrent:
    """The policy of layers whose state each token overwrites. They have no page table.

    A running sequence holds its state and a log of its latest tokens. A *snapshot* is a copy of the state alone.
    """

    snapshot_pages: int
    log_pages: int
    # A chat's next turn may lack the last tokens of this turn's prompt, such as those that open the reasoning. So a
    # prompt's last snapshot lies at least this many tokens before its end.
    margin: int = 8

    def __str__(self) -> str:
        return f"snapshots of {self.snapshot_pages:,} pages"


@dataclass(frozen=True)
class Fixed:
    """The policy of a tower's output, which has the same size whenever its image comes. It has no page table."""

    tokens_per_page: int

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_page)


Policy = AllTokens | Window | Recurrent | Fixed


class CacheGroup(NamedTuple):
    """The layers of one model that need the same state.

    A group whose layers fill several pages has several page tables, and groups with one policy may share a table.
    """

    name: str
    policy: Policy
    tables: range


DRAFTER = "the drafter"  # the name of its group
IMAGES = -1  # stands for the page table in the key of a page with a tower's output
ONE_GROUP = (CacheGroup("full attention", AllTokens(), range(1)),)


class BlockKey(NamedTuple):
    """Describes the contents of a full page."""

    hash: bytes  # stands for the page table, the adapter, the salt and every token and image up to the block's end
    parent: bytes | None  # the hash of the block before it
    tokens: Sequence[int]
    cache_salt: str  # on a first block alone
    adapter: AdapterId | None = None
    table: int = 0
    images: tuple[tuple[bytes, int], ...] = ()  # the digest of each one in the block, and its start from the block's


class CacheChange(NamedTuple):
    """Evicted blocks were pushed out, and could be of use again. Forgotten ones must not be used again."""

    kind: Kind  # "cleared" has no keys, and is for every medium
    medium: str
    keys: list[BlockKey]
