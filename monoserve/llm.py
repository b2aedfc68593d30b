"""The engine as a Python object, for batch jobs and trainers. Its methods follow those of vLLM's `LLM`."""

import asyncio
import itertools
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar

from monoserve.core.adapter import LoRARequest
from monoserve.core.errors import EngineStopped, InvalidRequest, StartupError, TransferFailed, WrongState
from monoserve.core.sampling import SamplingParams
from monoserve.core.vllm_arguments import refuse_unsupported
from monoserve.engine.build import LoadedModel
from monoserve.offline.base import BaseLLM, NewWeights, listed
from monoserve.offline.batch import Ticket, UseTqdm, abort, asleep, wait_for
from monoserve.offline.engine_args import read_settings
from monoserve.offline.engine_thread import EngineThread
from monoserve.offline.inputs import (
    Chat,
    Prompt,
    RequestedAdapters,
    Tokenization,
    Tokenized,
    check_lora_request,
    frozen_params,
    tokenize_chats,
    tokenize_prompts,
)
from monoserve.offline.jobs import Job
from monoserve.offline.metrics import Metric, snapshot
from monoserve.offline.outputs import RequestOutput
from monoserve.offline.templates import RequestedTemplates

T = TypeVar("T")
Params = SamplingParams | Sequence[SamplingParams] | None
LoRARequests = LoRARequest | str | Sequence[LoRARequest | str | None] | None

_CHAT_FIELDS = (
    "add_generation_prompt",
    "continue_final_message",
    "tools",
    "chat_template_kwargs",
    "mm_processor_kwargs",
)


class LLM(BaseLLM):
    """The keyword arguments are the flags of `monoserve serve`. Methods block, and any thread may call them."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        checked = read_settings(settings | {"model": model})
        self._engine_thread = engine_thread = EngineThread(checked)
        self._adapters = RequestedAdapters(checked.adapters)
        self._templates = RequestedTemplates(engine_thread.model, checked.text)
        self._ids = itertools.count()
        self._enqueued: dict[str, Ticket] = {}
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

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **others: object,
    ) -> list[RequestOutput]:
        """Returns one output for each prompt, in order. If any prompt is refused, none is run."""
        refuse_unsupported(others)
        how = Tokenization.of(tokenization_kwargs, self._model)
        tokenized = tokenize_prompts(prompts, self._model, how, mm_processor_kwargs)
        return self._run(tokenized, sampling_params, lora_request, priority, use_tqdm)

    def chat(
        self,
        messages: Chat | Sequence[Chat],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **others: object,
    ) -> list[RequestOutput]:
        others |= {
            "chat_template": chat_template,
            "chat_template_content_format": chat_template_content_format,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "tokenization_kwargs": tokenization_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        tokenized = self._tokenize_chats(messages, others)
        return self._run(tokenized, sampling_params, lora_request, None, use_tqdm)

    def enqueue(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        lora_request: LoRARequests = None,
        *,
        use_tqdm: UseTqdm = True,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **others: object,
    ) -> list[str]:
        """Queues the prompts and returns their request ids at once, with no progress bar.

        They run when the engine is awake.
        """
        refuse_unsupported(others)
        how = Tokenization.of(tokenization_kwargs, self._model)
        tokenized = tokenize_prompts(prompts, self._model, how, mm_processor_kwargs)
        return self._enqueue(self._make_tickets(tokenized, sampling_params, lora_request, priority))

    def enqueue_chat(
        self,
        messages: Chat | Sequence[Chat],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,
        **options: object,
    ) -> list[str]:
        """Does for chats what `enqueue` does for prompts. The options are those of `chat`."""
        tokenized = self._tokenize_chats(messages, options)
        return self._enqueue(self._make_tickets(tokenized, sampling_params, lora_request, priority))

    def wait_for_completion(self, *, use_tqdm: UseTqdm = True) -> list[RequestOutput]:
        """Returns the outputs of all enqueued prompts, in order.

        If this raises or is interrupted, no output is lost. A prompt's own error is raised only once.
        """
        tickets = list(self._enqueued.values())
        try:
            outputs = wait_for(tickets, self._engine_thread, use_tqdm)
        except (InvalidRequest, TransferFailed) as error:
            for ticket in tickets:
                if ticket.output.done() and ticket.output.exception() is error:
                    self._enqueued.pop(ticket.id, None)
            raise
        return [output for output in outputs if self._enqueued.pop(output.request_id, None)]

    def sleep(self, level: int = 1, mode: str = "keep", reset_connector: bool = True) -> None:
        """Puts the engine to sleep. `reset_connector` is accepted because vLLM has it; there is nothing to reset."""
        self._engine_thread.submit(lambda: self._model.control.sleep(level, mode)).result()

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Returns whether the engine is now fully awake."""
        return not self._engine_thread.submit(lambda: self._model.control.wake(listed(tags))).result()

    def is_sleeping(self) -> bool:
        return self._model.control.is_sleeping

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        control = self._model.control
        self._engine_thread.submit(lambda: control.reset_prefix_cache(reset_running_requests, reset_connector)).result()
        return True

    def reset_mm_cache(self) -> None:
        """Trainers call this. No pixels are cached, and what the tower made of them goes with the prefix cache."""

    def get_metrics(self) -> list[Metric]:
        return self._engine_thread.call(lambda: snapshot(self._model.engine.meter.metrics))

    def update_weights(self, weights: NewWeights, weight_version: str | None = None) -> str:
        """Copies in some or all weights, named as in the checkpoint, and returns the new version.

        A dict or a list is checked whole before anything changes. An iterator is read on this thread, one tensor at a
        time, so it may gather shards and reuse a buffer.
        """
        update = self._check_update(weights)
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
                    self._model.engine.store.write(*update)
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
        checked = self._profile_options(profile_prefix, delay_iterations, max_iterations, profiler_kwargs)
        self._engine_thread.call(lambda: self._model.engine.profiler.start_manual(checked))

    def stop_profile(self) -> dict[str, Any] | None:
        """Returns a report with the trace file's path as `trace` and its `summary`, or None if no profile was
        started.
        """
        engine = self._model.engine
        return self._engine_thread.submit(lambda: engine.unless_stopped(engine.profiler.stop_manual())).result()

    @property
    def _model(self) -> LoadedModel:
        return self._engine_thread.model

    def _tokenize_chats(self, messages: Chat | Sequence[Chat], given: dict[str, Any]) -> list[Tokenized]:
        def take(name: str) -> Any:
            return given.pop(name, None)

        model = self._templates.model_with(take("chat_template"), take("chat_template_content_format"))
        how, fields = Tokenization.of(take("tokenization_kwargs"), model), {name: take(name) for name in _CHAT_FIELDS}
        refuse_unsupported(given)
        return tokenize_chats(messages, model, how, fields)

    def _enqueue(self, tickets: list[Ticket]) -> list[str]:
        with self._started(tickets):
            self._enqueued.update({ticket.id: ticket for ticket in tickets})
            return [ticket.id for ticket in tickets]

    def _run(
        self,
        prompts: list[Tokenized],
        params: Params,
        loras: LoRARequests,
        priority: Sequence[int] | None,
        use_tqdm: UseTqdm,
    ) -> list[RequestOutput]:
        if self._engine_thread.call(lambda: self._model.control.stays_asleep):
            raise asleep(self._model, "To queue requests meanwhile, use enqueue()")
        tickets = self._make_tickets(prompts, params, loras, priority)
        with self._started(tickets):
            try:
                return wait_for(tickets, self._engine_thread, use_tqdm)
            # Another thread put the engine to sleep, so keep the jobs for wait_for_completion.
            except WrongState as error:
                self._enqueued.update({ticket.id: ticket for ticket in tickets})
                slept = error
        raise slept

    @contextmanager
    def _started(self, tickets: list[Ticket]) -> Iterator[None]:
        """Starts the jobs, and aborts them if the block raises, as on Ctrl-C, because nobody could collect their
        outputs.
        """

        def start() -> None:
            for ticket in tickets:
                ticket.start()

        try:
            self._engine_thread.call(start)
            yield
        except BaseException:
            with suppress(EngineStopped):
                self._engine_thread.submit(lambda: abort(tickets)).result()
            for ticket in tickets:
                self._enqueued.pop(ticket.id, None)
            raise

    def _make_tickets(
        self, prompts: list[Tokenized], params: Params, loras: LoRARequests, priority: Sequence[int] | None
    ) -> list[Ticket]:
        model, arrived = self._model, time.monotonic()
        if params is None:
            params = self.get_default_sampling_params()
        each = _for_each(params, prompts, "sampling_params", lambda one: frozen_params(one, model.max_model_len))
        priorities = _for_each(0 if priority is None else priority, prompts, "priority", operator.index)
        asked = _for_each(loras, prompts, "lora_request", check_lora_request)
        adapters, tickets = self._adapters.resolve(asked, model), []
        for number, prompt in enumerate(prompts):
            try:
                its = each[number], priorities[number], adapters[number], asked[number]
                job = Job(model, str(next(self._ids)), prompt, *its, arrived)
                if job.grammar:
                    job.constrain(job.grammar.wait_for(model.grammars.submit(job.grammar)))
            except InvalidRequest as error:
                raise InvalidRequest(f"{error} (at index {number})", error.field) from None
            tickets.append(Ticket(job))
        return tickets


def _for_each(given: Any, prompts: Sequence[object], name: str, check: Callable[[Any], T]) -> list[T]:
    if isinstance(given, str) or (not isinstance(given, Sequence) and getattr(given, "ndim", 0) == 0):
        return [check(given)] * len(prompts)
    if len(given) != len(prompts):
        raise InvalidRequest(f"there are {len(prompts)} prompts but {len(given)} of {name}", name)
    return [check(item) for item in given]
