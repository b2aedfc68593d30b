"""The connector that saves each request's hidden states, and names them in its reply."""

import asyncio
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from monoserve.connectors.hidden.record import FlushScheduler, Record
from monoserve.connectors.hidden.sinks import FileSink, Layout, TensorSink
from monoserve.connectors.hidden.writers import Writers
from monoserve.connectors.notices import Notices
from monoserve.connectors.protocol import EngineView, Exchange, Prompt
from monoserve.connectors.roles import RequestHandler
from monoserve.core.errors import EngineStopped, InvalidRequest, SaveFailed, StartupError
from monoserve.core.needs import Needs
from monoserve.core.private_files import make_private_folder
from monoserve.scheduler.hidden_ring import HiddenSpan

log = logging.getLogger(__name__)

SAVE, WITH_OUTPUT = "save_hidden_states", "include_output_tokens"
PATH, PATHS = "hidden_states_path", "hidden_states_paths"
TENSORS = "hidden_states"  # in an LLM's reply alone


@dataclass(eq=False)
class _Saving:
    """The state of one request whose hidden states are being saved."""

    prompts: Sequence[Prompt]
    with_output: bool
    failure: asyncio.Future[Exception]
    records: list[Record] = field(default_factory=list)  # one for each prompt, or each choice if `with_output`


class Saver(RequestHandler):
    """Saves to files in a folder. Without a folder, the tensors themselves go into the reply."""

    keys = frozenset([SAVE, WITH_OUTPUT])

    def __init__(
        self, layers: tuple[int, ...], folder: str | None, num_writers: int, with_lock_files: bool, timeout_s: float
    ) -> None:
        self.needs = Needs(hidden_layers=layers)
        self._folder = None if folder is None else _prepare(folder)
        self._num_writers, self._with_lock_files, self._timeout_s = num_writers, with_lock_files, timeout_s
        self._open: set[_Saving] = set()
        self._notices = Notices()

    def attach(self, engine: EngineView) -> None:
        self._engine, self._figures, pool = engine, engine.metrics.saves, engine.hidden_pool
        self._layout = Layout(self.needs.hidden_layers, pool.shape[2], pool.dtype)
        self._pool = pool.flatten(1).view(torch.uint8).numpy()
        self._flushes = FlushScheduler(len(pool), lambda: engine.hidden_usage)
        where = f"saved to {self._folder}" if self._folder else "returned"
        log.info("The hidden states of layers %s are %s", ", ".join(map(str, self._layout.layers)), where)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._writers = Writers(self._num_writers, self._timeout_s, self._give_up)
        try:
            yield
        finally:
            for saving in self._open:
                self._end(saving, EngineStopped("the server is shutting down"))
            await self._writers.close()

    def check(self, exchange: Exchange, num_prompts: int) -> None:
        for key in self.keys:
            if not isinstance(value := exchange.params.get(key), bool | None):
                message = f"kv_transfer_params.{key} must be true or false, not {value!r:.50}"
                raise InvalidRequest(message, "kv_transfer_params")

    @contextmanager
    def attend(self, exchange: Exchange, prompts: Sequence[Prompt]) -> Iterator[None]:
        if exchange.params.get(SAVE) is False:
            yield
            return
        if self._writers.is_stuck:
            self._figures.failures += 1
            raise self._stuck()
        if exchange.params.get(PATH):
            self._notices.warn(f"A request's {PATH} is ignored: the server chooses the name, and the reply has it")
        saving = _Saving(prompts, bool(exchange.params.get(WITH_OUTPUT)), asyncio.get_running_loop().create_future())
        for prompt in prompts:
            records = [self._new_record(saving) for _ in range(prompt.request.params.n if saving.with_output else 1)]
            prompt.capture(partial(self._receive, records), with_output=saving.with_output)
            saving.records += records
        exchange.before_reply.append(partial(self._conclude, saving, exchange))
        self._open.add(saving)
        try:
            yield
        finally:
            self._open.discard(saving)
            if not exchange.was_answered:  # the client never learns the files' names
                for record in saving.records:
                    record.discard()

    def _new_record(self, saving: _Saving) -> Record:
        folder, layout = self._folder, self._layout
        sink = FileSink(folder, layout, self._with_lock_files) if folder else TensorSink(layout)
        return Record(sink, self._pool, self._writers, self._engine.release_span, partial(self._fail, saving))

    def _receive(self, records: list[Record], choice: int, span: HiddenSpan) -> None:
        records[choice].add(span)
        self._flushes.received(records[choice], span.num_tokens)

    async def _conclude(self, saving: _Saving, exchange: Exchange, outputs: Sequence[Sequence[int]]) -> None:
        n = saving.prompts[0].request.params.n
        sequences = [prompt.request.prompt for prompt in saving.prompts]
        if saving.with_output:  # the last token is never fed back, so it has no state
            sequences = [[*sequences[choice // n], *output[:-1]] for choice, output in enumerate(outputs)]
        tasks = [record.finish(tokens) for record, tokens in zip(saving.records, sequences, strict=True)]
        for task in tasks:
            either: list[asyncio.Future[Any]] = [task, saving.failure]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if saving.failure.done():
                raise saving.failure.result()
        self._open.remove(saving)  # so that `_give_up` can no longer delete its files
        results = [task.result() for task in tasks for _ in range(1 if saving.with_output else n)]
        self._figures.tokens += sum(map(len, sequences))
        if not self._folder:
            exchange.reply[TENSORS] = results
        else:
            exchange.reply |= {PATH: results[0]} | ({PATHS: results} if len(results) > 1 else {})

    def _fail(self, saving: _Saving, error: Exception) -> None:
        if saving in self._open and not saving.failure.done():
            self._figures.failures += 1
            self._notices.warn(f"A request has failed, because {error}")
            self._end(saving, error)
            saving.prompts[0].fail(error)

    def _end(self, saving: _Saving, error: Exception) -> None:
        if not saving.failure.done():
            saving.failure.set_result(error)
        for record in saving.records:
            record.discard()

    def _give_up(self) -> None:
        """Fails every open request, since a stuck write holds part of the ring and would block them all in the end."""
        for saving in self._open:
            self._fail(saving, self._stuck())

    def _stuck(self) -> SaveFailed:
        return SaveFailed(f"a write to {self._folder} has not ended in {self._timeout_s:g} s (--stall-timeout)")


def _prepare(given: str) -> Path:
    try:
        folder = Path(os.path.abspath(os.path.expanduser(given)))
        str(folder).encode()  # a reply must be able to name it
        make_private_folder(folder)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        raise StartupError(f"--hidden-states-dir {given!r} must be a folder that can be written to: {error}") from None
    return folder
