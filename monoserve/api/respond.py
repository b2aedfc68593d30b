"""The way up, shared by all generating routes: from the engine's deltas to a reply or a stream.

A client that disconnects has its handler cancelled, which leaves `generate` and so aborts its requests.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar

from aiohttp import web

from monoserve.api.bodies import B, transfer_params
from monoserve.api.encoding import Json, json_response
from monoserve.api.errors import describe, is_disconnect
from monoserve.api.grammars import compile_grammar
from monoserve.api.job import Job
from monoserve.api.service import SERVICE, Service
from monoserve.core.errors import BAD_LOGITS, GenerationFailed
from monoserve.core.outputs import Delta
from monoserve.engine.generation import Generation

T = TypeVar("T")

_INLINE_LOGPROBS = 64  # tokens; spelling out more would hold up the event loop
_TOKENS_PER_LOGPROB = 16  # parsing that many takes about as long


async def respond(
    http: web.Request,
    kind: type[B],
    make_job: Callable[[Service, B, Mapping[str, str]], Job],
    recalled_bytes: Callable[[B], int] | None = None,
) -> web.StreamResponse:
    service, data = http.app[SERVICE], await http.read()
    with ExitStack() as places:
        try:
            place = places.enter_context(service.queue.place())
            job = await service.read(
                http, kind, lambda body: make_job(service, body, http.headers).admit(), recalled_bytes
            )
            place.grow(len(job.requests))
            await compile_grammar(job)
        except BaseException:
            if (connections := service.model.engine.connections).connectors and (params := transfer_params(data)):
                connections.tell(lambda connector: connector.refused(params))
            raise
        return await _run(http, job)


async def _run(http: web.Request, job: Job) -> web.StreamResponse:
    exchange = job.exchange
    if exchange.params and http.transport:
        exchange.address = http.transport.get_extra_info("sockname")[:2]
    with job.model.engine.generate(job.requests, (job.request_id, job.envelope["id"]), exchange) as generation:
        if job.body.stream:
            return await _stream(http, job, generation)
        async for deltas in generation:
            _transcribe(job, generation, deltas)
        if not (extra := await _conclude(job, generation)):
            return await _reply(job, {})
        # Connectors hold things for the reader of this reply, and must hear whether it went out.
        response = await _reply(job, extra)
        with suppress(ConnectionError):
            await response.prepare(http)
            await response.write_eof()
            exchange.was_answered = True
        return response


async def _conclude(job: Job, generation: Generation) -> Json:
    """What connectors add to the reply, once they are ready for it to go out."""
    has_news = await job.model.engine.connections.conclude(generation, job.exchange, job.transcripts)
    return {"kv_transfer_params": job.exchange.reply} if has_news else {}


async def _reply(job: Job, extra: Json) -> web.Response:
    num_tokens = sum(transcript.num_tokens for transcript in job.transcripts)
    num_logprobs = sum(len(transcript.prompt_logprobs) for transcript in job.transcripts)
    num_logprobs += num_tokens // _TOKENS_PER_LOGPROB if job.params.logprobs is None else num_tokens
    response = await _spell(lambda: json_response(job.reply(extra)), num_logprobs)
    response.headers["X-Request-Id"] = job.request_id
    return response


def _transcribe(job: Job, generation: Generation, deltas: list[tuple[int, Delta]]) -> list[int]:
    """Returns the choices that have something new."""
    job.note_versions(generation.weight_versions)
    changed = generation.transcribe(deltas, job.transcripts)
    for index in changed:
        if job.transcripts[index].finish_reason == "error":
            raise GenerationFailed(BAD_LOGITS)
    return changed


async def _spell(write: Callable[[], T], num_logprobs: int) -> T:
    return write() if num_logprobs <= _INLINE_LOGPROBS else await asyncio.to_thread(write)


async def _stream(http: web.Request, job: Job, generation: Generation) -> web.StreamResponse:
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Request-Id": job.request_id}
    )
    if generation.is_fetching:  # so that a failure of that can still have a status
        await generation.mailbox.until_filled()
    else:
        await asyncio.sleep(0)  # an idle engine launches first, so that the headers are written while the device works
    with suppress(ConnectionError):
        await response.prepare(http)
        try:
            if start := job.stream_start():
                await response.write(start)
            async for deltas in generation:
                if changed := _transcribe(job, generation, deltas):
                    num_logprobs = sum(len(delta.logprobs) + len(delta.prompt_logprobs) for _, delta in deltas)
                    extra = await _conclude(job, generation) if generation.is_over else {}
                    await response.write(await _spell(partial(job.stream_news, changed, extra), num_logprobs))
                    job.exchange.was_answered = bool(extra)
            ending = job.stream_end()
        except Exception as error:
            if is_disconnect(error, http):
                raise
            ending = job.stream_failure(describe(error)[1])
        await response.write_eof(ending)
    return response
