"""Names spans of work for whichever profiler is recording. Profilers are one to a process, and so is this switch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

Labeller = Callable[[str], AbstractContextManager[object]]

STAGES = ("plan", "launch", "commit", "deliver")  # of the event loop's work for a step
STREAMS = ("compute", "copy", "transfer")  # work on one is labelled "compute: forward"

labeller: Labeller | None = None
_NOTHING = nullcontext()


def label(name: str) -> AbstractContextManager[object]:
    return labeller(name) if labeller else _NOTHING
