"""What the scheduler must know of how long steps take. The runner estimates that from the model's shape."""

from typing import NamedTuple, Protocol


class StepShape(NamedTuple):
    rows: int  # that decode
    context: int  # their tokens of KV
    prefill_tokens: int
    members: int = 0  # that draft
    depth: int = 0
    lag: float = 0  # tokens that a draft model catches up on


class StepTimes(Protocol):
    def of_step(self, shape: StepShape) -> float:
        """Returns a step's seconds, less the arithmetic of its prefill tokens, which costs the same in any step."""

    def of_chunk(self, start: int, count: int) -> float:
        """Returns the seconds that a prefill chunk adds to a step, if `start` tokens come before it."""
