"""The sizes that start-up settles on, and how many pages a sequence needs under them."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from monoserve.core.cache import ONE_GROUP, CacheGroup, Fixed, Policy, Recurrent, Window
from monoserve.core.images import PlacedImage

# A step that drafts verifies at most this many tokens. Up to here the step is bound by reading the weights. Beyond,
# each draft token costs as much as a real one, so the server counts as saturated.
MAX_VERIFIED = 256
_MAX_CATCH_UP = 2048
_SHARED_LEVELS = 3  # of a full batch's prefix tree; a smaller batch has room for more
_PREFILL_SHARE = 16  # a prefill's sliding-window pages run ahead by at most one part in this many of the pool


@dataclass(frozen=True)
class Capacity:
    """The pool holds at least one sequence of `max_model_len` tokens."""

    max_model_len: int
    num_blocks: int  # that the pool holds, one in each page
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logprobs: int
    max_depth: int = 0  # draft tokens of one sequence in a step
    groups: tuple[CacheGroup, ...] = ONE_GROUP
    num_stages: int = 1  # of the pipeline
    stage_ranks: int = 1  # that divide each layer
    max_unbroken: int = 0  # tokens of an image, if the model sees images whole, so that no chunk may end inside one

    @cached_property
    def policies(self) -> tuple[Policy, ...]:
        """The policy of each page table."""
        by_table = {table: group.policy for group in self.groups for table in group.tables}
        return tuple(by_table[table] for table in range(len(by_table)))

    @cached_property
    def recurrent(self) -> Recurrent | None:
        """The policy of the recurrent layers, if there are any."""
        return next((group.policy for group in self.groups if isinstance(group.policy, Recurrent)), None)

    @cached_property
    def fixed(self) -> Fixed | None:
        """The policy of the tower's output, if there is a tower."""
        return next((group.policy for group in self.groups if isinstance(group.policy, Fixed)), None)

    @property
    def state_pages(self) -> int:
        """The pages of a recurrent state, with the snapshot that it resumes from and the one that it leaves."""
        return 3 * policy.snapshot_pages + policy.log_pages if (policy := self.recurrent) else 0

    @property
    def keeps_everything(self) -> bool:
        """True if a sequence holds each of its pages until it ends."""
        return not (self.max_window_blocks or self.recurrent)

    @cached_property
    def max_window_blocks(self) -> dict[int, int]:
        """The most blocks that a sequence holds at once, for each sliding-window page table.

        That is the window, the current block, and room for two steps of a prefill. The room is bounded, since its pages
        push other contexts out of the prefix cache.
        """
        windows = {table: policy for table, policy in enumerate(self.policies) if isinstance(policy, Window)}
        two_steps = -(-2 * self.max_num_batched_tokens // self.block_size)
        ahead = min(two_steps, max(self.num_blocks // (_PREFILL_SHARE * max(len(windows), 1)), 1))
        ahead = max(ahead, -(-self.max_unbroken // self.block_size))
        return {table: window.lookback(self.block_size) + 1 + ahead for table, window in windows.items()}

    def pages_for(self, num_tokens: int) -> int:
        """Returns the most pages that a sequence of this length holds at once."""
        blocks = -(-num_tokens // self.block_size)
        kv_pages = sum(min(blocks, self.max_window_blocks.get(table, blocks)) for table in range(len(self.policies)))
        return kv_pages + self.state_pages

    def image_pages(self, images: Iterable[PlacedImage]) -> int:
        """Returns the pages that a sequence holds besides, for the tower's output."""
        tokens = {each.image.digest: each.image.shape.num_tokens for each in images}
        return sum(map(self.fixed.pages_for, tokens.values())) if self.fixed else 0

    def longest_beside(self, pages: int) -> int:
        """Returns the longest sequence that leaves this many of the pool's pages, up to `max_model_len`."""
        return bisect.bisect_right(range(1, self.max_model_len + 1), self.num_blocks - pages, key=self.pages_for)

    @property
    def longest_context(self) -> int:
        return self.longest_beside(0)

    @property
    def max_verified(self) -> int:
        """The most tokens that a step samples if it drafts."""
        return min(self.max_num_seqs * (self.max_depth + 1), self.max_num_batched_tokens, MAX_VERIFIED)

    @property
    def max_drafting(self) -> int:
        """The most members of a step that draft."""
        return max(min(self.max_num_seqs, self.max_verified // 2), 1)

    @property
    def max_catch_up(self) -> int:
        """The most tokens that a draft model computes in one pass."""
        return min(self.max_num_batched_tokens, _MAX_CATCH_UP)

    @property
    def max_shared(self) -> int:
        """The most tokens that a step's shared runs serve, if a token counts once for each of its runs."""
        return _SHARED_LEVELS * self.max_sampled

    @property
    def max_sampled(self) -> int:
        """The most tokens that any step samples."""
        return max(self.max_num_seqs, self.max_verified)
