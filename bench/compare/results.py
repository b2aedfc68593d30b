"""The rows of the speed table, what has been measured for them (results.json), and how two servers compare."""

import json
import os
import statistics
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from bench.harness.load import Run
from bench.workloads import OUTPUT_RATE, WORKLOADS, Figure, Workload

EMPTY_CACHES = Figure("empty_caches_s", "seconds, caches empty")
FILLED_CACHES = Figure("filled_caches_s", "seconds, caches filled")
LLM_WORKLOADS = ("agents", "agents-chat")  # `offline` runs them too, as rows with this suffix
LLM_SUFFIX = "-llm"
ROWS: dict[str, tuple[Figure, ...]] = {"start": (EMPTY_CACHES, FILLED_CACHES)} | {
    row: workload.figures
    for name, workload in WORKLOADS.items()
    for row in ([name, name + LLM_SUFFIX] if name in LLM_WORKLOADS else [name])
}


@dataclass
class Entry:
    """One row, of one server, on one model, at one stretch."""

    server: str
    model: str
    row: str
    command: str  # with its placeholders
    checkpoint: str | None  # what {model} stood for
    date: str
    cpus: int
    workload: dict[str, Any] | None  # `start` has none
    runs: list[Run] = field(default_factory=list)
    error: str | None = None
    stretch: float = 1
    kv_gib: float | None = None  # what {kv_bytes} stood for

    @classmethod
    def now(
        cls,
        server: str,
        model: str,
        row: str,
        command: str,
        checkpoint: str | None,
        workload: Workload | None,
        stretch: float,
    ) -> Self:
        """Returns the entry of a row that is about to run on this machine."""
        date, cpus = datetime.now(UTC).isoformat(timespec="seconds"), len(os.sched_getaffinity(0))
        parameters = workload.parameters() if workload else None
        return cls(server, model, row, command, checkpoint, date, cpus, parameters, stretch=stretch)


@dataclass
class Results:
    card: str | None
    servers: list[str] = field(default_factory=list)  # the first is compared with the others
    entries: list[Entry] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_text())
            return cls(content["card"], content["servers"], [Entry(**entry) for entry in content["entries"]])
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold results of `python -m bench compare`: {error!r}") from None

    def write(self, path: Path) -> None:
        draft = path.with_suffix(".draft")  # a kill in mid-write must not lose the earlier rows
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n")
        draft.replace(path)

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(entry.model for entry in self.entries))

    def by_stretch(self) -> dict[float, Self]:
        """Returns the results at each stretch, with the plain ones first."""
        stretches = sorted({entry.stretch for entry in self.entries}, key=lambda stretch: (stretch != 1, stretch))
        return {each: replace(self, entries=[e for e in self.entries if e.stretch == each]) for each in stretches}

    def find(self, server: str, model: str, row: str) -> Entry | None:
        """This and the functions below are for results at one stretch."""
        return next((e for e in self.entries if (e.server, e.model, e.row) == (server, model, row)), None)

    def put(self, entry: Entry) -> None:
        if entry.server not in self.servers:
            self.servers.append(entry.server)
        alike = self.by_stretch().get(entry.stretch)
        if alike and (old := alike.find(entry.server, entry.model, entry.row)):
            self.entries[self.entries.index(old)] = entry
        else:
            self.entries.append(entry)

    def put_first(self, server: str) -> None:
        self.servers = list(dict.fromkeys([server, *self.servers]))


def measured_rows(results: Results) -> list[str]:
    return [row for row in ROWS if any(entry.row == row for entry in results.entries)]


def median(results: Results, server: str, model: str, row: str, figure: Figure) -> float | None:
    entry = results.find(server, model, row)
    if entry is None or entry.error:
        return None
    values = [run[figure.key] for run in entry.runs]
    return None if None in values else float(statistics.median(values))


def times_better(results: Results, peer: str, model: str, row: str, figure: Figure) -> float | None:
    """Returns a ratio that is above 1 where the first server wins, or None unless both ran the same workload."""
    pair = (results.servers[0], peer)
    ours, theirs = (median(results, server, model, row, figure) for server in pair)
    workloads = [entry.workload for server in pair if (entry := results.find(server, model, row))]
    if not ours or not theirs or workloads[0] != workloads[1]:
        return None
    return ours / theirs if figure.is_rate else theirs / ours


def sampling_loss(results: Results, server: str, model: str) -> float | None:
    """Returns the fraction of its `throughput` that a server loses in `sampled`."""
    greedy, sampled = (median(results, server, model, row, OUTPUT_RATE) for row in ("throughput", "sampled"))
    return 1 - sampled / greedy if greedy and sampled else None
