"""Writes the results as Markdown."""

from collections.abc import Iterable, Iterator

from bench.compare.results import LLM_SUFFIX, ROWS, Results, measured_rows, median, sampling_loss, times_better
from bench.harness.readings import spell, table_line
from bench.workloads import WORKLOADS, Figure

_BUSY_CLIENT = 0.9  # of a core


def _distinct(texts: Iterable[object], joint: str) -> str:
    return joint.join(dict.fromkeys(map(str, texts)))


def _by_model(texts: dict[str, str]) -> str:
    """Returns the text that all models have in common, or else each one's."""
    if len(set(texts.values())) == 1:
        return next(iter(texts.values()))
    return ", ".join(f"{text} ({model})" for model, text in texts.items())


def _load(results: Results, row: str) -> str:
    if row == "start":
        return "Process start to first answer"
    summary, entries = WORKLOADS[row.removesuffix(LLM_SUFFIX)].summary, [e for e in results.entries if e.row == row]

    def load_on(model: str) -> str:
        return _distinct((summary.format_map(e.workload or {}) for e in entries if e.model == model), " or ")

    return _by_model({entry.model: load_on(entry.model) for entry in entries})


def _headings(results: Results) -> Iterator[str]:
    peers = results.servers[1:]
    yield from ("Row", "Load, with lengths in tokens", "Figure")
    for model in results.models:
        yield from (f"{model}: {server}" for server in results.servers)
        yield from ("Times better" if len(peers) == 1 else f"Times better than {peer}" for peer in peers)


def _figure_cells(results: Results, row: str, figure: Figure) -> Iterator[str]:
    for model in results.models:
        for server in results.servers:
            entry = results.find(server, model, row)
            yield "failed" if entry and entry.error else spell(median(results, server, model, row, figure))
        yield from (spell(times_better(results, peer, model, row, figure)) for peer in results.servers[1:])


def _loss_cells(results: Results) -> Iterator[str]:
    for model in results.models:
        losses = (sampling_loss(results, server, model) for server in results.servers)
        yield from ("-" if loss is None else f"{loss:.1%}" for loss in losses)
        yield from ("" for _ in results.servers[1:])  # a loss can be zero or negative, so it has no ratio


def _table(results: Results) -> Iterator[str]:
    headings = list(_headings(results))
    yield table_line(headings)
    yield "|---" * 3 + "|--:" * (len(headings) - 3) + "|"
    for row in measured_rows(results):
        lead = [f"`{row}`", _load(results, row)]
        for figure in ROWS[row]:
            yield table_line([*lead, figure.label, *_figure_cells(results, row, figure)])
            lead = ["", ""]
        if row == "sampled":
            yield table_line([*lead, "loss against `throughput`", *_loss_cells(results)])


def _notes(results: Results) -> Iterator[str]:
    entries = results.entries
    if len(results.servers) > 1:
        yield f"Times better is above 1 where {results.servers[0]} wins, and below 1 where it loses."
    if counts := sorted(len(entry.runs) for entry in entries if entry.workload and not entry.error):
        yield f"Runs behind each median: {_distinct(counts, ' or ')}."
    if "start" in measured_rows(results):
        yield "`start` is one run."
    for server in results.servers:
        if commands := _distinct((f"`{entry.command}`" for entry in entries if entry.server == server), " or "):
            yield f"{server}: {commands}"
    if pools := {entry.model: f"{entry.kv_gib:g} GiB" for entry in entries if entry.kv_gib}:
        yield f"`{{kv_bytes}}` is {_by_model(pools)}."
    for entry in entries:
        subject = f"{entry.server} on {entry.model}" + ("" if entry.stretch == 1 else f" at {entry.stretch:g} times")
        if entry.error:
            yield f"`{entry.row}` failed for {subject}: {' '.join(entry.error.split())[:300]}"
        elif any(run.get("client_cpu", 0) > _BUSY_CLIENT for run in entry.runs):
            yield f"In `{entry.row}`, the client may have held back {subject}."


def markdown(results: Results) -> str:
    cpus = _distinct((entry.cpus for entry in results.entries), " or ")
    days = _distinct(sorted(entry.date[:10] for entry in results.entries), ", ")
    lines = [f"{results.card or 'No GPU'}, {cpus} CPU cores, {days}.", ""]
    for stretch, part in results.by_stretch().items():
        if stretch != 1:
            lines += [f"At {stretch:g} times the lengths:", ""]
        lines += [*_table(part), ""]
    return "\n".join([*lines, *(f"- {note}" for note in _notes(results)), ""])
