"""Times each kernel alone on a GPU, and prints its share of the roofline.

The roofline is the larger of bytes over bandwidth and operations over peak rate. Both ceilings are measured first: a
sum over a large tensor, and a large product in cuBLAS. Each case cycles through enough memory to stay out of L2.
"""

import argparse
import asyncio
import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bench.engine.step import parse_mix, plans, random_executor
from bench.shapes import SHAPES
from bench.workloads import CLOSED_LOOPS
from monoserve.core.sampling import SamplingParams
from monoserve.runner.executor import Executor
from monoserve_kernels.attention.decode import decode_attention
from monoserve_kernels.attention.paged import paged_attention
from monoserve_kernels.attention.rope import rope_and_store
from monoserve_kernels.formats.dense import dense
from monoserve_kernels.products.norm import rms_norm
from monoserve_kernels.products.project import project
from monoserve_kernels.products.projection import Norm, Projection
from monoserve_kernels.sampling.sample import Segments, sample

_LAYERS = 8
_COLD_BYTES = 2**28
_ATTENTION = [
    *("1x256", "1x32000", "64x1152", "256x256", "1x48x12032/1280", "16x16x4032/256", "64x1152+448"),
    *("24@38000", "200@30000", "8192@22000", "4096+4096"),
]


class Case(NamedTuple):
    name: str
    calls: list[Callable[[], object]]  # alike, but on different memory
    num_bytes: int  # that each call must move
    operations: int = 0
    unfused: list[Callable[[], object]] | None = None  # the same through cuBLAS


def seconds_each(calls: list[Callable[[], object]]) -> float:
    calls[0]()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))) / 1e3 / len(calls)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def ceilings() -> tuple[float, float]:
    """Returns the card's bytes a second and operations a second."""
    large, (a, b, c) = _random(2**31).view(torch.float32), _random(3, 8192, 8192)
    return large.nbytes / seconds_each([large.sum]), 2 * 8192**3 / seconds_each([partial(torch.mm, a, b.T, out=c)])


def projections(executor: Executor, counts: list[int]) -> Iterator[Case]:
    c = executor._worker.model.context
    hidden, scratch = c.residual.shape[1], c.scratch
    for name, x, out in [
        ("norm + QKV", c.residual, c.qkv),
        ("output + residual", c.attended, c.residual),
        ("norm + gate/up + activation", c.residual, c.activated),
        ("down + residual", c.activated, c.residual),
    ]:
        gated, added = out is c.activated, out is c.residual
        shape, norm = (out.shape[1] * (1 + gated), x.shape[1]), None if added else Norm(_random(hidden), 1e-6)
        weights = _random(-(-_COLD_BYTES // (2 * shape[0] * shape[1])), *shape).mul_(0.02)
        x.normal_()
        for count in counts:
            args = [
                (x[:count], Projection(dense(w), None, norm, "silu" if gated else None, added), out[:count], scratch)
                for w in weights
            ]
            moved = weights[0].nbytes + x[:count].nbytes + out[:count].nbytes * (1 + added)
            ours, unfused = ([partial(run, *a) for a in args] for run in (project.kernel, project.twin))
            yield Case(f"{name}, {count}", [*ours], moved, 2 * count * weights[0].numel(), [*unfused])


def _place(executor: Executor, text: str, params: SamplingParams) -> int:
    """Runs the step that `text` describes, which leaves its batch on the device. Returns its number of tokens."""
    plan = next(plans(executor, parse_mix(text), params))
    asyncio.run(executor.wait(launched := executor.launch(plan)))
    executor.result(launched)
    return sum(plan.num_tokens)


def attention(executor: Executor) -> Iterator[Case]:
    c = executor._worker.model.context
    [(spec, (work, cos_sin))], layers = c.kv.groups.items(), [c.kv.of_layer(layer) for layer in range(_LAYERS)]
    kv_heads, size = spec.kv_heads, spec.head_size
    for text in _ATTENTION:
        mix, count = parse_mix(text), _place(executor, text, SamplingParams(temperature=0))
        qkv, out = c.qkv[:count].normal_().view(count, -1, size), c.attended[:count].view(count, -1, size)
        members, repeats = mix.decoding + mix.prompts, sum((end - first - 1) * n for first, end, n in mix.groups)
        moved = (sum(map(sum, members)) - repeats) * kv_heads * size * 4 + 2 * out.nbytes
        operations = 2 * out[0].numel() * sum(new * (2 * cached + new + 1) for cached, new in members)
        is_plain = not mix.prompts and not mix.groups
        attend = partial(decode_attention, qkv, cos_sin, None) if is_plain else partial(paged_attention, qkv)
        calls = [partial(attend, layer, c.kv.batch, work, out) for layer in layers]
        yield Case(f"attention, {text}", [*calls], moved, operations)
    ropes = [partial(rope_and_store, qkv, cos_sin, None, c.kv.batch, layer) for layer in layers]
    yield Case(f"rope + KV write, {count}", [*ropes], 2 * qkv.nbytes)
    inputs, norm = _random(_LAYERS, *c.residual.shape), Norm(_random(c.residual.shape[1]), 1e-6)
    yield Case(f"norm, {count}", [partial(rms_norm, x, norm, x) for x in inputs], 2 * c.residual.nbytes)


def sampling(executor: Executor, vocab: int) -> Iterator[Case]:
    c, rows = executor._worker.model.context, 256
    inputs, scores = _random(4, rows, vocab).mul_(2), torch.empty(rows, vocab, device="cuda")
    segments = Segments.allocate(lambda shape, dtype: torch.empty(shape, dtype=dtype, device="cuda"), rows, vocab)
    outputs = torch.empty(2, rows, dtype=torch.int32, device="cuda")
    for name, params in [
        ("greedy", SamplingParams(temperature=0)),
        ("top_k 50, top_p 0.9", SamplingParams(**CLOSED_LOOPS["sampled"].sampling)),
        ("top_p 0.9", SamplingParams(temperature=0.7, top_p=0.9)),
    ]:
        _place(executor, f"{rows}x8", params)

        def draw(logits: Tensor) -> None:
            c.kv.table.num_tokens.fill_(8)  # or the rows would count as sampled already
            sample(logits, scores, c.kv.batch, c.kv.table, segments, *outputs)

        yield Case(f"sample {name}, {rows}", [partial(draw, logits) for logits in inputs], inputs[0].nbytes)


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    unquantized = [name for name, config in SHAPES.items() if "quantization_config" not in config]
    parser.add_argument("shape", choices=[name for name in unquantized if not name.startswith(("qwen3.5", "gemma-4"))])
    shape = parser.parse_args(arguments).shape
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    bandwidth, rate = ceilings()
    print(f"{torch.cuda.get_device_name()}: {bandwidth / 1e12:.2f} TB/s, {rate / 1e12:.0f} TFLOP/s")
    settings = {"hf_overrides": {"num_hidden_layers": _LAYERS}, "max_num_batched_tokens": 8192, "max_num_seqs": 256}
    executor = random_executor(shape, enforce_eager=True, num_gpu_blocks_override=2600, **settings)
    print(f"{'kernel, tokens':<38}{'us':>9}{'TB/s':>7}{'TFLOP/s':>9}{'roofline':>10}{'cuBLAS us':>11}")
    groups = projections(executor, [1, 2, 16, 64, 256, 8192]), attention(executor)
    for case in itertools.chain(*groups, sampling(executor, SHAPES[shape]["vocab_size"])):
        seconds, floor = seconds_each(case.calls), max(case.num_bytes / bandwidth, case.operations / rate)
        rates = f"{case.num_bytes / seconds / 1e12:7.2f}{case.operations / seconds / 1e12:9.0f}"
        unfused = f"{seconds_each(case.unfused) * 1e6:11.1f}" if case.unfused else ""
        print(f"{case.name:<38}{seconds * 1e6:9.1f}{rates}{floor / seconds:10.0%}{unfused}", flush=True)
