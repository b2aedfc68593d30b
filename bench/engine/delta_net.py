"""Times one gated delta net layer on a GPU, from the convolution to the gated norm.

A batch is written as members x tokens, with + between its kinds of member: `64x1+1x448`. Members of up to 8 tokens are
at every distance from their checkpoints, and those with several tokens are drafting. Longer members are new prompts.
The roofline counts each token's inputs and output, one read of each checkpoint, and one write of each that moves.

--sweep also times other tile sizes, in columns. The best belong in kernels/monoserve_kernels/delta_net/tiles.py.
"""

import argparse
import itertools
import json
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bench.engine.kernels import ceilings, seconds_each
from monoserve_kernels.delta_net.cut import cut_delta_work
from monoserve_kernels.delta_net.layer import launch_delta_net
from monoserve_kernels.delta_net.layout import FOLD, TAPS, DeltaInputs, DeltaRows, DeltaShape, DeltaWeights, LayerState
from monoserve_kernels.delta_net.tiles import Tiles, choose_tiles
from monoserve_kernels.delta_net.work import SHORT, DeltaWork
from monoserve_kernels.operation import ceil_div
from monoserve_kernels.state import Batch, Drafts

_BATCHES = ["1x1", "16x1", "64x1", "256x1", "1x5", "64x5", "64x1+1x448", "1x128", "1x2048", "8x1024", "1x8192"]
_PAGE_BYTES = 2**21
_COLD_BYTES = 2**28
_ALTERNATIVES: list[dict[str, int]] = [
    {"short_prefetch": 0},
    {"short_programs": 4},
    {"short_programs": 64, "short_prefetch": 0},
    {"short_warps": 8, "short_registers": 128},
    {"short_warps": 8, "short_programs": 1},
    {"crowd_cells": 1},
    {"crowd_cells": 2**30},
    {"probe_warps": 2, "probe_registers": 128},
    {"probe_warps": 4, "probe_registers": 64},
    {"probe_prefetch": 0},
    {"crowd_warps": 16, "crowd_registers": 64},
    {"fold_rows": 32},
    {"convolve_run": 4, "convolve_warps": 8},
    {"convolve_run": 16, "convolve_warps": 2},
    {"solve_registers": 255},
    {"solve_warps": 8, "solve_registers": 128},
    {"scan_stages": 2},
    {"scan_rows": 128, "scan_warps": 8},
    {"scan_rows": 32},
    {"finish_warps": 4},
]


def _parse(text: str) -> list[int]:
    """Returns each member's number of tokens."""
    return [int(tokens) for kind in text.split("+") for n, tokens in [kind.split("x")] for _ in range(int(n))]


def prepare(counts: list[int], heads: int, device: str) -> tuple[list[Callable[..., None]], int]:
    """Returns a call for each of several layers, which takes the tiles, and the bytes that each must move."""
    depth = counts[0] - 1 if counts[0] <= SHORT else 0
    shape, members, tokens = DeltaShape(16, heads, 128, 128, torch.bfloat16, depth), len(counts), sum(counts)
    layers = max(4, min(ceil_div(_COLD_BYTES, members * heads * shape.checkpoint_bytes), 32))

    def ints(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    def random(*sizes: int) -> Tensor:
        return torch.randn(sizes, dtype=shape.dtype, device=device)

    needs = [ceil_div(layers * heads, _PAGE_BYTES // size) for size in (shape.checkpoint_bytes, shape.log_bytes)]
    pages = torch.randperm(members * sum(needs), dtype=torch.int32, device=device).view(members, -1)
    saved, logged = (part.contiguous() for part in pages.split(needs, 1))
    pool = torch.zeros(pages.numel(), _PAGE_BYTES, dtype=torch.uint8, device=device)
    olds = [FOLD * (count <= SHORT) for count in counts]
    ends = [
        count + (old and old + (7 + i) % (FOLD + depth))
        for i, (old, count) in enumerate(zip(olds, counts, strict=True))
    ]
    rows = DeltaRows(saved, logged, saved, ints(olds), ints([0] * members))
    starts = [0, *itertools.accumulate(counts)]
    batch = Batch(*map(ints, ([members], [*range(members)], starts, ends, *[[0]] * 6)))
    drafts = Drafts(ints([counts.count(depth + 1)]), ints([depth]))
    work = DeltaWork.allocate(
        lambda sizes, dtype: torch.empty(sizes, dtype=dtype, device=device),
        shape,
        max_members=members,
        max_tokens=tokens,
    )
    values = heads * shape.value_size
    widths = [2 * shape.key_heads * shape.key_size + values, values, heads, heads]
    weights = DeltaWeights(random(widths[0], TAPS), random(heads).float(), random(heads).float(), random(128), 1e-6)
    out, projected = random(tokens, values), random(layers, tokens, sum(widths))
    cut_delta_work(out, batch, drafts, rows, work)
    calls: list[Callable[..., None]] = [
        partial(
            launch_delta_net,
            *(out, DeltaInputs(*projected[layer].split(widths, 1)), weights),
            *(LayerState(shape, pool, _PAGE_BYTES, rows, layer), work, tokens == members),
        )
        for layer in range(layers)
    ]
    passes = sum(bool(old) + (new > old) for old, new in zip(olds, rows.checkpoint_at.tolist(), strict=True))
    return calls, projected[0].nbytes + out.nbytes + passes * heads * shape.checkpoint_bytes


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("batches", nargs="*", default=_BATCHES)
    parser.add_argument("--heads", type=int, choices=[16, 32, 48, 64], default=32, help="value heads")
    parser.add_argument("--sweep", action="store_true", help="time a list of other tile sizes")
    parser.add_argument(
        "--tiles", type=json.loads, action="append", default=[], help=f"a JSON object with any of {Tiles._fields}"
    )
    args = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    changes = args.tiles + _ALTERNATIVES * args.sweep
    usual, (bandwidth, _) = choose_tiles(torch.bfloat16), ceilings()
    others = [usual._replace(**change) for change in changes]
    print(f"{torch.cuda.get_device_name()}: {bandwidth / 1e12:.2f} TB/s\n{usual}")
    for number, change in enumerate(changes, 1):
        print(f"{number:>3}: {change}")
    print(f"{'batch':<12}{'us':>8}{'roofline':>10}" + "".join(f"{n + 1:>8}" for n in range(len(others))))
    for text in args.batches:
        calls, moved = prepare(_parse(text), args.heads, "cuda")
        seconds, *rest = (seconds_each([partial(call, tiles) for call in calls]) for tiles in (usual, *others))
        columns = "".join(f"{each * 1e6:8.1f}" for each in rest)
        print(f"{text:<12}{seconds * 1e6:8.1f}{moved / bandwidth / seconds:10.0%}{columns}", flush=True)
