"""Counts what has happened in a soak, and records what has gone wrong."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

import aiohttp

_SHOWN = 10  # problems of each kind that are kept in full


class Kind(Enum):
    """A kind of problem. Each kind has a verdict, which holds while no such problem has occurred."""

    SERVER_ERROR = "5xx but for a full queue or budget"
    HANG = "calls past their deadline"
    WRONG_TEXT = "wrong answers"
    SURPRISE = "other surprises"  # a refused good request, an accepted bad one, a broken connection
    EXIT = "servers that ended by themselves"
    TRACEBACK = "tracebacks in the logs"


class Problem(Exception):
    def __init__(self, kind: Kind, text: str) -> None:
        super().__init__(text)
        self.kind = kind


class Ledger:
    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.num_problems = Counter[Kind]()
        self.problems: list[str] = []
        self.longest_s: dict[str, float] = {}
        self._began = time.monotonic()
        self._aborts_begun = self._aborts_ended = 0

    def problem(self, kind: Kind, text: str) -> None:
        self.num_problems[kind] += 1
        if self.num_problems[kind] <= _SHOWN:
            self.problems.append(f"{time.monotonic() - self._began:.0f} s, {kind.value}: {text}")
            print(self.problems[-1][:2000], flush=True)

    @contextmanager
    def watching(self, group: str, what: str = "") -> Iterator[None]:
        """Times a call, and turns whatever it raises into a problem, so that the soak goes on."""
        started, name = time.monotonic(), f"{group} {what}".strip()
        try:
            yield
        except Problem as problem:
            self.problem(problem.kind, f"{name}: {problem}")
        except TimeoutError:
            self.problem(Kind.HANG, f"{name}: no end after {time.monotonic() - started:.0f} s")
        except (aiohttp.ClientError, OSError, LookupError, TypeError, ValueError, RuntimeError) as error:
            self.problem(Kind.SURPRISE, f"{name}: {error!r}")
        self.longest_s[group] = max(self.longest_s.get(group, 0), round(time.monotonic() - started, 2))

    @contextmanager
    def aborting(self) -> Iterator[None]:
        self._aborts_begun += 1
        try:
            yield
        finally:
            self._aborts_ended += 1

    def mark(self) -> int:
        return self._aborts_ended

    def has_aborted_since(self, mark: int) -> bool:
        """Returns whether an abort was under way at the mark or began later. Only then may a reply end as `abort`."""
        return self._aborts_begun > mark
