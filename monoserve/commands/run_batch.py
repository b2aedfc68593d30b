"""`monoserve run-batch`: runs a file of requests in OpenAI's batch format, and writes a file of results."""

import argparse
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from monoserve.commands.batch.lines import Lines
from monoserve.commands.batch.results import Results
from monoserve.commands.process import STOP_SIGNALS, exit_now, load_service, read_settings, run_loop
from monoserve.core.settings import ServerSettings, Settings

log = logging.getLogger(__name__)

_REPORT_EVERY_S = 10


def main(arguments: list[str]) -> None:
    for number in STOP_SIGNALS:  # until requests run, there is nothing to shut down
        signal.signal(number, lambda number, _: exit_now(128 + number))
    files = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name, about in [("input", "the requests"), ("output", "the results; a run resumes from what it has")]:
        spellings = f"-{name[0]}", f"--{name}-file", f"--{name}_file"
        files.add_argument(*spellings, type=Path, required=True, metavar="FILE", help=about)
    usage = "monoserve run-batch -i IN.jsonl -o OUT.jsonl MODEL [flags]"
    parser = argparse.ArgumentParser("monoserve run-batch", usage, parents=[files], allow_abbrev=False)
    settings = read_settings(parser, arguments)
    paths, _ = files.parse_known_args(arguments)
    exit_now(run(settings, paths.input_file, paths.output_file))


def run(settings: Settings, input_path: Path, output_path: Path) -> int:
    """Runs the batch, and returns the exit status."""
    server = ServerSettings(  # leaves out the limits that protect a server from its clients
        served_model_name=settings.server.served_model_name,
        responses_store_bytes=settings.server.responses_store_bytes,
        request_memory_bytes=settings.server.request_memory_bytes,
        max_num_queued_reqs=sys.maxsize,
        enable_log_requests=settings.server.enable_log_requests,
        otlp_traces_endpoint=settings.server.otlp_traces_endpoint,
    )
    settings, started, stopped_by = replace(settings, server=server), time.monotonic(), None
    log.info("Reading %s", input_path)
    with closing(Lines(input_path)) as lines, closing(Results(output_path, lines, settings)) as results:
        if earlier := results.counts.total():
            log.info("%s has the results of %s of %s lines", output_path, f"{earlier:,}", f"{lines.count:,}")
        try:
            for line in lines.left(bad=True):
                results.add_bad(line)
            if results.counts.total() < lines.count:
                stopped_by = _generate(settings, lines, results)
            if results.counts.total() == lines.count:
                results.sort()
        finally:
            _summarize(lines, results, time.monotonic() - started)
    return 128 + stopped_by if stopped_by else int(_num_left(lines, results) > 0)


def _generate(settings: Settings, lines: Lines, results: Results) -> int | None:
    """Loads the model and runs the remaining lines. Returns the signal that stopped the run, if any."""
    log.info("Starting %s", settings.source.model)
    service, stopped_by = load_service(settings), None
    results.provenance.read_files()

    import asyncio

    from monoserve.api.monitor import refusal_log
    from monoserve.commands.batch.sending import send_all

    refusal_log.disabled = True  # a 503 only paces the batch, and the results have every other refusal

    async def until_stopped() -> None:
        def stop(number: int) -> None:
            nonlocal stopped_by
            if stopped_by:
                exit_now(128 + number)
            stopped_by = number
            sending.cancel()

        loop, seed = asyncio.get_running_loop(), settings.model.seed
        sending = loop.create_task(send_all(service, lines.left(bad=False), results, seed, progressed))
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, stop, number)
        with suppress(asyncio.CancelledError):
            await sending

    with _progress(lines, results) as progressed:
        run_loop(service, until_stopped())
    return stopped_by


@contextmanager
def _progress(lines: Lines, results: Results) -> Iterator[Callable[[], object]]:
    """Yields a function to call after each result. It moves a bar on a terminal, and otherwise logs now and then."""
    from tqdm.contrib.logging import tqdm_logging_redirect

    due = 0.0

    def report() -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + _REPORT_EVERY_S
            log.info("Running: %s of %s lines have a result", f"{results.counts.total():,}", f"{lines.count:,}")

    if sys.stderr.isatty():
        with tqdm_logging_redirect(
            desc="Running",
            total=lines.count,
            initial=results.counts.total(),
            unit=" requests",
            smoothing=0,  # replies come in bursts
        ) as bar:
            yield bar.update
    else:
        yield report


def _num_left(lines: Lines, results: Results) -> int:
    return lines.count - results.counts["succeeded"] - results.counts["failed"]


def _summarize(lines: Lines, results: Results, seconds: float) -> None:
    counts = results.counts
    report = [f"{results.path}: {counts['succeeded']:,} succeeded and {counts['failed']:,} failed ({seconds:.1f} s)"]
    if results.first_failure:
        report.append(f"The first failure: {results.first_failure.message!r:.500}")
    if left := _num_left(lines, results):
        report.append(f"{left:,} left to do; run the same command again to resume")
    log.info("%s", "\n".join(report))
