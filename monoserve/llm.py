"""The engine as a Python object, for batch jobs and trainers. Its methods follow those of vLLM's `LLM`."""

import asyncio
import copy
import dataclasses
import itertools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar

import torch

from monoserve.connectors.protocol import Exchange
from monoserve.core.adapter import LoRARequest
from monoserve.core.errors import EngineStopped, InvalidRequest, StartupError, WrongState
from monoserve.core.flags import make_settings
from monoserve.core.sampling import SamplingParams
from monoserve.core.vllm_arguments import refuse_unsupported
from monoserve.models.matching import check_tensors
from monoserve.observe.profile_options import read_profile_options
from monoserve.offline.engine_thread import EngineThread
from monoserve.offline.inputs import (
    Chat,
    Prompt,
    RequestedAdapters,
    Tokenized,
    check_lora_request,
    constrain,
    tokenize_chats,
    tokenize_prompts,
)
from monoserve.offline.jobs import Job, abort, asleep, wait_for
from monoserve.offline.outputs import RequestOutput

T = TypeVar("T")
Params = SamplingParams | Sequence[SamplingParams] | None
LoRARequests = LoRARequest | str | Sequence[LoRARequest | str | None] | None


class LLM:
    """The keyword arguments are the flags of `monoserve serve`. Methods block, and any thread may call them."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        given = {name: _plain(value) for name, value in (settings | {"model": model}).items() if value is not None}
        self._engine_thread = engine_thread = EngineThread(make_settings(given))
        self._model = engine_thread.model
        self._adapters = RequestedAdapters(engine_thread.model.engine.adapters)
        self._ids = itertools.count()
        self._enqueued: dict[str, Job] = {}
        # The garbage collector may run the finaliser on one of the engine's threads, which must not wait for itself.
        main = threading.main_thread()
        weakref.finalize(
            self, lambda: engine_thread.close(None if threading.current_thread() is main else 0)
        ).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Fails the requests that are still open, frees the memory and stops the threads."""
        self._engine_thread.close(timeout=None)
        self._adapters.close()

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the defaults from the model's generation_config.json, which apply when no parameters are given."""
        return self._model.generation_config.sampling_params({}, 16, self._model.max_model_len)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,
        **others: object,
    ) -> list[RequestOutput]:
        """Returns one output for each prompt, in order. If any prompt is refused, none is run."""
        refuse_unsupported(others)
        tokenized = tokenize_prompts(prompts, self._model)
        return self._run(tokenized, sampling_params, lora_request, priority, use_tqdm)

    def chat(
        self,
        messages: Chat | Sequence[Chat],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **others: object,
    ) -> list[RequestOutput]:
        refuse_unsupported(others)
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        return self._run(tokenize_chats(messages, self._model, options), sampling_params, lora_request, None, use_tqdm)

    def enqueue(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        lora_request: LoRARequests = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        **others: object,
    ) -> list[str]:
        """Queues the prompts and returns their request ids at once, with no progress bar.

        They run when the engine is awake.
        """
        refuse_unsupported(others)
        jobs = self._make_jobs(tokenize_prompts(prompts, self._model), sampling_params, lora_request, priority)
        with self._started(jobs):
            self._enqueued.update({job.id: job for job in jobs})
            return [job.id for job in jobs]

    def wait_for_completion(self, *, use_tqdm: bool = True) -> list[RequestOutput]:
        """Returns the outputs of all enqueued prompts, in order.

        If this raises or is interrupted, no output is lost.
        """
        outputs = wait_for(list(self._enqueued.values()), self._engine_thread, use_tqdm)
        return [output for output in outputs if self._enqueued.pop(output.request_id, None)]

    def sleep(self, level: int = 1, mode: str = "keep", reset_connector: bool = True) -> None:
        """Puts the engine to sleep. `reset_connector` is accepted because vLLM has it; there is nothing to reset."""
        self._engine_thread.submit(lambda: self._model.control.sleep(level, mode)).result()

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Returns whether the engine is now fully awake."""
        named = [tags] if isinstance(tags, str) else list(tags or ())
        return not self._engine_thread.submit(lambda: self._model.control.wake(named)).result()

    def is_sleeping(self) -> bool:
        return self._model.control.is_sleeping

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        control = self._model.control
        self._engine_thread.submit(lambda: control.reset_prefix_cache(reset_running_requests, reset_connector)).result()
        return True

    @property
    def weight_version(self) -> str:
        return self._model.engine.store.version

    def update_weights(
        self,
        weights: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]],
        weight_version: str | None = None,
    ) -> str:
        """Copies in some or all weights, named as in the checkpoint, and returns the new version.

        A dict or a list is checked whole before anything changes. An iterator is read on this thread, one tensor at a
        time, so it may gather shards and reuse a buffer.
        """
        store, pairs = self._model.engine.store, weights.items() if isinstance(weights, Mapping) else weights
        if is_checked := isinstance(weights, Mapping | Sequence):
            try:
                check_tensors(store.weights, pairs)
            except StartupError as error:
                raise InvalidRequest(f"{error}. No weight has changed") from None
        halted: Future[Any] = Future()
        written: Future[None] = Future()

        async def write() -> None:
            halted.set_result(None)
            await asyncio.wrap_future(written)

        updated = self._engine_thread.submit(lambda: self._model.control.update(write, weight_version))
        try:
            wait([halted, updated], return_when=FIRST_COMPLETED)
            if halted.done():
                with self._engine_thread.waiting_for_caller():
                    store.write(pairs, is_checked)
        except StartupError as error:
            written.set_exception(error)  # `updated.result()` raises it again, and adds what happened to the weights
        except BaseException:
            written.set_exception(StartupError("the update was interrupted"))
            wait([updated])
            raise
        else:
            written.set_result(None)
        return updated.result()

    def start_profile(
        self,
        profile_prefix: str | None = None,
        *,
        delay_iterations: int | None = None,
        max_iterations: int | None = None,
        profiler_kwargs: dict[str, Any] | None = None,
    ) -> None:
        given = {"profile_prefix": profile_prefix, "profiler_kwargs": profiler_kwargs}
        limits = {"delay_iterations": delay_iterations, "max_iterations": max_iterations}
        profiler = self._model.engine.profiler
        options = read_profile_options(given | limits, profiler.config)
        self._engine_thread.call(lambda: profiler.start_manual(options))

    def stop_profile(self) -> dict[str, Any] | None:
        """Returns a report with the trace file's path as `trace` and its `summary`, or None if no profile was
        started.
        """
        engine = self._model.engine
        return self._engine_thread.submit(lambda: engine.unless_stopped(engine.profiler.stop_manual())).result()

    def _run(
        self,
        prompts: list[Tokenized],
        params: Params,
        loras: LoRARequests,
        priority: Sequence[int] | None,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        if self._engine_thread.call(lambda: self._model.control.stays_asleep):
            raise asleep(self._model, "To queue requests meanwhile, use enqueue()")
        jobs = self._make_jobs(prompts, params, loras, priority)
        with self._started(jobs):
            try:
                return wait_for(jobs, self._engine_thread, use_tqdm)
            # Another thread put the engine to sleep, so keep the jobs for wait_for_completion.
            except WrongState as error:
                self._enqueued.update({job.id: job for job in jobs})
                slept = error
        raise slept

    @contextmanager
    def _started(self, jobs: list[Job]) -> Iterator[None]:
        """Starts the jobs, and aborts them if the block raises, as on Ctrl-C, because nobody could collect their
        outputs.
        """

        def start() -> None:
            for job in jobs:
                job.start(self._model)

        try:
            self._engine_thread.call(start)
            yield
        except BaseException:
            with suppress(EngineStopped):
                self._engine_thread.submit(lambda: abort(jobs)).result()
            for job in jobs:
                self._enqueued.pop(job.id, None)
            raise

    def _make_jobs(
        self, prompts: list[Tokenized], params: Params, loras: LoRARequests, priority: Sequence[int] | None
    ) -> list[Job]:
        if params is None:
            params = self.get_default_sampling_params()
        each = _for_each(params, prompts, "sampling_params", lambda one: _frozen(one, self._model.max_model_len))
        priorities = _for_each(0 if priority is None else priority, prompts, "priority", operator.index)
        asked = _for_each(loras, prompts, "lora_request", check_lora_request)
        adapters = self._adapters.resolve(asked)
        admit, jobs = self._model.engine.admission.admit, []
        for number, (prompt, its_params, its_priority) in enumerate(zip(prompts, each, priorities, strict=True)):
            try:
                salt, adapter = prompt.cache_salt, adapters[number]
                requests = admit([prompt.tokens], its_params, priority=its_priority, cache_salt=salt, adapter=adapter)
                if its_params.structured_outputs is not None:
                    requests = constrain(requests, its_params.structured_outputs, prompt, self._model)
                exchange = Exchange((its_params.extra_args or {}).get("kv_transfer_params", {}))
                self._model.engine.connections.check(exchange, 1)
            except InvalidRequest as error:
                raise InvalidRequest(f"{error} (at index {number})", error.field) from None
            jobs.append(Job(str(next(self._ids)), prompt, requests, exchange, asked[number]))
        return jobs


def _for_each(given: Any, prompts: Sequence[object], name: str, check: Callable[[Any], T]) -> list[T]:
    if isinstance(given, str) or (not isinstance(given, Sequence) and getattr(given, "ndim", 0) == 0):
        return [check(given)] * len(prompts)
    if len(given) != len(prompts):
        raise InvalidRequest(f"there are {len(prompts)} prompts but {len(given)} of {name}", name)
    return [check(item) for item in given]


def _frozen(params: object, max_model_len: int) -> SamplingParams:
    """Returns a revalidated copy of `params`, which the caller may have changed since creation and may change again."""
    if not isinstance(params, SamplingParams):
        raise InvalidRequest(f"sampling_params must be monoserve's SamplingParams, not {type(params)}")
    for each in (params, params.structured_outputs):
        if dataclasses.is_dataclass(each):  # Python lets a script assign any name, such as vLLM's `bad_words`
            declared = {field.name for field in dataclasses.fields(each)}
            refuse_unsupported({name: value for name, value in vars(each).items() if name not in declared})
    frozen = dataclasses.replace(params)
    if frozen.max_tokens is not None and frozen.max_tokens > max_model_len:
        frozen.max_tokens = None
    return frozen


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else copy.deepcopy(value)
