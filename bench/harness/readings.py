"""Takes single readings of time and memory, reduces series of them, and prints them as lines of JSON or Markdown."""

import json
import math
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path


def timed_ms(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return round(1e3 * (time.perf_counter() - started), 2)


def used_mb() -> float:
    """Returns the memory in use on the whole card, as its driver counts it."""
    import torch  # not at the top: the load's client processes import this module

    free, total = torch.cuda.mem_get_info()
    return round((total - free) / 1e6, 1)


def query_gpus(field: str) -> list[str]:
    """Returns nvidia-smi's value of the field for each GPU, and an empty list on a machine without one."""
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def sizes_mib(path: str) -> dict[str, float]:
    """Returns the sizes in a file such as /proc/meminfo or /proc/PID/status, by name."""
    lines = (line.split() for line in Path(path).read_text().splitlines())
    return {words[0].removesuffix(":"): int(words[1]) / 1024 for words in lines if words[-1:] == ["kB"]}


def spread(values: list[float]) -> dict[str, float]:
    return {"median": round(statistics.median(values), 2), "min": min(values), "max": max(values)}


def p99_ms(seconds: list[float]) -> float | None:
    return round(1e3 * sorted(seconds)[math.ceil(0.99 * len(seconds)) - 1], 3) if seconds else None


def show(name: str, **figures: object) -> None:
    print(json.dumps({"what": name} | figures), flush=True)


def spell(value: float | None) -> str:
    """Formats a figure for a table, with at least three digits."""
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
