"""Decides when a profile begins and ends.

Both happen only while the device is idle: when either is due, the engine plans nothing until its steps in flight have
finished. So a trace holds whole steps, and no other thread is inside CUDA while the profiler attaches or detaches.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from monoserve.core.errors import ProfileFailed, WrongState
from monoserve.observe import labels
from monoserve.observe.profile_options import ProfileOptions, ProfilerConfig
from monoserve.ranks.others import ALONE

if TYPE_CHECKING:
    from monoserve.observe.recorders import Recorder

log = logging.getLogger(__name__)

# Ending a recording holds the GIL for a few microseconds for each event.
MAX_EVENTS = 200_000
_EVENTS_OF_OTHER_WORK = 20_000
_WEIGHT_WITH_SHAPES = 3  # an event with shapes takes about this many times longer
_GAP_S = 0.05  # between the two pauses that end a profile, so that health checks and streams are served
_REMEMBERED = 100


@dataclass
class Profile:
    options: ProfileOptions
    state: Literal["delayed", "recording", "writing", "done"] = "delayed"
    stopped_by: str | None = None
    steps: int = 0  # steps planned since the state last changed
    events: int = 0
    report: dict[str, Any] = field(default_factory=dict)
    error: ProfileFailed | None = None
    done: asyncio.Event = field(default_factory=asyncio.Event)

    async def result(self) -> dict[str, Any]:
        """Waits until the trace is written, and returns the report."""
        await self.done.wait()
        if self.error:
            raise self.error
        return self.report


class Profiler:
    def __init__(self, config: ProfilerConfig, on_gpu: bool) -> None:
        self.config = config
        self.reports: deque[dict[str, Any]] = deque(maxlen=_REMEMBERED)
        self.is_due = False  # a profile is waiting to begin or to end
        self.paused_until = 0.0
        self.others = ALONE
        self._on_gpu = on_gpu
        self._profile: Profile | None = None
        self._manual: Profile | None = None
        self._recorder: Recorder | None = None
        self._writer: asyncio.Task[None] | None = None
        self._busy = 0  # steps in flight, and other work on the device

    @property
    def state(self) -> str:
        return self._profile.state if self._profile else "idle"

    def start(self, options: ProfileOptions) -> Profile:
        if self._profile or labels.labeller:
            raise WrongState("a profile is being taken; wait for it, or stop it")
        from monoserve.observe.recorders import make_recorder

        self._recorder = make_recorder(self.config, options, self._on_gpu, self.others)
        self._profile = profile = Profile(options)
        self.is_due = options.delay_steps == 0
        self._switch()
        if profile.error:
            raise profile.error
        return profile

    def stop(self, reason: str, only: Profile | None = None) -> Profile | None:
        """Asks the current profile to end, and returns it. With `only`, any other profile keeps running."""
        if (profile := self._profile) and profile.state != "writing" and (only is None or only is profile):
            profile.stopped_by, self.is_due = profile.stopped_by or reason, True
            self._switch()
        return profile

    def start_manual(self, options: ProfileOptions) -> None:
        """Starts a profile for /start_profile.

        As in vLLM, each start needs a stop, even if the profile has ended by itself.
        """
        if self._manual:
            raise WrongState("a profile has been started already; stop it first")
        self._manual = self.start(options)

    async def stop_manual(self) -> dict[str, Any] | None:
        profile, self._manual = self._manual or self._profile, None
        if profile is None:
            return None
        self.stop("stop_profile", only=profile)
        return await profile.result()

    def step_planned(self, count_events: Callable[[], int]) -> None:
        self._busy += 1
        if not (profile := self._profile) or profile.state == "writing":
            return
        profile.steps += 1
        if profile.state == "delayed":
            self.is_due |= profile.steps >= profile.options.delay_steps
        elif profile.steps == profile.options.max_steps:
            self.stop("steps")
        else:
            self._add_events(profile, count_events())

    def step_landed(self) -> None:
        self._busy -= 1
        self._switch()

    @contextmanager
    def other_work(self) -> Iterator[None]:
        """Marks the device as busy while another thread uses it and no step runs."""
        self._busy += 1
        if self._profile and self._profile.state == "recording":
            self._add_events(self._profile, _EVENTS_OF_OTHER_WORK)
        try:
            yield
        finally:
            self.step_landed()

    def _add_events(self, profile: Profile, count: int) -> None:
        if profile.options.record_shapes or profile.options.with_flops:
            count *= _WEIGHT_WITH_SHAPES
        profile.events += count
        # Assume that the next step is as large.
        if profile.events + count > MAX_EVENTS and self.config.profiler == "torch":
            self.stop("event cap")

    def _switch(self) -> None:
        if not self.is_due or self._busy:
            return
        profile, recorder, self.is_due = self._profile, self._recorder, False
        assert profile and recorder
        try:
            if profile.state == "delayed":
                self._pause_for(recorder.begin, "start", profile)
                labels.labeller = recorder.label
                profile.state, profile.steps = "recording", 0
            if profile.stopped_by:
                labels.labeller = None
                self._pause_for(recorder.end, "stop", profile)
                profile.state, self._writer = "writing", asyncio.create_task(self._write(profile, recorder))
        except Exception as error:  # the caller may be the engine's own task, which must keep running
            self._finish(profile, error)

    def _pause_for(self, work: Callable[[], None], name: str, profile: Profile) -> None:
        started = time.monotonic()
        try:
            work()
        finally:
            self.paused_until = time.monotonic()
        profile.report.setdefault("pause_seconds", {})[name] = round(self.paused_until - started, 3)

    async def _write(self, profile: Profile, recorder: "Recorder") -> None:
        await asyncio.sleep(_GAP_S)
        try:
            self._pause_for(recorder.export, "export", profile)
            written = await asyncio.to_thread(recorder.write)
        except Exception as error:
            self._finish(profile, error)
            return
        profile.report = written | {"steps": profile.steps, "stopped_by": profile.stopped_by} | profile.report
        self.reports.append(profile.report)
        pauses = ", ".join(f"{seconds:g}" for seconds in profile.report["pause_seconds"].values())
        log.info("Profiled %d steps, pausing for %s s: %s", profile.steps, pauses, written["trace"] or "see Nsight")
        self._finish(profile, None)

    def _finish(self, profile: Profile, error: Exception | None) -> None:
        if error:
            log.error("A profile has failed", exc_info=error)
            profile.error = ProfileFailed(f"the profile has failed: {error}")
        self._profile = self._recorder = None
        profile.state = "done"
        profile.done.set()
