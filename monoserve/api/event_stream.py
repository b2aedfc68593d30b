"""Writes a reply of server-sent events, at the pace at which the client reads."""

from collections.abc import Iterable, Iterator

from aiohttp import hdrs, web

from monoserve.api.caller import SMALL_REPLY_BYTES, Caller
from monoserve.api.encoding import Json, event, event_pieces, named_event


class EventStream:
    """Each `size` is an estimate of the events' encoded bytes. Large ones are encoded on a thread, piece by piece."""

    __slots__ = ("_caller", "_encode", "_is_chunked", "_names_events", "_protocol", "response")

    def __init__(self, caller: Caller, request_id: str, names_events: bool) -> None:
        self.response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Request-Id": request_id}
        )
        self._caller, self._protocol = caller, caller.http.protocol
        self._names_events, self._encode = names_events, named_event if names_events else event
        self._is_chunked = False

    async def open(self) -> None:
        await self.response.prepare(self._caller.http)
        self._is_chunked = hdrs.TRANSFER_ENCODING in self.response.headers  # HTTP/1.0 has no chunks

    def can_write_now(self, size: int) -> bool:
        transport = self._protocol.transport
        return size <= SMALL_REPLY_BYTES and not (
            transport is None or transport.is_closing() or self._protocol.writing_paused
        )

    def write_now(self, events: Iterable[Json]) -> None:
        """Needs `can_write_now`."""
        self.send(b"".join(map(self._encode, events)))

    def send(self, data: bytes) -> None:
        """Needs `can_write_now`. It writes to the transport, because aiohttp's own `write` needs a task."""
        assert self._protocol.transport
        if data:  # an empty chunk would end the reply
            self._protocol.transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)

    async def write(self, events: Iterable[Json], size: int) -> None:
        """Returns once the client has read enough for more to be written."""
        await self.response.write(await self._rest_of(events, size))
        await self._caller.http.writer.drain()

    async def close(self, events: Iterable[Json], size: float, last_line: bytes) -> None:
        await self.response.write_eof(await self._rest_of(events, size) + last_line)

    async def _rest_of(self, events: Iterable[Json], size: float) -> bytes:
        """Returns small events encoded. Of large ones, it writes all but the end of the last, and returns that.

        A client may hang up once it has the last event, so that must not be whole before the stream has ended.
        """
        if size <= SMALL_REPLY_BYTES:
            return b"".join(map(self._encode, events))
        last = b""

        def all_but_last() -> Iterator[bytes]:
            nonlocal last
            for content in events:
                for piece in event_pieces(content, self._names_events):
                    yield last
                    last = piece

        await self._caller.write(self.response, all_but_last())
        return last
