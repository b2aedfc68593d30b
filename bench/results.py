"""What bench.compare has measured, as kept in results.json."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from bench.load import Run


@dataclass
class Entry:
    """One row, of one server, on one model."""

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
            raise ValueError(f"{path} does not hold results of bench.compare: {error!r}") from None

    def write(self, path: Path) -> None:
        draft = path.with_suffix(".draft")  # a kill in mid-write must not cost the earlier rows
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n")
        draft.replace(path)

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(entry.model for entry in self.entries))

    def find(self, server: str, model: str, row: str) -> Entry | None:
        return next((e for e in self.entries if (e.server, e.model, e.row) == (server, model, row)), None)

    def put(self, entry: Entry) -> None:
        if entry.server not in self.servers:
            self.servers.append(entry.server)
        if old := self.find(entry.server, entry.model, entry.row):
            self.entries[self.entries.index(old)] = entry
        else:
            self.entries.append(entry)

    def put_first(self, server: str) -> None:
        self.servers = list(dict.fromkeys([server, *self.servers]))
