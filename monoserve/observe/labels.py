"""Labels spans of work for the active profiler. A process has one profiler at a time, so the labeller is a global."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

Labeller = Callable[[str], AbstractContextManager[object]]

STAGES = ("plan", "launch", "commit", "deliver")  # the stages of the event loop's work for a step
STREAMS = ("compute", "copy", "transfer")  # work on a stream has a label such as "compute: forward"

labeller: Labeller | None = None
_NOTHING = nullcontext()


def label(name: str) -> AbstractContextManager[object]:
    return labeller(name) if labeller else _NOTHING
