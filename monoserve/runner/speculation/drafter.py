"""The interface between the worker and a drafter, and the simplest drafter: prompt lookup."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from monoserve.core.capacity import Capacity
from monoserve.core.plan import Drafting
from monoserve.models.kv_cache import KVCache
from monoserve.runner.graphs import Graphed
from monoserve.runner.state import DeviceState
from monoserve_kernels.sampling.lookup import look_up_drafts


class Drafter(ABC):
    """Makes draft tokens, which never change the output. Every method runs on the compute stream."""

    graphs: Sequence[Graphed] = ()  # for the worker to compile and capture
    caches: Sequence[KVCache] = ()  # these are given the pool once it exists
    num_layers = 0  # the layers that one drafting pass runs through

    def initialize(self) -> None:  # noqa: B027
        """Initialises the drafter's buffers, which hold garbage until then."""

    @abstractmethod
    def draft(self, drafting: Drafting) -> None:
        """Writes draft tokens after each drafting member's tokens, and sets `num_drafted`, before the forward pass."""

    def follow(self, num_tokens: int) -> None:  # noqa: B027
        """Lets the drafter read the target's states. It is called after sampling, in every step."""


class LookupDrafter(Drafter):
    def __init__(self, state: DeviceState, capacity: Capacity, sizes: tuple[int, int]) -> None:
        def look_up(members: int) -> None:
            look_up_drafts(state.batch.rows[:members], state.drafts, state.table, *sizes, capacity.max_depth)

        self._look_up = Graphed(look_up, capacity.max_drafting)
        self.graphs = [self._look_up]

    def draft(self, drafting: Drafting) -> None:
        self._look_up(drafting.members)
