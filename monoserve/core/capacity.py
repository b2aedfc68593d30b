from dataclasses import dataclass

# A step that drafts samples at most this many tokens. Up to here it is bound by reading the weights; beyond, it pays in
# full for each draft, and so the server counts as saturated.
MAX_CHECKS = 256
_MAX_CATCH_UP = 2048


@dataclass(frozen=True)
class Capacity:
    """The sizes that start-up settled on. The pool holds at least one sequence of `max_model_len` tokens."""

    max_model_len: int
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logprobs: int
    max_depth: int = 0  # drafts of one sequence in a step

    @property
    def max_checks(self) -> int:
        """Tokens that a step samples if it drafts."""
        return min(self.max_num_seqs * (self.max_depth + 1), self.max_num_batched_tokens, MAX_CHECKS)

    @property
    def max_drafting(self) -> int:
        """Members of a step."""
        return max(min(self.max_num_seqs, self.max_checks // 2), 1)

    @property
    def max_catch_up(self) -> int:
        """Tokens that a draft model computes in one pass."""
        return min(self.max_num_batched_tokens, _MAX_CATCH_UP)

    @property
    def max_sampled(self) -> int:
        """In any step."""
        return max(self.max_num_seqs, self.max_checks)
