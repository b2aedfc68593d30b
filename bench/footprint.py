"""The memory that a server holds, in MiB."""

import subprocess
from collections import Counter
from pathlib import Path

from bench.server import Server

_RESIDENT = {"VmRSS": "resident", "RssAnon": "anonymous", "RssShmem": "shared", "RssFile": "files"}


def _sizes(path: str) -> dict[str, float]:
    lines = (line.split() for line in Path(path).read_text().splitlines())
    return {words[0].removesuffix(":"): int(words[1]) / 1024 for words in lines if words[-1:] == ["kB"]}


def _in_use() -> Counter[str]:
    """On the whole machine, and on its GPUs if it has any."""
    host = _sizes("/proc/meminfo")
    used = Counter(machine=round(host["MemTotal"] - host["MemAvailable"]))
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    try:
        cards = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return used
    used["gpu"] = sum(map(int, cards))
    return used


def stop_and_weigh(server: Server) -> dict[str, int]:
    """What its processes had resident, and what the machine and the GPU got back when they ended.

    Pinned pages count as anonymous or as shared, by how they were made. Those that a driver maps by itself count as
    neither, and show only in the machine's figure, which anything else that is running disturbs.
    """
    processes = [_sizes(f"/proc/{pid}/status") for pid in server.pids()]
    if not processes:
        raise RuntimeError("the server has exited")
    resident = {name: round(sum(sizes.get(key, 0) for sizes in processes)) for key, name in _RESIDENT.items()}
    freed = _in_use()
    server.stop()
    freed.subtract(_in_use())
    return resident | freed
