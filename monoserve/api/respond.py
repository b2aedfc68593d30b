"""The way up, shared by all generating routes: from the engine's deltas to a reply or a stream.

A client that disconnects has its handler cancelled, which leaves `generate` and so aborts its requests.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress

from aiohttp import web

from monoserve.api.bodies import B, transfer_params
from monoserve.api.caller import CALLER, SMALL_REPLY_BYTES, Caller
from monoserve.api.encoding import Json, event, event_pieces, named_event
from monoserve.api.errors import describe, is_disconnect
from monoserve.api.grammars import compile_grammar
from monoserve.api.job import Job
from monoserve.api.queue import Place
from monoserve.core.errors import BAD_LOGITS, GenerationFailed
from monoserve.core.outputs import Delta
from monoserve.engine.generation import Generation

_MAX_SEARCHED_BYTES = 2**22
# With more than the first, aborting takes long enough to wait for a turn. With more than the second, starting does too.
_MANY_CHOICES, _VERY_MANY_CHOICES = 8, 128


async def respond(
    http: web.Request,
    kind: type[B],
    make_job: Callable[[Caller, B], Job],
    recalled_bytes: Callable[[B], int] | None = None,
) -> web.StreamResponse:
    caller, job = http[CALLER], None
    with Place(caller.service.queue) as place:
        try:
            await caller.receive()
            place.grow(1)  # until more is known
            job = await caller.read(kind, lambda body: make_job(caller, body).admit(), recalled_bytes)
            place.grow(len(job.requests))
            await compile_grammar(job)
            if len(job.requests) > _VERY_MANY_CHOICES:
                await caller.service.long_turns.take()
            if grammar := job.requests[0].grammar:
                caller.claim.grow(len(job.requests) * grammar.bytes_per_choice, "n")
        except BaseException:
            _tell_of_refusal(caller, job)
            raise
        return await _run(caller, job)


def _tell_of_refusal(caller: Caller, job: Job | None) -> None:
    """A peer may hold KV for the request. A huge body is not searched for that, and its lease runs out instead."""
    connections = caller.service.model.engine.connections
    is_searched = connections.connectors and (job or caller.body_bytes <= _MAX_SEARCHED_BYTES)
    if is_searched and (params := job.exchange.params if job else transfer_params(caller.data)):
        connections.tell(lambda connector: connector.refused(params))


async def _run(caller: Caller, job: Job) -> web.StreamResponse:
    http, exchange = caller.http, job.exchange
    if exchange.params and http.transport:
        exchange.address = http.transport.get_extra_info("sockname")[:2]
    with job.model.engine.generate(job.requests, (job.request_id, job.envelope["id"]), exchange) as generation:
        caller.claim.has_started, generation.on_growth = True, job.note_growth
        try:
            return await (_stream if job.body.stream else _reply)(caller, job, generation)
        except asyncio.CancelledError:
            if (count := len(job.requests)) > _MANY_CHOICES:  # a router that goes away takes all its requests at once
                await (caller.service.long_turns if count > _VERY_MANY_CHOICES else caller.service.heavy_turns).take()
            raise


async def _reply(caller: Caller, job: Job, generation: Generation) -> web.StreamResponse:
    async for deltas in generation:
        _transcribe(job, generation, deltas)
    extra = await _conclude(job, generation)
    response = await caller.reply(lambda: job.reply(extra), job.reply_bytes(), job.request_id)
    if extra:  # connectors hold things for the reader of this reply, and must hear whether it went out
        with suppress(ConnectionError):
            await response.prepare(caller.http)
            await response.write_eof()
            job.exchange.was_answered = True
    return response


async def _conclude(job: Job, generation: Generation) -> Json:
    """What connectors add to the reply, once they are ready for it to go out."""
    has_news = await job.model.engine.connections.conclude(generation, job.exchange, job.transcripts)
    return {"kv_transfer_params": job.exchange.reply} if has_news else {}


def _transcribe(job: Job, generation: Generation, deltas: list[tuple[int, Delta]]) -> list[int]:
    """Returns the choices that have something new."""
    if not job.transcripts:
        job.start()
    job.note_versions(generation.weight_versions)
    changed = generation.transcribe(deltas, job.transcripts)
    for index in changed:
        if job.transcripts[index].finish_reason == "error":
            raise GenerationFailed(BAD_LOGITS)
    return changed


async def _stream(caller: Caller, job: Job, generation: Generation) -> web.StreamResponse:
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Request-Id": job.request_id}
    )

    spell = named_event if job.names_events else event

    def join(events: Iterable[Json]) -> bytes:
        return b"".join(map(spell, events))

    async def write_in_pieces(events: Iterable[Json]) -> None:
        await caller.write(response, (piece for content in events for piece in event_pieces(content, job.names_events)))

    if generation.is_fetching:  # so that a failure of that can still have a status
        await generation.mailbox.until_filled()
    else:
        await asyncio.sleep(0)  # an idle engine launches first, so that the headers are written while the device works
    with suppress(ConnectionError):
        await response.prepare(caller.http)
        try:
            if len(job.requests) == 1:  # while the device works
                job.start()
            if (start := job.stream_start()) and job.reply_bytes() <= SMALL_REPLY_BYTES:
                await response.write(join(start))
            elif start:
                await write_in_pieces(start)
            async for deltas in generation:
                if changed := _transcribe(job, generation, deltas):
                    extra = await _conclude(job, generation) if generation.is_over else {}
                    if job.news_bytes(deltas) <= SMALL_REPLY_BYTES:
                        await response.write(join(job.stream_news(changed, extra)))
                    else:
                        await write_in_pieces(job.stream_news(changed, extra))
                    job.exchange.was_answered = bool(extra)
            ending = join(job.stream_end())
        except Exception as error:
            if is_disconnect(error, caller.http):
                raise
            failure = describe(error)[1]
            error.__traceback__ = None  # the generation holds the error, and these frames hold the generation
            await write_in_pieces(job.stream_failure(failure))
            ending = b""
        await response.write_eof(ending + job.last_line)
    return response
