"""The engine loop is a plug-in: it decides when steps are planned, launched and committed, and nothing else."""

import pkgutil
from collections import deque
from importlib.metadata import entry_points
from typing import Protocol

from monoserve.core.errors import StartupError
from monoserve.core.plan import Plan
from monoserve.runner.executor import Launched


class Steps(Protocol):
    """The calls that a loop makes. Every plan must be launched, and every launch committed, in planning order."""

    @property
    def num_stages(self) -> int:
        """The stages of the pipeline. Each of them is busy only if that many steps are in flight."""

    async def wait_for_work(self) -> None:
        """Returns when there are requests. Call it when there is no plan and nothing in flight."""

    def plan(self) -> Plan | None:
        """Returns the next step, or None if nothing can run now."""

    def launch(self, plan: Plan) -> Launched:
        """Queues the step on the device, as far as it can, and returns without waiting for it."""

    async def commit(self, launched: Launched) -> None:
        """Waits for the step, and hands its tokens to their requests."""


class EngineLoop(Protocol):
    async def run(self, steps: Steps) -> None:
        """Runs until it is cancelled. If it returns or raises, the engine is dead."""


class SyncLoop:
    """Runs one step at a time. The device idles while the host commits and plans."""

    async def run(self, steps: Steps) -> None:
        while True:
            if plan := steps.plan():
                await steps.commit(steps.launch(plan))
            else:
                await steps.wait_for_work()


class OverlapLoop:
    """Keeps a step queued behind those that run, so that no device waits for the host."""

    depth = 2  # a deeper queue hides longer pauses of the host, and makes a new request wait longer

    async def run(self, steps: Steps) -> None:
        in_flight, most = deque[Launched](), self.depth + steps.num_stages - 1
        while True:
            while len(in_flight) < most and (plan := steps.plan()):
                in_flight.append(steps.launch(plan))
            if in_flight:
                await steps.commit(in_flight.popleft())
            else:
                await steps.wait_for_work()


_BUILT_IN: dict[str, type[EngineLoop]] = {"overlap": OverlapLoop, "sync": SyncLoop}


def load_loop(name: str) -> EngineLoop:
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    installed = {point.name: point.value for point in entry_points(group="monoserve.engine_loops")}
    if ":" not in name and name not in installed:
        known = ", ".join([*_BUILT_IN, *installed])
        raise StartupError(f"--engine-loop {name} is unknown; choose from {known}, or give package.module:Class")
    try:
        loop: EngineLoop = pkgutil.resolve_name(installed.get(name, name))()
    except Exception as error:  # importing and creating it runs the user's code
        raise StartupError(f"--engine-loop {name} could not be loaded: {error!r}; is it on PYTHONPATH?") from error
    if not callable(getattr(loop, "run", None)):
        raise StartupError(f"--engine-loop {name} needs a method `async def run(self, steps)`")
    return loop
