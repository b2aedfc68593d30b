"""The engine as a Python object that streams, for asyncio programs. Its methods follow those of vLLM's `AsyncLLM`."""

import asyncio
import operator
import os
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing, nullcontext
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch

from monoserve.core.adapter import LoRARequest
from monoserve.core.errors import InvalidRequest
from monoserve.core.sampling import SamplingParams
from monoserve.core.vllm_arguments import refuse_unsupported
from monoserve.engine.build import LoadedModel
from monoserve.offline.base import BaseLLM, NewWeights, listed
from monoserve.offline.engine_args import read_settings
from monoserve.offline.engine_task import EngineTask
from monoserve.offline.inputs import (
    Prompt,
    RequestedAdapters,
    Tokenization,
    check_lora_request,
    frozen_params,
    is_short,
    tokenize_prompt,
)
from monoserve.offline.jobs import Job
from monoserve.offline.metrics import Metric, snapshot
from monoserve.offline.outputs import RequestOutput

T = TypeVar("T")


@dataclass(slots=True)
class _Call:
    """A call of `generate`. It has a job once its prompt is tokenised."""

    job: Job | None = None
    is_aborted: bool = False


class AsyncLLM(BaseLLM):
    """The keyword arguments are the flags of `monoserve serve`. Use it from one event loop, on which the engine runs.

    Inside a running loop the model loads in the background, and the first call that is awaited waits for it.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        checked = read_settings(settings | {"model": model})
        self._engine_task = EngineTask(checked)
        self._adapters = RequestedAdapters(checked.adapters)
        self._calls: dict[str, _Call] = {}
        weakref.finalize(self, self._engine_task.close, 0).atexit = False

    async def __aenter__(self) -> Self:
        await self.check_health()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Shuts down, and returns when the memory is free."""
        self.shutdown()
        await self._engine_task.freed()

    def shutdown(self, timeout: float | None = None) -> None:
        """Fails the requests that are still open, and frees the memory. Inside an event loop it does not wait."""
        self._engine_task.close(timeout)
        self._adapters.close()

    async def check_health(self) -> None:
        """Waits until the model has loaded. Raises if that failed, or if the engine has stopped."""
        await self._engine_task.running()

    @property
    def dead_error(self) -> BaseException | None:
        return self._engine_task.error

    @property
    def errored(self) -> bool:
        return self.dead_error is not None

    is_stopped = errored

    @property
    def is_running(self) -> bool:
        return not self.errored

    @property
    def tokenizer(self) -> Any:
        return self.get_tokenizer()

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None,
        request_id: str,
        *,
        lora_request: LoRARequest | str | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **others: object,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as `sampling_params.output_kind` says. Cancelling or closing this aborts the request.

        A reader that is behind gets all that it has missed in one output.
        """
        arrived = time.monotonic()
        refuse_unsupported(others)
        call = await self._open(request_id)
        try:
            model = await self._engine_task.running()
            params = frozen_params(sampling_params or self.get_default_sampling_params(), model.max_model_len)
            how, asked = Tokenization.of(tokenization_kwargs, model), check_lora_request(lora_request)

            def make_job() -> Job:
                tokenized = tokenize_prompt(prompt, model, how, mm_processor_kwargs)
                [adapter] = self._adapters.resolve([asked], model)
                return Job(model, request_id, tokenized, params, operator.index(priority), adapter, asked, arrived)

            is_quick = is_short(prompt) and not (asked or params.structured_outputs or params.bad_words)
            call.job = job = make_job() if is_quick else await self._on_thread(make_job)
            await self.check_health()
            if call.is_aborted:
                job.abort()
            elif job.grammar:
                await asyncio.wrap_future(compiling := model.grammars.submit(job.grammar))
                job.constrain(job.grammar.wait_for(compiling))
            async with aclosing(job.run(params.output_kind)) as outputs:
                async for output in outputs:
                    if not output.finished:
                        yield output
        finally:
            if self._calls.get(request_id) is call:
                del self._calls[request_id]
        yield output  # only now, because a reader may stop at the last output and use the id again

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each of these requests gives a last output, with `finish_reason` `abort`. Unknown ids are passed over."""
        for name in listed(request_id):
            if call := self._calls.pop(name, None):
                call.is_aborted = True
                if call.job:
                    call.job.abort()

    async def sleep(self, level: int = 1, mode: str = "keep") -> None:
        await (await self._engine_task.running()).control.sleep(level, mode)

    async def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Returns whether the engine is now fully awake."""
        return not await (await self._engine_task.running()).control.wake(listed(tags))

    async def is_sleeping(self) -> bool:
        return (await self._engine_task.running()).control.is_sleeping

    is_paused = is_sleeping

    async def pause_generation(
        self, *, mode: str = "abort", wait_for_inflight_requests: bool | None = None, clear_cache: bool = True
    ) -> None:
        """The default is vLLM's, because a trainer may wait for its requests to end before it resumes."""
        control, mode = (await self._engine_task.running()).control, "wait" if wait_for_inflight_requests else mode
        if mode == "abort" and not control.is_sleeping:  # the engine does not know those still being tokenised
            await self.abort(list(self._calls))
        await control.pause(mode, clear_cache)

    async def resume_generation(self) -> None:
        await (await self._engine_task.running()).control.resume()

    async def wait_for_requests_to_drain(self, drain_timeout: float = 300) -> None:
        """Waits until every request has ended. Raises TimeoutError after `drain_timeout` seconds."""
        async with asyncio.timeout(drain_timeout):
            while any(not call.job or call.job.is_open for call in self._calls.values()):  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        await (await self._engine_task.running()).control.reset_prefix_cache(reset_running_requests, reset_connector)
        return True

    async def reset_mm_cache(self) -> None:
        """Trainers call this. No pixels are cached, and what the tower made of them goes with the prefix cache."""

    reset_encoder_cache = reset_mm_cache

    async def update_weights(self, weights: NewWeights, weight_version: str | None = None) -> str:
        """Does what `LLM.update_weights` does, but reads the tensors on a thread, behind the caller's CUDA stream."""
        model = await self._engine_task.running()
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

        async def behind_caller(work: Callable[[], T]) -> T:
            def run() -> T:
                with torch.cuda.stream(stream) if stream else nullcontext():
                    return work()

            return await self._on_thread(run)

        update = await behind_caller(lambda: self._check_update(weights))

        async def write() -> None:
            await behind_caller(lambda: model.engine.store.write(*update))

        return await model.control.update(write, weight_version)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads an adapter now, which otherwise happens with its first request."""
        model, asked = await self._engine_task.running(), check_lora_request(lora_request)
        await self._on_thread(lambda: self._adapters.resolve([asked], model))
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        """Forgets an adapter, so that its next request reads it again. Returns whether it was known."""
        await self.check_health()
        return await self._on_thread(lambda: self._adapters.remove(lora_id))

    async def list_loras(self) -> set[int]:
        return self._adapters.numbers

    async def get_metrics(self) -> list[Metric]:
        return snapshot((await self._engine_task.running()).engine.meter.metrics)

    async def start_profile(
        self,
        profile_prefix: str | None = None,
        *,
        delay_iterations: int | None = None,
        max_iterations: int | None = None,
        profiler_kwargs: dict[str, Any] | None = None,
    ) -> None:
        profiler = (await self._engine_task.running()).engine.profiler
        profiler.start_manual(self._profile_options(profile_prefix, delay_iterations, max_iterations, profiler_kwargs))

    async def stop_profile(self) -> dict[str, Any] | None:
        engine = (await self._engine_task.running()).engine
        return await engine.unless_stopped(engine.profiler.stop_manual())

    @property
    def _model(self) -> LoadedModel:
        return self._engine_task.model

    async def _open(self, request_id: str) -> _Call:
        if not isinstance(request_id, str):
            raise InvalidRequest(f"request_id must be a string, not {type(request_id)}", "request_id")
        for _ in range(3):  # asyncio closes a generator that `break` has dropped two iterations of its loop later
            if request_id not in self._calls:
                return self._calls.setdefault(request_id, _Call())
            await asyncio.sleep(0)
        raise InvalidRequest(f"the request {request_id!r} is still open; abort it, or use another id", "request_id")

    async def _on_thread(self, work: Callable[[], T]) -> T:
        await self.check_health()  # after a shutdown there are no workers
        return await asyncio.wrap_future(self._engine_task.workers.submit(work))


AsyncLLMEngine = AsyncLLM
