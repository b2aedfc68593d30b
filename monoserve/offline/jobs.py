"""Runs an `LLM`'s prompts on the engine's thread, and waits for their outputs on the caller's thread."""

import asyncio
import logging
import queue
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm

from monoserve.connectors.hidden.saver import TENSORS
from monoserve.connectors.protocol import Exchange
from monoserve.core.adapter import LoRARequest
from monoserve.core.errors import BAD_LOGITS, EngineStopped, InvalidRequest, TransferFailed, WrongState
from monoserve.core.request import Request
from monoserve.engine.build import LoadedModel
from monoserve.offline.engine_thread import EngineThread
from monoserve.offline.inputs import Tokenized
from monoserve.offline.outputs import RequestOutput, by_token, completion_output
from monoserve.text.replies.reply_format import markers_of
from monoserve.text.transcript import NO_MARKERS, Transcript

log = logging.getLogger(__name__)

_POLL_S = 0.05  # how often a waiting caller checks whether the engine has been put to sleep


@dataclass(eq=False)
class Job:
    id: str
    prompt: Tokenized
    requests: list[Request]
    exchange: Exchange
    lora_request: LoRARequest | str | None
    output: Future[RequestOutput] = field(default_factory=Future)
    task: asyncio.Task[None] | None = None

    def start(self, model: LoadedModel) -> None:
        """Starts the job, on the engine's thread.

        Jobs started in one iteration of the event loop all reach the next plan.
        """
        self.task = asyncio.create_task(self._run(model))

    async def _run(self, model: LoadedModel) -> None:
        try:
            self.output.set_result(await self._generate(model))
        except Exception as error:
            self.output.set_exception(error)

    async def _generate(self, model: LoadedModel) -> RequestOutput:
        tokenizer, params, tokens = model.tokenizer, self.requests[0].params, self.prompt.tokens
        # Under a grammar, the first space is part of the match.
        starts_text = self.prompt.starts_text and not params.structured_outputs
        # Without the markers, the words of the headers would run into the text.
        markers = markers_of(model.reply_format, tokenizer.special_token) if self.prompt.thinking else NO_MARKERS
        transcripts = [Transcript(tokenizer, request, markers, starts_text) for request in self.requests]
        versions, failure, reply = [model.engine.store.version], None, dict[str, Any]()
        try:
            with model.engine.generate(self.requests, (self.id,), self.exchange, is_stream=False) as generation:
                async for deltas in generation:
                    generation.transcribe(deltas, transcripts)
                    versions = generation.weight_versions
                if await model.engine.conclude(generation, self.exchange, transcripts):
                    reply, self.exchange.was_answered = dict(self.exchange.reply), True
        except (EngineStopped, InvalidRequest, TransferFailed):
            raise
        except Exception as error:  # a connector's error; raising it would lose all the other outputs
            failure = error
        if failure or any(transcript.finish_reason == "error" for transcript in transcripts):
            log.warning("Request %s has failed: %s", self.id, repr(failure) if failure else BAD_LOGITS)
        outputs = [completion_output(i, t, tokenizer, params.logprobs is not None) for i, t in enumerate(transcripts)]
        for output, states in zip(outputs, reply.pop(TENSORS, [None] * len(outputs)), strict=True):
            output.hidden_states, output.finish_reason = states, "error" if failure else output.finish_reason
            output.text = output.text if params.detokenize else ""
        first = transcripts[0]
        return RequestOutput(
            self.id,
            self.prompt.text,
            list(tokens),
            [None, *by_token(tokens[1:], first.prompt_logprobs, tokenizer)] if first.is_prompt_scored else None,
            outputs,
            first.num_cached,
            versions,
            kv_transfer_params=reply or None,
            lora_request=self.lora_request,
        )


def wait_for(jobs: Sequence[Job], engine_thread: EngineThread, use_tqdm: bool) -> list[RequestOutput]:
    finished: queue.Queue[Future[RequestOutput]] = queue.Queue()  # SimpleQueue.get can overrun its timeout
    for job in jobs:
        job.output.add_done_callback(finished.put)
    left, tokens = len(jobs), 0
    # With None, tqdm draws only on a terminal or in a notebook.
    with tqdm(total=left, desc="Processed prompts", disable=None if use_tqdm and jobs else True) as bar:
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
    return [job.output.result() for job in jobs]


async def abort(jobs: Sequence[Job]) -> None:
    """Aborts jobs, on the engine's thread. Cancelling the task also stops a job that has not reached the engine yet."""
    if tasks := [job.task for job in jobs if job.task and job.task.cancel()]:
        await asyncio.wait(tasks)


def asleep(model: LoadedModel, advice: str) -> WrongState:
    lacking = model.control.waiting_for
    fix = "update_weights() with all the weights" if "new_weights" in lacking else "wake_up()"
    return WrongState(f"the engine is asleep, waiting for {', '.join(lacking)}; call {fix} first. {advice}")


def _check_progress(model: LoadedModel) -> None:
    scheduler = model.engine.scheduler
    if model.control.stays_asleep and len(scheduler.table.running) + scheduler.table.num_waiting:
        raise asleep(model, "The requests are kept, and wait_for_completion() will then return them")
