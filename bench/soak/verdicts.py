"""Turns a soak's counts and measurements into checks that hold or fail."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from bench.soak.ledger import Kind, Ledger
from bench.soak.vitals import HOLDS, Vitals

Checkpoint = dict[str, Vitals]  # the measurements at rest after a round, by server

# How much each may grow from the end of the warm-up to the last checkpoint. A profile leaves holes in the heap that
# move resident memory by 50 MB either way, so a small leak shows in the bytes from malloc, or in the objects.
TOLERANCES = {"resident_mb": 96, "malloc_mb": 16, "torch_gpu_mb": 32}
TOLERANCES |= {"objects": 5000, "tasks": 2, "threads": 2, "descriptors": 4}
CARD_TOLERANCE = {"card_mb": 128}
# In the flood, resident memory may pass the budget by this much: the stored responses, and 256 MiB for the allocators.
BEYOND_BUDGET_MB = 512
HEALTH_MS = 200


class Wave(NamedTuple):
    kind: str
    growth_mb: int  # of resident memory, from idle to its peak
    health_p99_ms: float
    health_worst_ms: float
    num_refused: int  # because the memory budget was full


class Verdict(NamedTuple):
    holds: bool
    name: str
    figure: str

    def __str__(self) -> str:
        return f"{'ok    ' if self.holds else 'FAILED'} {self.name}: {self.figure}"


def judge_problems(ledger: Ledger) -> list[Verdict]:
    return [Verdict(not ledger.num_problems[kind], kind.value, str(ledger.num_problems[kind])) for kind in Kind]


def judge_flood(ledger: Ledger, waves: list[Wave], num_waves: int, budget_mb: int) -> list[Verdict]:
    most, answers = budget_mb + BEYOND_BUDGET_MB, ledger.counts["answers compared in the flood"]
    growth = max((wave.growth_mb for wave in waves), default=0)
    health = max((wave.health_worst_ms for wave in waves), default=0)
    refused = sum(wave.num_refused for wave in waves)
    return [
        Verdict(len(waves) == num_waves, "waves of the flood", f"{len(waves)} of {num_waves}"),
        Verdict(bool(refused and answers), "the budget filled", f"{refused} refused, {answers} ordinary answers"),
        Verdict(growth <= most, "resident memory in the flood, MiB over idle", f"{growth} of {most}"),
        Verdict(health <= HEALTH_MS, "the slowest /health in the flood, ms", f"{health:g} of {HEALTH_MS}"),
    ]


def judge(
    ledger: Ledger,
    checkpoints: list[Checkpoint],
    required: Collection[str],
    tolerances: Mapping[str, int],
) -> list[Verdict]:
    """Returns the verdicts on the rounds. Growth counts from the first checkpoint, which follows the warm-up."""
    never = [name for name in required if not ledger.counts[name]]
    return [
        *judge_problems(ledger),
        Verdict(not never, "faults and features that never occurred", f"{len(never)} of {len(required)} {never or ''}"),
        _held(checkpoints),
        *(verdict for server in ("consumer", "producer") for verdict in _flat(server, checkpoints, tolerances)),
    ]


def _held(checkpoints: list[Checkpoint]) -> Verdict:
    held = [
        f"{server} has {name} {vitals[name]:g} after round {number}"
        for number, checkpoint in enumerate(checkpoints, 1)
        for server, vitals in checkpoint.items()
        for name in (*HOLDS, "partial_files")
        if vitals.get(name)
    ]
    figure = "; ".join(held[-5:]) or f"nothing, at {len(checkpoints)} checkpoints"
    return Verdict(bool(checkpoints) and not held, "held when quiet", figure)


def _flat(server: str, checkpoints: list[Checkpoint], tolerances: Mapping[str, int]) -> Iterator[Verdict]:
    readings = [checkpoint[server] for checkpoint in checkpoints]
    readings = [vitals for vitals in readings if vitals["pid"] == readings[-1]["pid"]]
    if len(readings) < 2:
        yield Verdict(False, f"{server} is flat", "one process must be seen at two checkpoints")
        return
    for name in filter(readings[0].__contains__, tolerances):
        values = [vitals[name] for vitals in readings]
        growth, series = values[-1] - values[0], " ".join(f"{value:g}" for value in values)
        yield Verdict(growth <= tolerances[name], f"{server} {name}", f"{growth:+g} of {tolerances[name]} ({series})")
