"""Runs a job for any generating route, and turns the engine's deltas into a reply or a stream.

When a client disconnects, its handler is cancelled. That exits the `generate` block, which aborts the job's requests.
"""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import suppress

from aiohttp import web

from monoserve.api.bodies import B, transfer_params
from monoserve.api.caller import CALLER, Caller
from monoserve.api.encoding import Json
from monoserve.api.errors import describe, is_disconnect
from monoserve.api.event_stream import EventStream
from monoserve.api.job import Job
from monoserve.api.plain_chunks import PlainChunks, plain_chunks
from monoserve.api.reply import Reply
from monoserve.api.service import Reservation
from monoserve.core.errors import BAD_LOGITS, GenerationFailed
from monoserve.core.outputs import Delta
from monoserve.engine.generation import Generation

_MAX_SEARCHED_BYTES = 2**22
# Above the first number of choices, aborting a job is slow enough to be throttled. Above the second, so is starting it.
_MANY_CHOICES, _VERY_MANY_CHOICES = 8, 128


async def respond(
    http: web.Request,
    kind: type[B],
    make_reply: Callable[[Caller, B], Reply],
    referenced_bytes: Callable[[B], int] | None = None,
) -> web.StreamResponse:
    caller, job = http[CALLER], None

    def admit(body: B) -> Reply:
        reply = make_reply(caller, body)
        return reply if reply.job.images else reply.admit()

    async def admit_in_crowd(body: B) -> Reply:
        if (reply := make_reply(caller, body)).job.images:
            return reply
        return reply.admit() if await reply.job.cache_prompt() else await caller.prepare(reply.admit)

    with Reservation(queue := caller.service.queue) as reservation:
        try:
            await caller.receive()
            reservation.grow(1)  # the number of choices is not known yet
            on_loop = admit_in_crowd if queue.num_requests > 1 else None  # a lone request has nobody to share with
            reply = await caller.read(kind, admit, referenced_bytes, on_loop)
            job = reply.job
            if job.images:
                await caller.prepare_with(job.images, reply.admit)
            reservation.grow(len(job.requests))
            if job.images:
                await job.decode_images()
            await _compile_grammar(job)
            if len(job.requests) > _VERY_MANY_CHOICES:
                await caller.service.long_throttle.take()
            if grammar := job.requests[0].grammar:
                caller.claim.grow(len(job.requests) * grammar.bytes_per_choice, "n")
        except BaseException:
            _report_refusal(caller, job)
            raise
        return await _run(caller, reply)


async def count_prompt(
    http: web.Request,
    kind: type[B],
    make_reply: Callable[[Caller, B], Reply],
    referenced_bytes: Callable[[B], int] | None = None,
) -> int:
    """Returns the number of tokens in the prompt that `respond` would run."""
    caller = http[CALLER]

    def count(body: B) -> int | Job:
        job = make_reply(caller, body).job
        return job if job.images else len(job.render()[0])

    if isinstance(job := await caller.read(kind, count, referenced_bytes), int):
        return job
    assert job.images
    return len((await caller.prepare_with(job.images, job.render))[0])


async def _compile_grammar(job: Job) -> None:
    """Attaches the compiled grammar to the job's requests.

    Cancelling this stops the compilation, unless another request is waiting for the same grammar.
    """
    if not job.grammar:
        return
    with job.naming_fields():
        if not (compiling := job.model.grammars.submit(job.grammar)).done():
            await asyncio.wrap_future(compiling)
        job.requests = job.model.engine.admission.constrain(job.requests, job.grammar.wait_for(compiling))


def _report_refusal(caller: Caller, job: Job | None) -> None:
    """Tells connectors that a request was refused, because a peer may hold KV for it.

    A huge body is not searched for `kv_transfer_params`, and its lease expires instead.
    """
    connections = caller.service.model.engine.connections
    is_searched = connections.handlers and (job or caller.body_bytes <= _MAX_SEARCHED_BYTES)
    if is_searched and (params := job.options.kv_transfer_params if job else transfer_params(caller.data)):
        connections.refused(params)


async def _run(caller: Caller, reply: Reply) -> web.StreamResponse:
    http, job, exchange = caller.http, reply.job, reply.job.exchange
    if exchange.params and http.transport:
        exchange.address = http.transport.get_extra_info("sockname")[:2]
    names = job.request_id, reply.envelope["id"]
    with job.model.engine.generate(job.requests, names, exchange, job.options.stream) as generation:
        caller.claim.has_started, generation.on_growth = True, job.note_growth
        try:
            return await (_stream if job.options.stream else _whole)(caller, reply, generation)
        except asyncio.CancelledError:
            if (count := len(job.requests)) > _MANY_CHOICES:  # a router that goes down drops all its requests at once
                await (
                    caller.service.long_throttle if count > _VERY_MANY_CHOICES else caller.service.heavy_throttle
                ).take()
            raise
        finally:
            caller.service.monitor.generated(http, job.request_id, generation, job.transcripts)


async def _whole(caller: Caller, reply: Reply, generation: Generation) -> web.StreamResponse:
    job = reply.job
    async for deltas in generation:
        _transcribe(reply, generation, deltas)
    extra = await _conclude(job, generation)
    response = await caller.reply(lambda: reply.whole(extra), reply.whole_bytes(), job.request_id)
    if extra:  # connectors hold resources for this reply's reader, so they must learn whether it was sent
        with suppress(ConnectionError):
            await response.prepare(caller.http)
            await response.write_eof()
            job.exchange.was_answered = True
    return response


async def _conclude(job: Job, generation: Generation) -> Json:
    """Waits until connectors are ready for the reply to be sent, and returns the fields that they add to it."""
    has_reply = await job.model.engine.conclude(generation, job.exchange, job.transcripts)
    return {"kv_transfer_params": job.exchange.reply} if has_reply else {}


def _transcribe(reply: Reply, generation: Generation, deltas: list[tuple[int, Delta]]) -> list[int]:
    """Adds deltas to the job's transcripts, and returns the indices of the choices that changed."""
    if not (job := reply.job).transcripts:
        job.start()
    if job.pixels:
        job.pixels.settle()
    reply.note_versions(generation.weight_versions)
    changed = generation.transcribe(deltas, job.transcripts)
    for index in changed:
        if job.transcripts[index].finish_reason == "error":
            raise GenerationFailed(BAD_LOGITS)
    return changed


async def _stream(caller: Caller, reply: Reply, generation: Generation) -> web.StreamResponse:
    job = reply.job
    stream = EventStream(caller, job.request_id, reply.names_events)
    plain: PlainChunks | None = None

    def write_chunks() -> tuple[list[int], int] | None:
        """Writes the new output, or returns its choices and size if writing it must wait or the stream is to end."""
        nonlocal plain
        if plain and plain.write():
            return None
        changed, size = _transcribe(reply, generation, deltas := generation.take()), reply.event_bytes(deltas)
        if generation.is_over or not stream.can_write_now(size):
            return changed, size
        stream.write_now(reply.stream_events(changed, {}))
        plain = plain_chunks(stream, generation, reply)
        return None

    if generation.is_fetching:  # delay the headers, so that a failed KV transfer can still get an error status
        await generation.mailbox.until_filled()
    else:
        # Let an idle engine launch first, so that the headers are written while the device works.
        await asyncio.sleep(0)
    with suppress(ConnectionError):
        await stream.open()
        try:
            if len(job.requests) == 1:  # overlaps with the device's first step
                job.start()
            if start := reply.stream_start():
                await stream.write(start, reply.whole_bytes())
            while True:
                changed, size = await generation.mailbox.serve(write_chunks)
                if generation.is_over:
                    break
                await stream.write(reply.stream_events(changed, {}), size)
            extra = await _conclude(job, generation)
            await stream.close(_last_events(reply, changed, extra), size, reply.last_line)
            job.exchange.was_answered = bool(extra)
        except Exception as error:
            if is_disconnect(error, caller.http):
                raise
            failure = describe(error, reply.error_shape)[1]
            caller.service.monitor.failed(caller.http, error)
            # Break the cycle: the generation holds the error, whose frames hold the generation.
            error.__traceback__ = None
            await stream.close(reply.stream_failure(failure), math.inf, reply.last_line)
    return stream.response


def _last_events(reply: Reply, changed: list[int], extra: Json) -> Iterator[Json]:
    yield from reply.stream_events(changed, extra)
    yield from reply.stream_end()  # its usage counts what the last chunks have parsed
