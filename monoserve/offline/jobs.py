"""Runs one prompt of an `LLM` or an `AsyncLLM` on the engine's event loop, and turns its deltas into outputs."""

import logging
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from monoserve.connectors.hidden.saver import TENSORS
from monoserve.connectors.protocol import Exchange
from monoserve.core.adapter import Adapter, LoRARequest
from monoserve.core.errors import BAD_LOGITS, EngineStopped, InvalidRequest, NoTokenLeft, TransferFailed
from monoserve.core.outputs import own_logprobs
from monoserve.core.sampling import RequestOutputKind, SamplingParams
from monoserve.engine.build import LoadedModel
from monoserve.engine.generation import Generation
from monoserve.offline.inputs import Tokenized, grammar_text
from monoserve.offline.outputs import CompletionOutput, Logprob, RequestOutput, RequestStateStats, by_token
from monoserve.text.grammars.grammar import Grammar
from monoserve.text.replies.reply_format import markers_of
from monoserve.text.transcript import NO_MARKERS, Transcript

log = logging.getLogger(__name__)


class Job:
    """Any thread may make a job, which checks the request. If it has a `grammar`, compile that and `constrain` it."""

    def __init__(
        self,
        model: LoadedModel,
        request_id: str,
        prompt: Tokenized,
        params: SamplingParams,
        priority: int,
        adapter: Adapter | None,
        lora_request: LoRARequest | str | None,
        arrived: float,
    ) -> None:
        """`arrived` is the time of the call, on the monotonic clock."""
        self.id = request_id
        self._model, self._prompt, self._params, self._lora_request = model, prompt, params, lora_request
        self._requests = model.engine.admission.admit(
            [prompt.tokens],
            params,
            priority=priority,
            cache_salt=prompt.cache_salt,
            adapter=adapter,
            thinking=prompt.thinking,
            is_raw=not prompt.has_headers,
            images=prompt.images,
        )
        asked = params.structured_outputs
        self.grammar = None if asked is None else grammar_text(asked, prompt, model)
        self._exchange = Exchange((params.extra_args or {}).get("kv_transfer_params", {}))
        model.engine.connections.check(self._exchange, 1)
        self._arrived = arrived
        self._stats = RequestStateStats(time.time() - (time.monotonic() - arrived))
        self._generation: Generation | None = None
        self._is_aborted = False

    @property
    def is_open(self) -> bool:
        """Whether the engine has yet to finish a choice. Outputs may remain to be read after that."""
        return not self._generation or not self._generation.has_ended

    def constrain(self, grammar: Grammar) -> None:
        self._requests = self._model.engine.admission.constrain(self._requests, grammar)

    def abort(self) -> None:
        """Ends the open choices as `abort`, now or as soon as the job starts."""
        self._is_aborted = True
        if self._generation:
            self._model.engine.abort_generation(self._generation)

    async def run(self, kind: RequestOutputKind) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs. The last is `finished`, and comes when the engine has let go of the job."""
        engine, exchange, is_stream = self._model.engine, self._exchange, kind is not RequestOutputKind.FINAL_ONLY
        self._start(is_delta=kind is RequestOutputKind.DELTA)
        changed, reply = list[int](), dict[str, Any]()
        failure: Exception | None = None
        try:
            with engine.generate(self._requests, (self.id,), exchange, is_stream) as generation:
                self._generation = generation
                if self._is_aborted:
                    self.abort()
                while not generation.is_over:
                    if changed and is_stream:
                        yield self._output(changed, is_last=False)
                        changed = []
                    deltas = await generation.mailbox.serve(generation.take)
                    changed = [index for index in generation.transcribe(deltas, self._transcripts) if self._read(index)]
                    self._note(generation)
                if await engine.conclude(generation, exchange, self._transcripts):
                    reply, exchange.was_answered = dict(exchange.reply), True
        except NoTokenLeft as error:  # raising it would lose the other outputs of an LLM's call
            failure = error
        except (EngineStopped, InvalidRequest, TransferFailed):
            raise
        except Exception as error:  # likewise for a grammar's or a connector's error
            failure = error
        finally:
            self._generation = None
        yield self._last_output(set(changed), reply, failure)

    def _start(self, is_delta: bool) -> None:
        tokenizer, prompt, scored = self._model.tokenizer, self._prompt, self._params.logprobs is not None
        # Under a grammar, the first space is part of the match.
        starts_text = prompt.starts_text and not self.grammar
        # Without the markers, the words of the headers would run into the text.
        markers = markers_of(self._model.reply_format, tokenizer.special_token) if prompt.has_headers else NO_MARKERS
        self._is_delta = is_delta
        self._transcripts = [Transcript(tokenizer, request, markers, starts_text) for request in self._requests]
        self._choices = [
            CompletionOutput(index, "", [], 0.0 if scored else None, [] if scored else None)
            for index in range(len(self._requests))
        ]
        self._prompt_ids, self._versions = list(prompt.tokens), [self._model.engine.store.version]
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._owes_prompt_logprobs = self._params.prompt_logprobs is not None

    def _read(self, index: int) -> bool:
        """Makes a choice's next output from its transcript, and returns whether that has anything new.

        A choice's cumulative outputs share their lists, as in vLLM. Copies would make a stream's cost quadratic.
        """
        segment, last = self._transcripts[index].take(), self._choices[index]
        ids, logprobs, total = list(segment.ids), None, last.cumulative_logprob
        if total is not None:
            logprobs = by_token(ids, segment.logprobs, self._model.tokenizer)
            total = sum(own_logprobs(segment.logprobs), total)
        text = segment.text if self._params.detokenize else ""
        is_news = bool(ids or text or segment.finish_reason)
        self._stats.num_generation_tokens += len(ids)
        if not self._is_delta:
            last.token_ids += ids
            if last.logprobs is not None and logprobs:
                last.logprobs += logprobs
            text, ids, logprobs = last.text + text, last.token_ids, last.logprobs
        reason = segment.finish_reason
        self._choices[index] = CompletionOutput(index, text, ids, total, logprobs, reason, segment.stop_reason)
        return is_news

    def _note(self, generation: Generation) -> None:
        times, stats = generation.times, self._stats
        self._versions, stats.last_token_ts = generation.weight_versions, times.last_token
        if not stats.first_token_ts:
            stats.queued_ts, stats.scheduled_ts, stats.first_token_ts = times.arrived, times.admitted, times.first_token
            stats.first_token_latency = times.first_token and times.first_token - self._arrived

    def _output(self, changed: Sequence[int], is_last: bool) -> RequestOutput:
        first = self._transcripts[0]
        if self._owes_prompt_logprobs and first.is_prompt_scored:
            scores = by_token(self._prompt_ids[1:], first.prompt_logprobs, self._model.tokenizer)
            self._owes_prompt_logprobs, self._prompt_logprobs = False, [None, *scores]
        elif self._is_delta:
            self._prompt_logprobs = None
        return RequestOutput(
            self.id,
            self._prompt.text,
            self._prompt_ids,
            self._prompt_logprobs,
            [self._choices[index] for index in changed] if self._is_delta else self._choices.copy(),
            first.num_cached,
            self._versions,
            is_last,
            None,
            self._lora_request,
            self._stats,
        )

    def _last_output(self, changed: set[int], reply: dict[str, Any], failure: Exception | None) -> RequestOutput:
        if failure or any(choice.finish_reason == "error" for choice in self._choices):
            log.warning("Request %s has failed: %s", self.id, repr(failure) if failure else BAD_LOGITS)
            self._stats.is_corrupted = True
        if failure or TENSORS in reply:  # this is news for every choice, even for one whose end has been given out
            for index, states in enumerate(reply.pop(TENSORS, [None] * len(self._choices))):
                if index not in changed:
                    self._read(index)  # so that a delta does not repeat the last one
                choice = self._choices[index]
                choice.hidden_states, choice.finish_reason = states, "error" if failure else choice.finish_reason
            changed = set(range(len(self._choices)))
        output = self._output(sorted(changed), is_last=True)
        output.kv_transfer_params = reply or None
        return output
