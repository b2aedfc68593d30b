"""The head is what follows the model's last layer. It is chosen at start-up; `sampler.py` is a language model's."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from monoserve.core.plan import Plan, StepResult
from monoserve.runner.graphs import Graphed


class HeadStep(Protocol):
    """The head's part of one step. It owns the pinned memory into which that step's results are downloaded."""

    def run(self, adapted: bool) -> None:
        """Queues the head's work, on the compute stream, behind the forward pass."""

    def downloads(self) -> list[tuple[Tensor, Tensor]]:
        """Returns the results' places on the host and on the device."""

    def discard(self) -> None:
        """Is the last call on a rank that reads no results."""

    def result(self) -> StepResult:
        """Reads the results once they have landed. It is the last call."""


class Head(Protocol):
    @property
    def graphs(self) -> Sequence[Graphed]:
        """What the worker compiles and captures."""

    @property
    def masks(self) -> NDArray[np.uint32]:
        """[sampled tokens, vocabulary / 32], on the host: a bit for each token that a grammar allows."""

    def begin(self, plan: Plan) -> HeadStep:
        """Is called for every plan, in order."""
