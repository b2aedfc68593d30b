"""The state machine for sleeping, waking and updating the weights.

Steps run exactly when nobody has asked for a pause, all memory is resident, no weight is missing, and no update has
announced a further part. Calls run one at a time, and each runs to its end even if its caller is cancelled, so no call
finds the state half changed.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from monoserve.connectors.build import close_connectors
from monoserve.core.errors import EngineStopped, InvalidRequest, NotEnoughMemory, StartupError, WrongState
from monoserve.device.threads import on_this_device
from monoserve.engine.engine import Engine
from monoserve.runner.executor import NamedTensors, Update

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")

MODES = ("keep", "wait", "abort")
TAGS = ("weights", "kv_cache", "scheduling")
_MAX_VERSION_LENGTH = 256


def _shielded(
    method: Callable[Concatenate["Control", P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Control", P], Coroutine[Any, Any, T]]:
    """Keeps a method running if its caller is cancelled. If the engine dies, the caller gets the error at once."""

    @wraps(method)
    async def shielded(control: "Control", /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = asyncio.create_task(method(control, *args, **kwargs))
        control._calls.add(call)
        call.add_done_callback(control._forget)
        return await control._engine.unless_stopped(asyncio.shield(call))

    return shielded


class Parts:
    """An update that comes in several calls. Its sender names it in each."""

    def __init__(self) -> None:
        self.written: set[str] = set()


class Control:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._store, self._residency = engine, engine.store, engine.executor.control.residency
        self._paused = False
        self._awaits_part = False  # an update has said that more of it will follow
        self._parts: Parts | None = None  # the update that may be continued and finished
        self._aborted_by: str | None = None  # the latest call that aborted requests since steps last ran
        self._level: int | None = None  # the deepest sleep since steps last ran
        self._lock = asyncio.Lock()
        self._calls: set[asyncio.Task[Any]] = set()
        self._changed = asyncio.Event()
        self._worker = ThreadPoolExecutor(1, "control", on_this_device())
        self.is_sleeping = False  # updated at the end of each call

    @property
    def waiting_for(self) -> list[str]:
        """The things that the engine lacks for its next step."""
        lacks = {
            "weights": not self._residency.has_weights,
            "new_weights": self._residency.has_weights and (bool(self._store.missing) or self._awaits_part),
            "kv_cache": not self._residency.has_kv,
            "scheduling": self._paused,
        }
        return [name for name, lacking in lacks.items() if lacking]

    @property
    def stays_asleep(self) -> bool:
        """True if no step will run unless there is another call."""
        return self.is_sleeping and not self._calls

    async def until_asleep(self) -> None:
        while not self.stays_asleep:
            self._changed.clear()
            await self._changed.wait()

    async def until_idle(self) -> None:
        while self._calls:
            await asyncio.wait(self._calls)

    @_shielded
    async def sleep(self, level: int, mode: str) -> None:
        if level not in (0, 1, 2):
            raise InvalidRequest(f"level must be 0, 1 or 2, not {level!r}", "level")
        _check_mode(mode)
        async with self._turn(f"Sleep at level {level} (mode {mode})", "sleep"):
            await self._halt(mode, f"sleep {level}")
            if level == 1 and self._residency.has_weights:
                await self._move(self._residency.save_weights)  # the one part that can fail, so it comes first
            self._paused, self._level = True, max(level, self._level or 0)
            if level == 1:
                await self._guarded(self._engine.evict_kv())
            elif level == 2:
                self._engine.drop_kv()
            if level:
                await self._guarded(self._engine.connections.tiers.until_idle())
                await self._guarded(self._engine.connections.release_pool())
                await self._move(partial(self._residency.release, weights=True, kv=True))
            if level == 2:
                self._store.forget()
                if self._parts and self._parts.written:
                    self._parts = None
                await self._move(self._residency.drop_weights)

    @_shielded
    async def wake(self, tags: Collection[str] = ()) -> list[str]:
        """Restores what the tags name, or everything. Steps begin once all memory is back. Returns `waiting_for`."""
        if unknown := [tag for tag in tags if tag not in TAGS]:
            raise InvalidRequest(f"tags must be among {', '.join(TAGS)}, not {unknown[0]!r}", "tags")
        residency = self._residency
        async with self._turn(f"Wake of {', '.join(dict.fromkeys(tags)) or 'everything'}", "wake"):
            weights = not residency.has_weights and (not tags or "weights" in tags)
            kv = not residency.has_kv and (not tags or "kv_cache" in tags)
            if weights or kv:
                await self._move(partial(residency.restore, weights, kv))
            if residency.has_weights and self._store.missing:
                residency.weights_change()
                try:
                    await self._in_thread(self._store.refill)
                except StartupError as error:
                    await self._move(partial(residency.release, weights, kv))
                    message = f"the weights could not be reloaded, so the engine stays asleep: {error}"
                    raise WrongState(message) from None
            if residency.has_kv:
                await self._guarded(self._engine.connections.restore_pool())
            if residency.has_weights and residency.has_kv:
                self._paused = False
            return self.waiting_for

    @_shielded
    async def pause(self, mode: str, clear_cache: bool) -> None:
        _check_mode(mode)
        async with self._turn(f"Pause (mode {mode})"):
            await self._halt(mode, "pause")
            self._paused = True
            if clear_cache:
                self._engine.drop_kv()

    @_shielded
    async def resume(self) -> list[str]:
        """Returns `waiting_for`."""
        async with self._turn("Resume"):
            if not (self._residency.has_weights and self._residency.has_kv):
                raise WrongState("the engine is asleep and has given its memory back; wake it instead")
            self._paused = False
            return self.waiting_for

    @_shielded
    async def reset_prefix_cache(self, running_too: bool, below_too: bool) -> None:
        """Empties the prefix cache. Requests that go on running keep their pages, which no later request can find."""
        engine = self._engine
        if running_too:
            async with self._turn("Reset of the prefix cache and of running requests"):
                await engine.halt()
                if below_too:
                    engine.drop_kv()
                else:
                    await self._guarded(engine.evict_kv())
            return
        if below_too:
            engine.apply(engine.scheduler.reset_prefix_cache(evicts=False))
        else:
            await self._guarded(engine.connections.evict_all())
        log.info("Reset the prefix cache")

    @_shielded
    async def load(self, check: Callable[[], Update], version: str | None, complete: bool | None = None) -> str:
        """Loads the weight files that `check` approves, and returns the new version. Steps go on during `check`.

        `complete` says whether the update ends with these files. If it is None, it does if they hold every weight.
        """
        check_version(version)
        try:
            update = await asyncio.to_thread(check)
        except StartupError as error:
            raise InvalidRequest(f"{error}. No weight has changed") from None
        lacking = [name for name in self._store.weights.of_text if name not in update.places]
        async with self._turn("Weight update"):
            # Only now can this be known: a resume may have come while the files were received or checked.
            if lacking and not complete and not self.waiting_for:
                raise WrongState(
                    f"the update lacks {len(lacking)} of the model's weights, such as {lacking[0]}, so requests would "
                    "run on a mixture of old and new ones. /pause before sending parts, or add complete=true if this "
                    "part is the whole update. No weight has changed"
                )
            await self._write(lambda: self._in_thread(partial(self._store.read, update)))
            self._store.advance(version)
            if complete is not None or not lacking:
                self._awaits_part = complete is False
            return self._store.version

    @_shielded
    async def update(self, write: Callable[[], Awaitable[None]], version: str | None) -> str:
        """Runs `write` while no step runs, and returns the new version."""
        check_version(version)
        async with self._turn("Weight update"):
            await self._write(write)
            self._store.advance(version)
            return self._store.version

    @_shielded
    async def start_update(self) -> Parts:
        """Opens an update that comes in parts. Steps go on until the first is written.

        The weights that it writes count as missing until it finishes. So if it fails, or its sender dies, or another
        update takes its place, no step runs until they have been written again.
        """
        async with self._turn("Start of a weight update"):
            self._parts = Parts()
            return self._parts

    @_shielded
    async def write_part(self, parts: Parts | None, tensors: NamedTensors) -> None:
        """Reads `tensors` on a thread, while no step runs."""
        async with self._turn("Part of a weight update"):
            written = self._open_update(parts).written
            await self._write(lambda: self._in_thread(lambda: written.update(self._store.write_part(tensors))))
            self._parts = parts

    @_shielded
    async def finish_update(self, parts: Parts | None, version: str | None) -> str:
        """Lets the weights that the parts wrote be served, and returns their version."""
        check_version(version)
        async with self._turn("Finish of a weight update"):
            written, self._parts = self._open_update(parts).written, None
            if written:
                self._store.confirm(written)
                self._store.advance(version)
                self._awaits_part &= not written.issuperset(self._store.weights.of_text)
            return self._store.version

    @_shielded
    async def rename_weights(self, version: str) -> None:
        check_version(version)
        async with self._turn("Change of the weight version"):
            self._store.advance(version)

    def close(self) -> None:
        """Releases all memory for good. This blocks, and the engine must have stopped."""
        self._engine.executor.end_ranks()  # first, since any thread may be waiting for one of them
        self._worker.shutdown()
        self._engine.executor.close()
        self._engine.adapters.close()
        close_connectors(self._engine.connections.connectors)  # before the pool goes, which they may have registered
        self._residency.close()

    @asynccontextmanager
    async def _turn(self, call: str, timed: str | None = None) -> AsyncIterator[None]:
        """Runs one call while no other runs, and logs the state that it leaves."""
        async with self._lock:
            self._engine.check_alive()
            started = time.monotonic()
            try:
                yield
            except BaseException:
                log.warning("%s has failed. %s", call, self._state())
                raise
            finally:
                self._settle()
            seconds = time.monotonic() - started
            log.info("%s took %.2f s. %s", call, seconds, self._state())
            if timed:
                self._engine.meter.metrics.sleep_seconds[timed].observe(seconds)

    def _state(self) -> str:
        steps = f"wait for {', '.join(self.waiting_for)}" if self.waiting_for else "run"
        steps = "have ended" if self._engine.error else steps
        return f"The weight version is {self._store.version!r}, and steps {steps}"

    def _settle(self) -> None:
        self.is_sleeping = bool(self.waiting_for)
        if not self.is_sleeping:
            self._level = self._aborted_by = None
            self._engine.resume()
        else:
            self._engine.connections.paused()
        metrics = self._engine.meter.metrics
        metrics.sleep_level = 0 if self._store.missing and self._level is None else self._level
        metrics.is_deferring = self.is_sleeping

    def _open_update(self, parts: Parts | None) -> Parts:
        if parts is None or parts is not self._parts:
            raise WrongState(
                "no update is open: none was started, a part of it failed, or its weights were replaced or dropped "
                "meanwhile. Call /start_weight_update, and send all its parts again"
            )
        return parts

    async def _write(self, write: Callable[[], Awaitable[None]]) -> None:
        """Writes new weights while no step runs. If the engine is asleep, only the weights' memory is restored."""
        self._parts = None
        await self._engine.halt()
        if not self._residency.has_weights:
            await self._move(partial(self._residency.restore, weights=True, kv=False))
        self._residency.weights_change()
        self._engine.drop_kv()
        try:
            await write()
        except StartupError as error:
            count = len(self._store.missing)
            state = f"{count} weights must be sent again before any request runs" if count else "Nothing has changed"
            raise InvalidRequest(f"{error}. {state}") from None

    async def _halt(self, mode: str, call: str) -> None:
        if mode == "wait":
            await self._engine.finish_begun()
        elif mode == "abort" and call != self._aborted_by:  # a repeated call spares requests queued since then
            self._aborted_by = call
            self._engine.abort()
        await self._engine.halt()

    async def _move(self, work: Callable[[], None]) -> None:
        with self._in_time():
            await self._in_thread(work)

    async def _in_thread(self, work: Callable[[], None]) -> None:
        with self._or_fail(), self._engine.profiler.other_work():
            await asyncio.get_running_loop().run_in_executor(self._worker, work)

    async def _guarded(self, work: Awaitable[None]) -> None:
        with self._in_time(), self._or_fail():
            await work

    @contextmanager
    def _in_time(self) -> Iterator[None]:
        """Fails the engine if the block outlasts --stall-timeout. Use it for waits on the device or with deadlines."""
        seconds = self._engine.watchdog.timeout_s
        reason = f"the engine has stalled: moving memory took over {seconds:g} s (--stall-timeout)"
        alarm = asyncio.get_running_loop().call_later(seconds, self._engine.fail, reason)
        try:
            yield
        finally:
            alarm.cancel()

    @contextmanager
    def _or_fail(self) -> Iterator[None]:
        try:
            yield
        except (StartupError, NotEnoughMemory):
            raise
        except Exception as error:  # what is resident and what it holds can no longer be known
            log.exception("The engine has failed")
            self._engine.fail(reason := f"the engine has failed: {error!r}")
            raise EngineStopped(reason) from None

    def _forget(self, call: asyncio.Task[Any]) -> None:
        self._calls.remove(call)
        self._changed.set()
        if not call.cancelled():
            call.exception()  # marks the error as retrieved, since the caller may have been cancelled


def check_version(version: object) -> None:
    if version is not None and not (
        isinstance(version, str) and version.isprintable() and 0 < len(version) <= _MAX_VERSION_LENGTH
    ):
        message = f"a weight version is a text of 1 to {_MAX_VERSION_LENGTH} printable characters"
        raise InvalidRequest(message, "weight_version")


def _check_mode(mode: str) -> None:
    if mode not in MODES:
        raise InvalidRequest(f"mode must be one of {', '.join(MODES)}, not {mode!r}", "mode")
