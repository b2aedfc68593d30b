"""Runs the rows of the table on one server with one model."""

import os
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from bench.compare.results import EMPTY_CACHES, FILLED_CACHES, ROWS, Entry
from bench.harness.load import Run, Target, measure, warm_up
from bench.harness.readings import spell
from bench.harness.servers import Server
from bench.workloads import WORKLOADS

_CACHES = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "VLLM_CACHE_ROOT": "vllm"}
_RESTARTS = 1  # a row that kills the server should not fail the others, but starts are slow
_RECOVERY_S = 10  # for a server to answer again after a row has failed


@dataclass(frozen=True)
class Comparison:
    """The settings that all trials share."""

    rows: list[str]  # in the table's order, so `start` comes first
    url: str
    vocab_size: int
    repeat: int
    timeout: float
    logs: Path
    caches: Path


class Trial:
    def __init__(self, comparison: Comparison, server: str, command: str, model: str, checkpoint: str | None) -> None:
        self._comparison, self._subject, self._source = comparison, (server, model), (command, checkpoint)
        name = f"{server}@{model}".replace(" ", "_")
        self._cache, self._log = comparison.caches.resolve() / f"cache-{name}", comparison.logs / f"{name}.log"
        # Not str.format, since commands hold JSON; and after the split, since paths hold spaces.
        words = [word.replace("{model}", checkpoint or "") for word in shlex.split(command)]
        words = [word.replace("{cache}", str(self._cache)) for word in words]
        environment = {variable: str(self._cache / folder) for variable, folder in _CACHES.items()}
        self._server = Server(words, comparison.url, self._log, environment)
        self._up, self._starts_left, self._last_error = False, 1 + _RESTARTS, ""

    def run(self, record: Callable[[Entry], None]) -> bool:
        """Passes each row to `record` as it ends. Returns whether all rows succeeded."""
        if "start" in self._comparison.rows and self._cache.exists():
            shutil.rmtree(self._cache)
        self._cache.mkdir(parents=True, exist_ok=True)
        succeeded = True
        try:
            for row in self._comparison.rows:
                entry = self._run_row(row)
                record(entry)
                succeeded &= entry.error is None
                if entry.error and self._up and not self._server.answers(_RECOVERY_S):
                    self._stop()
        finally:
            self._stop()
        return succeeded

    def _run_row(self, row: str) -> Entry:
        comparison, workload = self._comparison, WORKLOADS.get(row)
        date, cpus = datetime.now(UTC).isoformat(timespec="seconds"), len(os.sched_getaffinity(0))
        entry = Entry(*self._subject, row, *self._source, date, cpus, workload.parameters() if workload else None)
        try:
            if workload is None:
                entry.runs.append(self._time_starts())
                return entry
            if not self._up:
                self._start_for_workloads()
            target = Target(comparison.url, self._server.model, comparison.vocab_size)
            warm_up(target, workload, comparison.timeout)
            for _ in range(comparison.repeat):
                entry.runs.append(measure(target, workload, comparison.timeout))
                self._show(row, entry.runs[-1])
        except RuntimeError as error:
            entry.error = str(error)
            self._say(row, f"failed: {error} (see {self._log})")
        return entry

    def _time_starts(self) -> Run:
        run = {}
        for figure, start in ((EMPTY_CACHES, self._start), (FILLED_CACHES, self._start_for_workloads)):
            self._stop()
            run[figure.key] = round(start(), 2)
            self._show("start", {figure.key: run[figure.key]})
        return run

    def _start_for_workloads(self) -> float:
        if not self._starts_left:
            raise RuntimeError(self._last_error or "the server has stopped answering twice, and is not started again")
        self._starts_left -= 1
        return self._start()

    def _start(self) -> float:
        try:
            seconds = self._server.start(self._comparison.timeout)
        except RuntimeError as error:
            self._starts_left, self._last_error = 0, str(error)
            self._stop()
            raise
        self._up = True
        return seconds

    def _stop(self) -> None:
        self._up = False
        self._server.stop()

    def _show(self, row: str, run: Run) -> None:
        self._say(row, "; ".join(f"{spell(run[f.key])} {f.label}" for f in ROWS[row] if f.key in run))

    def _say(self, row: str, text: str) -> None:
        print(f"{', '.join(self._subject)}, {row}: {text}", flush=True)
