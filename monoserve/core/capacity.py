from dataclasses import dataclass


@dataclass(frozen=True)
class Capacity:
    """The sizes that start-up settled on. The pool holds at least one sequence of `max_model_len` tokens."""

    max_model_len: int
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logprobs: int
