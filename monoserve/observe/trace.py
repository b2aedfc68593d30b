"""Summarises where the time went in a Chrome trace that torch exported."""

import bisect
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from monoserve.observe.labels import STAGES, STREAMS

_TOP = 12
_ROW_NAME = re.compile(rb'("name": "thread_name",[^{}]*?"pid": (\d+),\s*"tid": (-?\d+),\s*"args": \{\s*"name": ")[^"]*')


class _Event(Struct, gc=False):
    name: str = ""
    cat: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0  # microseconds
    dur: float = 0

    @property
    def end(self) -> float:
        return self.ts + self.dur


class _File(Struct):
    events: list[_Event] = msgspec.field(name="traceEvents")


class Trace:
    """A parsed trace.

    On a CPU, the compute stream's thread counts as the GPU, and torch's operations as its kernels.
    """

    def __init__(self, text: bytes) -> None:
        self._text = text
        self._by_kind: dict[str, list[_Event]] = {}
        for event in msgspec.json.decode(text, type=_File).events:
            self._by_kind.setdefault(event.cat, []).append(event)
        self._labels = self._by_kind.get("user_annotation", [])
        self._rows: dict[tuple[int | str, int | str], str] = {}
        for event in self._by_kind.get("gpu_user_annotation") or self._labels:
            if (stream := event.name.partition(": ")[0]) in STREAMS:
                self._rows[event.pid, event.tid] = f"{stream} stream"
        self._rows |= {(event.pid, event.tid): "event loop" for event in self._labels if event.name == "launch"}

    def with_named_rows(self) -> bytes:
        def rename(found: re.Match[bytes]) -> bytes:
            name = self._rows.get((int(found[2]), int(found[3])))
            return found[1] + name.encode() if name else found[0]

        return _ROW_NAME.sub(rename, self._text)

    def summary(self) -> dict[str, Any]:
        """Returns a summary of the time from the first step's launch to the last step's commit."""
        launches = [event for event in self._labels if event.name == "launch"]
        # Launches cannot be counted: a step with a grammar has two.
        steps = sum(event.name.startswith("step ") for event in self._labels)
        if not steps:
            return {"steps": 0, "seconds": 0, "gpu_idle_share": None, "host_ms_per_step": None, "top_kernels": []}
        start = min(event.ts for event in launches)
        span = max(event.end for event in self._labels if event.name in ("launch", "commit")) - start
        on_gpu = "kernel" in self._by_kind
        kernels, copies = (
            [
                event
                for kind in (("kernel", "gpu_memcpy", "gpu_memset") if on_gpu else ("cpu_op",))
                for event in self._by_kind.get(kind, [])
                if self._rows.get((event.pid, event.tid)) == f"{stream} stream" and start <= event.ts <= start + span
            ]
            for stream in ("compute", "copy")
        )
        busy = _union(kernels if on_gpu else (e for e in self._labels if e.name.startswith("compute: ")))
        busy_us = sum(end - begin for begin, end in busy)
        host = {stage: sum(event.dur for event in self._labels if event.name == stage) for stage in STAGES}
        host["total"] = sum(host.values())
        return {
            "steps": steps,
            "seconds": round(span / 1e6, 4),
            "gpu_ms_per_step": round(busy_us / steps / 1e3, 3),
            "gpu_idle_share": round(max(1 - busy_us / span, 0), 4),
            "host_ms_per_step": {stage: round(us / steps / 1e3, 3) for stage, us in host.items()},
            "copy_overlap_share": round(_share_within(copies, busy), 4),
            "top_kernels": _top(kernels, busy_us),
        }


def as_table(summary: dict[str, Any]) -> str:
    lines = [f"{name}: {value}" for name, value in summary.items() if name != "top_kernels"]
    lines += ["", f"{'share':>6} {'ms':>10} {'calls':>7}  kernel"]
    lines += ["{share:6.1%} {ms:10.3f} {calls:7}  {name}".format(**kernel) for kernel in summary["top_kernels"]]
    return "\n".join(lines) + "\n"


def _top(kernels: list[_Event], busy_us: float) -> list[dict[str, Any]]:
    """Returns the kernels that took the most time.

    Kernels overlap under PDL, so each is charged from the end of the previous one.
    """
    spent: dict[str, float] = {}
    calls, clock = Counter[str](), 0.0
    for event in sorted(kernels, key=lambda event: (event.ts, -event.dur)):
        if event.end > clock or event.cat != "cpu_op":  # a nested CPU operation counts as part of the outer one
            spent[event.name] = spent.get(event.name, 0) + max(event.end - max(clock, event.ts), 0)
            calls[event.name] += 1
            clock = max(clock, event.end)
    return [
        {"name": name, "calls": calls[name], "ms": round(us / 1e3, 3), "share": round(us / busy_us, 4)}
        for name, us in sorted(spent.items(), key=lambda item: -item[1])[:_TOP]
    ]


def _union(events: Iterable[_Event]) -> list[tuple[float, float]]:
    spans: list[tuple[float, float]] = []
    for begin, end in sorted((event.ts, event.end) for event in events):
        if spans and begin <= spans[-1][1]:
            spans[-1] = (spans[-1][0], max(spans[-1][1], end))
        else:
            spans.append((begin, end))
    return spans


def _share_within(events: list[_Event], spans: list[tuple[float, float]]) -> float:
    """Returns the share of the events that overlap one of the spans."""
    ends = [end for _, end in spans]
    following = ((event, bisect.bisect_right(ends, event.ts)) for event in events)
    return sum(at < len(spans) and spans[at][0] < event.end for event, at in following) / max(len(events), 1)
