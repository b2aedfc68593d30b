"""A bare connection and malformed requests, for what no HTTP client would do."""

import asyncio
import json
import random
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from bench.soak.answers import Json
from bench.soak.cases import COMPLETIONS, Case


def request_bytes(path: str, body: bytes) -> bytes:
    """Returns a POST in HTTP/1.0, whose reply has no chunks and ends with the connection."""
    return b"POST %s HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (path.encode(), len(body), body)


class Wire:
    def __init__(self) -> None:
        self.received = bytearray()
        self.was_reset = False
        self._socket, self._loop = socket.socket(), asyncio.get_running_loop()
        self._socket.setblocking(False)

    def set_buffer(self, num_bytes: int) -> None:
        """Sets the receive buffer. If it is small before `send`, the server soon notices that nothing is read."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, num_bytes)

    def end_with_reset(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    async def send(self, port: int, data: bytes) -> None:
        await self._loop.sock_connect(self._socket, ("127.0.0.1", port))
        await self._loop.sock_sendall(self._socket, data)

    async def read_until(self, marker: bytes | None = None, count: int = 1) -> None:
        """Reads until the marker has come `count` times, or the connection has ended."""
        try:
            while not (marker and self.received.count(marker) >= count):
                if not (data := await self._loop.sock_recv(self._socket, 2**16)):
                    return
                self.received += data
        except ConnectionResetError:
            self.was_reset = True

    async def read_for(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.read_until()

    def reply(self) -> tuple[int, bytes]:
        """Returns the status, which is 0 until the headers have come, and the body so far."""
        head, end, body = self.received.partition(b"\r\n\r\n")
        return int(head.split()[1]) if end else 0, bytes(body)

    def close(self) -> None:
        self._socket.close()


_BAD_FIELDS: tuple[Json, ...] = (
    {"temperature": -1},
    {"top_p": "high"},
    {"n": 10**9},
    {"logit_bias": {"99999999": 1}},
    {"model": "nobody"},
    {"structured_outputs": {"regex": "(("}},
    {"structured_outputs": {"json": {"not": {}}}},
    {"kv_transfer_params": {"do_remote_prefill": True}},
    {"stop": [1]},
)
_BAD_PROMPTS: tuple[object, ...] = ("", [], [-1], [2**31], [1, "a"], [1] * 50_000)


def _body(case: Case) -> bytes:
    return json.dumps(case.body).encode()


def _bad_json(case: Case, rng: random.Random) -> bytes:
    body = _body(case)
    return request_bytes(case.path, rng.choice([body[: rng.randrange(len(body))], b"[" * 5000, b'{"input": "\xff"}']))


def _bad_field(case: Case, rng: random.Random) -> bytes:
    return request_bytes(case.path, json.dumps(case.body | rng.choice(_BAD_FIELDS)).encode())


def _bad_prompt(case: Case, rng: random.Random) -> bytes:
    return request_bytes(COMPLETIONS, json.dumps({"prompt": rng.choice(_BAD_PROMPTS)}).encode())


def _half_a_body(case: Case, rng: random.Random) -> bytes:
    return request_bytes(case.path, _body(case))[: -rng.randint(1, len(_body(case)))]


def _garbage(case: Case, rng: random.Random) -> bytes:
    return b"\x01" + rng.randbytes(rng.randrange(2000))


def _bad_chunk(case: Case, rng: random.Random) -> bytes:
    return b"POST %s HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\nzz\r\n" % case.path.encode()


# Each kind of malformed request, with the statuses that it may get.
MALFORMED: dict[str, tuple[Callable[[Case, random.Random], bytes], set[int]]] = {
    "bad JSON": (_bad_json, {400}),
    "bad field": (_bad_field, {400, 404}),
    "bad prompt": (_bad_prompt, {400}),
    "half a body": (_half_a_body, {408}),
    "garbage": (_garbage, {400}),
    "bad chunk": (_bad_chunk, {400}),
}
