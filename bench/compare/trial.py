"""Runs the rows of the table on servers, each of which has one model."""

import shlex
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from bench.compare.results import EMPTY_CACHES, FILLED_CACHES, ROWS, Entry
from bench.harness.client import Target
from bench.harness.load import Run, measure, warm_up
from bench.harness.readings import spell
from bench.harness.script import run_seed
from bench.harness.servers import Server
from bench.workloads import Workload, sized

_CACHES = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "VLLM_CACHE_ROOT": "vllm"}
_FILLED = "filled"  # a file among a server's caches, once a start with them has succeeded
_RESTARTS = 1  # a row that kills the server should not fail the others, but starts are slow
_RECOVERY_S = 10  # for a server to answer again after a row has failed


@dataclass(frozen=True)
class Comparison:
    """The settings that all trials share."""

    rows: list[str]
    stretches: list[float]
    repeat: int
    timeout: float
    start_timeout: float
    settle_s: float
    logs: Path
    caches: Path


class Model(NamedTuple):
    label: str
    checkpoint: str | None
    vocab_size: int
    rate: float  # of `arrivals`
    kv_gib: float | None


class Trial:
    """One server with one model. Its owner must call `stop`."""

    def __init__(self, comparison: Comparison, server: str, command: str, model: Model, url: str) -> None:
        self._comparison, self._name, self._command, self._model = comparison, server, command, model
        name = f"{server}@{model.label}".replace(" ", "_")
        self._cache, self._log = comparison.caches.resolve() / f"cache-{name}", comparison.logs / f"{name}.log"
        values = {"model": model.checkpoint or "", "cache": self._cache, "port": urlsplit(url).port or 80}
        values["kv_bytes"] = round((model.kv_gib or 0) * 2**30)
        # Not str.format, since commands hold JSON; and after the split, since paths hold spaces.
        words = shlex.split(command)
        for placeholder, value in values.items():
            words = [word.replace(f"{{{placeholder}}}", str(value)) for word in words]
        environment = {variable: str(self._cache / folder) for variable, folder in _CACHES.items()}
        self._server = Server(words, url, self._log, environment)
        self._launched, self._up, self._starts_left, self._last_error = False, False, 1 + _RESTARTS, ""
        self._warm_rows: set[str] = set()

    def run(self, row: str, stretch: float) -> Entry:
        """Runs one row, on a server that it starts if need be. A failure is kept in the entry."""
        model, workload = self._model, None if row == "start" else sized(row, stretch, self._model.rate)
        entry = Entry.now(self._name, model.label, row, self._command, model.checkpoint, workload, stretch)
        entry.kv_gib = model.kv_gib
        try:
            if workload:
                self._measure(entry, workload)
            else:
                entry.runs.append(self._time_starts())
        except RuntimeError as error:
            entry.error = str(error)
            self._say(row, f"failed: {error} (see {self._log})")
            if self._up and not self._server.answers(_RECOVERY_S):
                self.stop()
        return entry

    def launch(self) -> None:
        """Starts the process, unless it runs or has been given up, and does not wait for it."""
        if not self._launched and self._starts_left:
            self._cache.mkdir(parents=True, exist_ok=True)
            self._server.launch()
            self._launched, self._starts_left = True, self._starts_left - 1

    def wait_until_up(self) -> float:
        """Returns the seconds since the launch, or raises RuntimeError. A server that cannot start is given up."""
        if not self._launched:
            raise RuntimeError(self._last_error or "the server has stopped answering twice, and is not started again")
        try:
            seconds = self._server.wait_for_answer(self._comparison.start_timeout)
        except RuntimeError as error:
            self._starts_left, self._last_error = 0, str(error)
            self.stop()
            raise
        self._up = True
        (self._cache / _FILLED).touch()
        return seconds

    def stop(self) -> None:
        self._launched = self._up = False
        self._warm_rows.clear()
        self._server.stop()

    def _measure(self, entry: Entry, workload: Workload) -> None:
        if not self._up:
            self.launch()
            self.wait_until_up()
        target, timeout = Target(self._server.url, self._server.model, self._model.vocab_size), self._comparison.timeout
        if entry.row not in self._warm_rows:
            warm_up(target, workload, timeout)
            self._warm_rows.add(entry.row)
        for number in range(self._comparison.repeat):
            entry.runs.append(measure(target, workload, timeout, run_seed(entry.row, entry.stretch, number)))
            self._show(entry.row, entry.runs[-1], "" if entry.stretch == 1 else f" at a stretch of {entry.stretch:g}")

    def _time_starts(self) -> Run:
        """Leaves the server running. Caches that an earlier command has filled are kept, and save the slow start."""
        figures = [FILLED_CACHES]
        if not (self._cache / _FILLED).exists():
            if self._cache.exists():
                shutil.rmtree(self._cache)
            figures.insert(0, EMPTY_CACHES)
            self._starts_left += 1
        run: Run = {EMPTY_CACHES.key: None}
        for figure in figures:
            self.stop()
            self.launch()
            run[figure.key] = round(self.wait_until_up(), 2)
            self._show("start", {figure.key: run[figure.key]})
        return run

    def _show(self, row: str, run: Run, detail: str = "") -> None:
        self._say(row + detail, "; ".join(f"{spell(run[f.key])} {f.label}" for f in ROWS[row] if f.key in run))

    def _say(self, row: str, text: str) -> None:
        print(f"{self._name}, {self._model.label}, {row}: {text}", flush=True)


def run_together(comparison: Comparison, trials: list[Trial], record: Callable[[Entry], None]) -> None:
    """Keeps the trials' servers up side by side, and runs each row on one after the other.

    Nothing is timed while another server starts, so with `start` among the rows they start one at a time.
    """
    with ExitStack() as stack:
        for trial in trials:
            stack.callback(trial.stop)
            if "start" in comparison.rows:
                record(trial.run("start", 1))
            else:
                trial.launch()
        for trial in trials:
            with suppress(RuntimeError):  # each of its rows will record the error
                trial.wait_until_up()
        time.sleep(comparison.settle_s)
        for stretch in comparison.stretches:
            for row in (row for row in comparison.rows if row != "start"):
                for trial in trials:
                    record(trial.run(row, stretch))
