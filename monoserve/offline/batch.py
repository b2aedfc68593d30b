"""Starts an `LLM`'s jobs on the engine's thread, and waits for their outputs on the caller's thread."""

import asyncio
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from tqdm.auto import tqdm

from monoserve.core.errors import WrongState
from monoserve.core.sampling import RequestOutputKind
from monoserve.engine.build import LoadedModel
from monoserve.offline.engine_thread import EngineThread
from monoserve.offline.jobs import Job
from monoserve.offline.outputs import RequestOutput

UseTqdm = bool | Callable[..., Any]  # a callable makes the progress bar

_POLL_S = 0.05  # how often a waiting caller checks whether the engine has been put to sleep


class Ticket:
    """A job, and the output that it will have."""

    def __init__(self, job: Job) -> None:
        self.id, self._job = job.id, job
        self.output = Future[RequestOutput]()
        self.task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Starts the job, on the engine's thread.

        Jobs started in one iteration of the event loop all reach the next plan.
        """
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            async for output in self._job.run(RequestOutputKind.FINAL_ONLY):
                self.output.set_result(output)
        except Exception as error:
            self.output.set_exception(error)


def wait_for(tickets: Sequence[Ticket], engine_thread: EngineThread, use_tqdm: UseTqdm) -> list[RequestOutput]:
    finished: queue.Queue[Future[RequestOutput]] = queue.Queue()  # SimpleQueue.get can overrun its timeout
    for ticket in tickets:
        ticket.output.add_done_callback(finished.put)
    left, tokens = len(tickets), 0
    make_bar = use_tqdm if callable(use_tqdm) else tqdm
    # With None, tqdm draws only on a terminal or in a notebook.
    with make_bar(total=left, desc="Processed prompts", disable=None if use_tqdm and tickets else True) as bar:
        while left:
            try:
                output = finished.get(timeout=_POLL_S).result()
            except queue.Empty:
                engine_thread.call(lambda: _check_progress(engine_thread.model))
                continue
            left, tokens = left - 1, tokens + sum(len(choice.token_ids) for choice in output.outputs)
            if not bar.disable:
                bar.set_postfix_str(f"{tokens / max(bar.format_dict['elapsed'], 1e-3):,.0f} tokens/s", refresh=False)
                bar.update()
    return [ticket.output.result() for ticket in tickets]


async def abort(tickets: Sequence[Ticket]) -> None:
    """Aborts jobs, on the engine's thread. Cancelling the task also stops a job that has not reached the engine yet."""
    if tasks := [ticket.task for ticket in tickets if ticket.task and ticket.task.cancel()]:
        await asyncio.wait(tasks)


def asleep(model: LoadedModel, advice: str) -> WrongState:
    lacking = model.control.waiting_for
    fix = "update_weights() with all the weights" if "new_weights" in lacking else "wake_up()"
    return WrongState(f"the engine is asleep, waiting for {', '.join(lacking)}; call {fix} first. {advice}")


def _check_progress(model: LoadedModel) -> None:
    scheduler = model.engine.scheduler
    if model.control.stays_asleep and len(scheduler.table.running) + scheduler.table.num_waiting:
        raise asleep(model, "The requests are kept, and wait_for_completion() will then return them")
