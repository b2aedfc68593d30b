"""Tells operators how each HTTP request has ended: in the metrics, in the log and as a span.

A prompt, a reply, a path and most errors' messages hold a client's text, so none of them is recorded. The one value
that a client chooses is its request id, which appears only with --enable-log-requests or --otlp-traces-endpoint.
"""

import asyncio
import logging
import time
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler, Middleware

from monoserve.api.errors import Forbidden, Stalled, Unauthorized
from monoserve.api.openapi import ROUTES
from monoserve.api.unsupported import UNSUPPORTED_IN_GENERATION
from monoserve.core.errors import Busy, EngineStopped, InvalidRequest, NotEnoughMemory, WrongState
from monoserve.core.sampling import SamplingParams
from monoserve.engine.generation import Generation
from monoserve.engine.meter import Times
from monoserve.observe.metrics import Metrics
from monoserve.observe.spans import Spans
from monoserve.text.transcript import Transcript

log = logging.getLogger(__name__)
refusal_log = log.getChild("refusals")

QUIET_S = 10
_CLIENT_LEFT = 499  # nginx's status for a client that did not wait for the end of its reply
# The messages of these errors quote nothing that a client has sent.
_QUOTABLE = (Busy, EngineStopped, Forbidden, NotEnoughMemory, Stalled, Unauthorized, WrongState)

Fields = dict[str, str | float]


class _Generated(NamedTuple):
    """What a request has had from the engine."""

    fields: Fields
    params: SamplingParams
    max_tokens: int
    times: Times


@dataclass(slots=True)
class _Visit:
    began: float  # on the monotonic clock
    error: str = ""  # describes why the request was refused, or why its stream failed
    generated: _Generated | None = None


_VISIT = web.RequestKey("visit", _Visit)


class Monitor:
    def __init__(self, metrics: Metrics, model_name: str, logs_requests: bool, spans: Spans | None) -> None:
        self._metrics, self._model_name, self._logs_requests, self._spans = metrics, model_name, logs_requests, spans
        self._unlogged: dict[int, int] = {}  # by status: the refusals since the one that was logged

    def middleware(self, probes: Container[Handler]) -> Middleware:
        """Returns the outermost middleware. It leaves out `probes`, which are polled all day."""

        @web.middleware
        async def watch(request: web.Request, handler: Handler) -> web.StreamResponse:
            if request.match_info.handler in probes:
                return await handler(request)
            request[_VISIT] = visit = _Visit(time.monotonic())
            response = None
            try:
                response = await handler(request)
                return response
            finally:
                self._ended(request, visit, response)

        return watch

    def failed(self, http: web.Request, error: Exception) -> None:
        """Notes the error that a request is answered with, or that ends its stream."""
        if visit := http.get(_VISIT):
            visit.error = _describe(error) + _field_at_fault(http, error)

    def generated(
        self, http: web.Request, request_id: str, generation: Generation, transcripts: Sequence[Transcript]
    ) -> None:
        """Notes a generation that has ended, in whatever way. `transcripts` is empty if no output was read."""
        if not (self._logs_requests or self._spans):
            return
        sequences, visit = generation.sequences, http[_VISIT]
        request = sequences[0].request
        lengths = [len(sequence.output) for sequence in sequences]
        reasons = ["error" if generation.mailbox.error else "abort"] * len(sequences)
        for index, transcript in enumerate(transcripts):
            if transcript.finish_reason:  # after a stop string, the engine may have gone further than the reply
                lengths[index], reasons[index] = transcript.num_tokens, transcript.finish_reason
        prompts = sequences[:: request.params.n]  # as in `usage`, a prompt counts once however many choices it has
        fields: Fields = {
            "id": request_id,
            "model": request.adapter.id.name if request.adapter else self._model_name,
            "prompt_tokens": sum(len(sequence.request.prompt) for sequence in prompts),
            "cached_tokens": sum(sequence.num_cached or 0 for sequence in prompts),
            "completion_tokens": sum(lengths),
            "finish_reason": ",".join(sorted(set(reasons))),
        }
        visit.generated = _Generated(fields, request.params, request.max_tokens, generation.times)

    def unreadable(self, client: str | None, status: int, error: Exception) -> None:
        """Records a request that was refused before it had a route."""
        fields: Fields = {"status": status, "client": client or "unknown", "error": _describe(error)}
        self._metrics.count_http("none", "none", status, 0)
        if self._is_first_refusal(status):
            _log_refusal(status, fields)

    def close(self) -> None:
        if self._spans:
            self._spans.close()

    def _ended(self, http: web.Request, visit: _Visit, response: web.StreamResponse | None) -> None:
        seconds, resource = time.monotonic() - visit.began, http.match_info.route.resource
        route = resource.canonical if resource is not None else "none"
        method = http.method if http.method in hdrs.METH_ALL else "none"
        has_left = not http.transport or http.transport.is_closing()
        status = _CLIENT_LEFT if response is None or (has_left and response.status == 200) else response.status
        self._metrics.count_http(method, route, status, seconds)
        is_first_refusal = bool(visit.error) and self._is_first_refusal(status)
        if self._logs_requests or is_first_refusal:
            fields: Fields = {"method": method, "route": route, "status": status, "client": http.remote or "unknown"}
            error: Fields = {"error": visit.error} if visit.error else {}
            if is_first_refusal:
                _log_refusal(status, fields | error)
            if self._logs_requests:
                log.info("Request", extra={"fields": fields | _details(http, visit, seconds) | error})
        if self._spans and visit.generated:
            about_http: Fields = {"http.request.method": method, "http.route": route}
            about_http["http.response.status_code"] = status
            attributes = about_http | _attributes(visit.generated, visit.began, seconds)
            self._spans.add("llm_request", http.headers, seconds, attributes, visit.error)

    def _is_first_refusal(self, status: int) -> bool:
        """Returns True for a status once in QUIET_S, and counts the rest, so that no client can flood the log."""
        if status in self._unlogged:
            self._unlogged[status] += 1
            return False
        self._unlogged[status] = 0
        asyncio.get_running_loop().call_later(QUIET_S, self._sum_up, status)
        return True

    def _sum_up(self, status: int) -> None:
        if count := self._unlogged.pop(status):
            _log_refusal(status, {"status": status, "count": count}, f" again in the last {QUIET_S:g} s")


def _log_refusal(status: int, fields: Fields, when: str = "") -> None:
    what = "A stream failed" if status in (200, _CLIENT_LEFT) else "Refused"
    refusal_log.log(logging.INFO if 400 <= status < 500 else logging.WARNING, what + when, extra={"fields": fields})


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}" if isinstance(error, _QUOTABLE) else type(error).__name__


def _field_at_fault(http: web.Request, error: Exception) -> str:
    """Names the body's field that an error is about, unless the client has made that name up."""
    if not (isinstance(error, InvalidRequest) and error.field):
        return ""
    name, handler = error.field.partition(".")[0], http.match_info.handler
    bodies = (route.body for routes in http.app[ROUTES].values() for route in routes if route.handler is handler)
    is_known = name in UNSUPPORTED_IN_GENERATION or any(body and name in body.__struct_fields__ for body in bodies)
    return f" ({name})" if is_known else ""


def _details(http: web.Request, visit: _Visit, seconds: float) -> Fields:
    """Returns the rest of a request's log line."""
    fields: Fields = {"id": request_id[:256]} if (request_id := http.headers.get("X-Request-Id")) else {}
    if visit.generated:
        fields |= visit.generated.fields
        latencies = _latencies(visit.generated.times, visit.began)
        names = {"time_in_queue": "queue_s", "time_to_first_token": "first_token_s"}
        fields |= {ours: round(latencies[name], 4) for name, ours in names.items() if name in latencies}
    return fields | {"total_s": round(seconds, 4)}


def _latencies(times: Times, began: float) -> Mapping[str, float]:
    """Returns the length of each stage that a request has reached, under vLLM's names."""
    latencies = {"time_in_queue": times.admitted - times.arrived} if times.admitted else {}
    if times.first_token:
        latencies["time_to_first_token"] = times.first_token - began
        latencies["time_in_model_prefill"] = times.first_token - times.admitted
        latencies["time_in_model_decode"] = times.last_token - times.first_token
        latencies["time_in_model_inference"] = times.last_token - times.admitted
    return latencies


def _attributes(generated: _Generated, began: float, seconds: float) -> Fields:
    fields, params = generated.fields, generated.params
    attributes: Fields = {
        "request.id": fields["id"],
        "request.max_tokens": generated.max_tokens,
        "request.n": params.n,
        "request.temperature": float(params.temperature),
        "request.top_p": float(params.top_p),
        "response.model": fields["model"],
        "usage.prompt_tokens": fields["prompt_tokens"],
        "usage.completion_tokens": fields["completion_tokens"],
        "latency.e2e": seconds,
        **{f"latency.{name}": value for name, value in _latencies(generated.times, began).items()},
    }
    return {f"gen_ai.{name}": value for name, value in attributes.items()}
