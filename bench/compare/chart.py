"""Draws the results as charts of how many times better the first server is."""

import math
from pathlib import Path

import matplotlib
import matplotlib.figure

from bench.compare.results import FILLED_CACHES, ROWS, Results, measured_rows, times_better
from bench.harness.readings import spell
from bench.workloads import CACHED, FIRST_TOKEN, INPUT_RATE, OUTPUT_RATE, PER_TOKEN, Figure

_INK = (
    "#7a7a7a"  # the chart is transparent, and this has a contrast of about 4.3 with both a white and a near-black page
)
_COLOURS = ("#2f81f7", "#d97706", "#2da44e", "#bf5af2")
_BAND = 0.8  # of the space between two figures, the part that bars fill
# The lines of the README's chart.
_HEADLINES = {
    ("agents", OUTPUT_RATE): "48 agents: tokens/s",
    ("rollouts", OUTPUT_RATE): "256 rollouts: tokens/s",
    ("follow_up", CACHED): "Follow-up: time to the first token",
    ("latency", PER_TOKEN): "One stream: time a token",
    ("latency", FIRST_TOKEN): "One stream: time to the first",
    ("chat", OUTPUT_RATE): "64 chats: tokens/s",
    ("throughput", OUTPUT_RATE): "256 streams: tokens/s",
    ("prefill", INPUT_RATE): "Long prompts: tokens/s",
    ("start", FILLED_CACHES): "Start to first answer",
}


def _ticks(low: float, high: float) -> list[float]:
    step = math.ceil(math.log2(high / low) / 9)
    powers = range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)
    return [2.0**power for power in powers if power % step == 0]


def _plot(results: Results, lines: dict[tuple[str, Figure], str]) -> matplotlib.figure.Figure:
    ours, *peers = results.servers
    series = [(model, peer) for model in results.models for peer in peers]
    chart = matplotlib.figure.Figure((7.5, 1.1 + len(lines) * (0.08 + 0.14 * len(series))), layout="constrained")
    axes, height, ends = chart.subplots(), _BAND / len(series), [1.0]
    for index, (model, peer) in enumerate(series):
        ratios = [times_better(results, peer, model, row, figure) for row, figure in lines]
        places = [line - _BAND / 2 + (index + 0.5) * height for line in range(len(lines))]
        label = model if len(peers) == 1 else f"{model}, against {peer}"
        widths = [(ratio or 1) - 1 for ratio in ratios]
        axes.barh(places, widths, 0.9 * height, left=1, color=_COLOURS[index % len(_COLOURS)], label=label)
        for place, ratio, (row, _) in zip(places, ratios, lines, strict=True):
            failed = any((entry := results.find(server, model, row)) and entry.error for server in (ours, peer))
            end = ratio or 1
            offset, side = (3, "left") if end >= 1 else (-3, "right")
            text = "failed" if failed else spell(ratio)
            axes.annotate(text, (end, place), (offset, 0), textcoords="offset points", ha=side, va="center", size=8)
            ends.append(end)
    margin = max(max(ends) / min(ends), 4) ** 0.12  # room for the numbers
    low, high = min(ends) / margin, max(*ends, 2) * margin
    axes.set_xscale("log")  # so that a loss is drawn as long as a win by the same factor
    axes.set(xlim=(low, high), ylim=(len(lines) - 0.5, -0.5))
    axes.set_xticks(ticks := _ticks(low, high), [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(lines)), list(lines.values()))
    axes.minorticks_off()
    axes.tick_params(color=_INK, labelcolor=_INK, left=False)
    axes.spines[["left", "top", "right"]].set_visible(False)
    axes.axvline(1, color=_INK, linewidth=1)
    axes.set_xlabel(f"Times better: {ours} against {' and '.join(peers)}", color=_INK)
    chart.legend(loc="outside upper right", ncols=2, frameon=False)
    return chart


def write_charts(results: Results, folder: Path) -> None:
    for stretch, part in results.by_stretch().items():
        suffix = "" if stretch == 1 else f"-x{stretch:g}"
        every = {(row, figure): f"{row}: {figure.label}" for row in measured_rows(part) for figure in ROWS[row]}
        _write(part, every, folder / f"results{suffix}.svg")
        if headlines := {line: label for line, label in _HEADLINES.items() if line in every}:
            _write(part, headlines, folder / f"headlines{suffix}.svg")


def _write(results: Results, lines: dict[tuple[str, Figure], str], path: Path) -> None:
    # The salt and the missing date make the file depend on the results alone.
    with matplotlib.rc_context(
        {"svg.hashsalt": "bench", "svg.fonttype": "none", "font.size": 9, "text.color": _INK, "axes.edgecolor": _INK}
    ):
        _plot(results, lines).savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
