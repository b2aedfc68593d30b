"""Times the executor's steps on a GPU, without HTTP or a scheduler, and shows which kernels the time goes to."""

import argparse
import asyncio
import itertools
import json
import re
import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from bench.checkpoint import write_checkpoint
from bench.shapes import SHAPES
from bench.workloads import CLOSED_LOOPS
from monoserve.core.flags import make_settings
from monoserve.core.plan import Arrival, CatchUp, Drafting, PageWrite, Plan, RowSampling, SharedRun
from monoserve.core.request import Request
from monoserve.core.sampling import SamplingParams
from monoserve.engine.build import load_model
from monoserve.runner.executor import Executor, Launched
from monoserve_kernels.delta_net.layout import FOLD

_STEPS = 24
_USUAL = [
    *("1x256", "2x256", "4x256", "8x256", "16x256", "1x32000", "64x1152", "256x256", "64x1152+448", "4096+4096"),
    *("1x48x12032/1280", "16x16x4032/256", "24@38000", "8192@22000"),
]
_STEPS_HELP = (
    "64x1152+448 is 64 streams at 1152 tokens, and a prompt; 24@38000 is a prompt after cached tokens; 2x16x4032/256 is"
    " 2 groups of 16 streams that share 4032 tokens and own 256; 1x256:4 is one stream with 4 draft tokens"
)


class Member(NamedTuple):
    cached: int
    new: int


class Mix(NamedTuple):
    decoding: list[Member]
    prompts: list[Member]
    groups: list[tuple[int, int, int]]  # the first stream, the end stream, and the tokens that they share
    depth: int = 0  # draft tokens of each decoding request


def parse_mix(text: str) -> Mix:
    members, _, depth = text.partition(":")
    mix = Mix([], [], [], int(depth or 0))
    for part in members.split("+"):
        match re.sub(r"[1-9]\d*", "N", part), [int(number) for number in re.findall(r"\d+", part)]:
            case "N", [new]:
                mix.prompts.append(Member(0, new))
            case "N@N", [new, cached]:
                mix.prompts.append(Member(cached, new))
            case "NxN", [streams, length]:
                mix.decoding.extend([Member(length - 1, 1)] * streams)
            case "NxNxN/N", [groups, streams, shared, own]:
                for _ in range(groups):
                    mix.groups.append((len(mix.decoding), len(mix.decoding) + streams, shared))
                    mix.decoding.extend([Member(shared + own - 1, 1)] * streams)
            case _:
                raise ValueError(f"{part!r} is no part of a step. For example, {_STEPS_HELP}")
    return mix


def random_executor(shape: str, **settings: object) -> Executor:
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), SHAPES[shape], weights=False)
        chosen = {"model": folder, "device": "cuda", "load_format": "dummy"} | settings
        return load_model(make_settings(chosen)).engine.executor


def _randomize_pool(executor: Executor) -> None:
    """Zeros would draw less power, and so run faster. An earlier step's recurrent states, read as KV, would be NaN."""
    for pages in executor._worker.model.context.kv.pool.split(16):  # FP8 cannot be drawn in place
        pages.copy_(torch.randn_like(pages, dtype=executor.dtype))
    torch.cuda.synchronize()


def plans(executor: Executor, mix: Mix, params: SamplingParams) -> Iterator[Plan]:
    """Yields the mix's steps. Decoding requests continue from step to step, and the prompts arrive anew in each."""
    pages, size, tables = itertools.count(), executor.capacity.block_size, len(executor.capacity.policies)
    members, arrivals = mix.decoding + mix.prompts, []
    writes: list[PageWrite] = []
    streams, growth = len(mix.decoding), 2 * _STEPS * (mix.depth + 1)
    runs = tuple(SharedRun(first, end, 0, tokens // size) for first, end, tokens in mix.groups if tokens >= size)
    followers = {row: run for run in runs for row in range(run.first_member + 1, run.end_member)}
    for row, (cached, new) in enumerate(members):
        state: list[int] = []
        if policy := executor.capacity.recurrent:  # a state can begin only at a multiple of FOLD tokens
            cached, state = cached // FOLD * FOLD, [*itertools.islice(pages, policy.snapshot_pages + policy.log_pages)]
        request = Request(torch.randint(100_000, (cached + new,)).tolist(), params, _STEPS, row, frozenset(), 0, "")
        arrivals.append(Arrival(row, request.prompt, (), cached, RowSampling.of(request), state_pages=state))
        for table in range(tables):
            run = followers.get(row)
            shared = writes[run.first_member * tables + table].pages[: run.end_block] if run else []
            own = itertools.islice(pages, (cached + new + growth) // size + 1 - len(shared))
            writes.append(PageWrite(row, table, 0, [*shared, *own]))
    rows, counts = tuple(range(len(arrivals))), (mix.depth + 1,) * streams + tuple(new for _, new in mix.prompts)
    limits = executor.capacity
    if (
        next(pages) > limits.num_blocks
        or len(rows) > limits.max_num_seqs
        or sum(counts) > limits.max_num_batched_tokens
        or max(map(sum, members)) + growth > limits.max_model_len
        or mix.depth > limits.max_depth
        or (mix.depth and len(rows) + streams * mix.depth > limits.max_verified)
    ):
        raise ValueError(f"the step is too large for {limits}")
    _randomize_pool(executor)
    catch_ups = tuple(CatchUp(row, 2) for row in range(streams))
    drafting = Drafting(streams, mix.depth, catch_ups) if mix.depth else Drafting()
    yield Plan(rows, counts, tuple(arrivals), tuple(writes), drafting=drafting, shared=runs)
    again = tuple(arrivals[streams:]), tuple(writes[streams * tables :])
    yield from itertools.repeat(Plan(rows, counts, *again, drafting=drafting, shared=runs))


async def _run(executor: Executor, steps: Iterator[Plan], count: int) -> list[float]:
    """Runs `count` steps with two in flight, and returns the time at which each one finished."""
    in_flight: deque[Launched] = deque([executor.launch(next(steps))])
    landed = []
    for left in reversed(range(count)):
        if left:
            in_flight.append(executor.launch(next(steps)))
        await executor.wait(in_flight[0])
        executor.result(in_flight.popleft())
        landed.append(time.perf_counter())
    return landed


def step_ms(executor: Executor, mix: Mix, params: SamplingParams) -> float:
    landed = asyncio.run(_run(executor, plans(executor, mix, params), _STEPS))[3:-1]
    return 1e3 * (landed[-1] - landed[0]) / (len(landed) - 1)


def kernel_ms(executor: Executor, mix: Mix, params: SamplingParams) -> dict[str, float]:
    """Returns each kernel's time in a step. PDL overlaps kernels, so each counts from the end of the one before."""
    steps, count = plans(executor, mix, params), 3
    asyncio.run(_run(executor, steps, 2))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        asyncio.run(_run(executor, steps, count))
    events = [e for e in profile.events() or () if e.device_type.name == "CUDA" and not e.name.startswith("Memcpy")]
    totals, clock = Counter[str](), min(event.time_range.start for event in events)
    for event in sorted(events, key=lambda event: event.time_range.end):
        name = event.name if event.name.startswith("_") else "torch" if "at::" in event.name else "cuBLAS"
        totals[name] += event.time_range.end - max(clock, event.time_range.start)
        clock = event.time_range.end
    return {name: microseconds / count / 1e3 for name, microseconds in totals.most_common()}


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("steps", nargs="*", default=_USUAL, help=_STEPS_HELP)
    parser.add_argument("--sampled", action="store_true", help="temperature 0.7, top_p 0.9 and top_k 50")
    parser.add_argument("--settings", type=json.loads, default={}, help='such as {"quantization": "fp8"}')
    args = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    params = SamplingParams(**CLOSED_LOOPS["sampled"].sampling) if args.sampled else SamplingParams(temperature=0)
    try:
        mixes = {text: parse_mix(text) for text in args.steps}
        executor = random_executor(args.shape, **args.settings)
        # Once it has run, the profiler slows every launch, so all timing comes first.
        times = {text: step_ms(executor, mix, params) for text, mix in mixes.items()}
    except ValueError as error:
        parser.error(str(error))
    print(torch.cuda.get_device_name())
    for text, mix in mixes.items():
        shares = ", ".join(f"{name} {ms:.3f}" for name, ms in kernel_ms(executor, mix, params).items())
        print(f"{text}: {times[text]:.3f} ms; {shares}", flush=True)
