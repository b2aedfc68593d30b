"""What the runner asks of a method of speculation, and the simplest one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from monoserve.core.capacity import Capacity
from monoserve.core.plan import Drafting
from monoserve.runner.graphs import Graphed
from monoserve.runner.state import DeviceState
from monoserve_kernels.sampling.lookup import look_up_drafts


class Drafter(ABC):
    """All of it runs on the compute stream. Whatever tokens it drafts, the output is the same."""

    graphs: Sequence[Graphed] = ()  # for the runner to compile and capture
    num_layers = 0  # that a pass runs through
    needs_last_layer = False  # `follow` reads the target's last layer, for every token

    def initialize(self) -> None:  # noqa: B027
        """Its buffers hold garbage."""

    @abstractmethod
    def draft(self, drafting: Drafting) -> None:
        """Before the forward pass: writes drafts after each drafting member's tokens, and sets its `num_drafted`."""

    def follow(self, num_tokens: int) -> None:  # noqa: B027
        """After sampling, in every step."""


class LookupDrafter(Drafter):
    def __init__(self, state: DeviceState, capacity: Capacity, sizes: tuple[int, int]) -> None:
        def look_up(members: int) -> None:
            look_up_drafts(state.batch.rows[:members], state.drafts, state.table, *sizes, capacity.max_depth)

        self._look_up = Graphed(look_up, capacity.max_drafting)
        self.graphs = [self._look_up]

    def draft(self, drafting: Drafting) -> None:
        self._look_up(drafting.members)
