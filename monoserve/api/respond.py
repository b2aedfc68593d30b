"""The way up, shared by completions and chat: from the engine's deltas to a reply or a stream.

A client that disconnects has its handler cancelled, which leaves `generate` and so aborts its requests.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from aiohttp import web

from monoserve.api.bodies import B, transfer_params
from monoserve.api.errors import describe
from monoserve.api.job import Job, Json
from monoserve.api.service import SERVICE, json_response
from monoserve.api.wire import StreamOptions
from monoserve.core.errors import BAD_LOGITS, GenerationFailed
from monoserve.core.outputs import Delta
from monoserve.engine.generation import Generation

T = TypeVar("T")

_INLINE_LOGPROBS = 64  # tokens; spelling out more would hold up the event loop


async def respond(http: web.Request, kind: type[B], make_job: Callable[[B], Job]) -> web.StreamResponse:
    job = await _read_job(http, kind, make_job)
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


async def _read_job(http: web.Request, kind: type[B], make_job: Callable[[B], Job]) -> Job:
    service, data = http.app[SERVICE], await http.read()
    try:
        return await service.read(http, kind, lambda body: make_job(body).admit())
    except BaseException:
        if (connections := service.model.engine.connections).connectors and (params := transfer_params(data)):
            connections.tell(lambda connector: connector.refused(params))
        raise


async def _conclude(job: Job, generation: Generation) -> Json:
    """What connectors add to the reply, once they are ready for it to go out."""
    has_news = await job.model.engine.connections.conclude(generation, job.exchange, job.transcripts)
    return {"kv_transfer_params": job.exchange.reply} if has_news else {}


async def _reply(job: Job, extra: Json) -> web.Response:
    def write() -> web.Response:
        segments = [transcript.take() for transcript in job.transcripts]
        return json_response(job.envelope | job.reply(segments) | {"usage": job.usage()} | extra)

    num_logprobs = sum(len(transcript.prompt_logprobs) for transcript in job.transcripts)
    if job.params.logprobs is not None:
        num_logprobs += sum(transcript.num_tokens for transcript in job.transcripts)
    response = await _spell(write, num_logprobs)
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
    options = job.body.stream_options or StreamOptions()
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Request-Id": job.request_id}
    )

    def write(changed: list[int], extra: Json) -> bytes:
        usage: Json = {}
        if options.include_usage:
            usage["usage"] = job.usage() if options.continuous_usage_stats else None
        chunks = [chunk for index in changed for chunk in job.chunks(index, job.transcripts[index].take())]
        chunks[-1] |= extra
        return b"".join(_event(job.envelope | chunk | usage) for chunk in chunks)

    if generation.is_fetching:  # so that a failure of that can still have a status
        await generation.mailbox.until_filled()
    with suppress(ConnectionError):  # a write can notice the disconnect before the cancellation comes
        await response.prepare(http)
        try:
            async for deltas in generation:
                if changed := _transcribe(job, generation, deltas):
                    num_logprobs = sum(len(delta.logprobs) + len(delta.prompt_logprobs) for _, delta in deltas)
                    extra = await _conclude(job, generation) if generation.is_over else {}
                    await response.write(await _spell(partial(write, changed, extra), num_logprobs))
                    job.exchange.was_answered = bool(extra)
            ending = _event(job.envelope | {"choices": [], "usage": job.usage()}) if options.include_usage else b""
        except ConnectionError:
            raise
        except Exception as error:
            ending = _event(describe(error)[1])
        await response.write_eof(ending + b"data: [DONE]\n\n")
    return response


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
