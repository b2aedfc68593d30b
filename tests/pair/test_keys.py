"""What keys do between a prefill and a decode server: none is sent, and tenants stay apart."""

import asyncio
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import aiohttp
import msgspec
import pytest

from monoserve.connectors.nixl import messages as m
from monoserve.core.errors import StartupError
from tests.checkpoints import random_tokens
from tests.pair.router import LASTING, PATH, Growth, ask, port_of, send_prefill_request, tokens
from tests.pair.test_trust import changed

PROMPT = random_tokens(70)
KEYS = ["first-tenant", "second-tenant"]
TENANTS = {"api_key": KEYS, "admin_key": "operator"}
FIRST, SECOND = ({"Authorization": f"Bearer {key}"} for key in KEYS)
STRICT = {"kv_load_failure_policy": "fail"}


@contextmanager
def forwarding(port):
    """Forwards another loopback port to this one. Yields that port, and the bytes that went out and came back."""
    out, back = bytearray(), bytearray()

    def copy(source, target, record):
        with suppress(OSError):
            while data := source.recv(2**16):
                record += data
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def forward(near, *_):
        with socket.create_connection(("127.0.0.1", port)) as far:
            threading.Thread(target=copy, args=(far, near, back), daemon=True).start()
            copy(near, far, out)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address[1], out, back
        finally:
            server.shutdown()


@pytest.mark.parametrize("keys", [{"api_key": KEYS[0]}, TENANTS], ids=["one key", "tenants"])
def test_an_address_that_a_request_names_gets_no_key_and_cannot_relay_the_proof(start, reference, keys):
    producer, consumer = start(kv_role="producer", **keys), start(kv_role="consumer", **keys | STRICT)
    body = send_prefill_request(producer, ask(PROMPT), FIRST)
    with forwarding(port_of(producer)) as (port, out, back):
        status, reply = consumer.call(PATH, changed(body, remote_port=port), FIRST)
    assert b"GET /kv/link" in out and not any(word in out for word in (b"Authorization", b"tenant", b"operator"))
    assert status == 500 and "not its own address" in reply["error"]["message"] and b"region" not in back
    growth = Growth(consumer)
    assert tokens(consumer, body, FIRST) == reference.greedy(PROMPT, 6) and growth.fetched == 70


def test_a_prefill_peer_may_be_behind_a_proxy_and_admin_keys_may_be_rotated(start):
    producer = start(kv_role="producer", api_key=KEYS, admin_key=["old", "operator"])
    with forwarding(port_of(producer)) as (port, out, _):
        peer = {"prefill_peer": f"http://127.0.0.1:{port}", "remote_prefill_min_tokens": 0}
        growth = Growth(consumer := start(api_key=KEYS, admin_key=["new", "operator"], **peer))
        tokens(consumer, ask(PROMPT), SECOND)
    assert growth.fetched == 70 and b"Authorization" not in out


def test_a_proof_opens_one_link_and_an_api_key_opens_none(pair, monkeypatch):
    sent, send = [], m.send
    monkeypatch.setattr(m, "send", lambda socket, message: (sent.append(message), send(socket, message))[1])
    producer, consumer = pair(TENANTS, **TENANTS)
    tokens(consumer, ask(PROMPT), FIRST)
    [proof] = [message for message in sent if isinstance(message, m.Proof)]

    async def answers_to(*frames):
        url = producer.url + m.LINK_PATH
        async with aiohttp.ClientSession(headers=FIRST) as session, session.ws_connect(url) as socket:
            with suppress(ConnectionError):
                for frame in frames:
                    await socket.send_bytes(frame)
            return [msgspec.msgpack.decode(frame.data) async for frame in socket if frame.type is frame.type.BINARY]

    _, verdict = asyncio.run(answers_to(msgspec.msgpack.encode(proof)))
    assert verdict == {"mac": b"", "refusal": "the two servers do not have the same --admin-key"}
    for frames in ([msgspec.msgpack.encode(m.Ping())], [bytes(m.PIECE_BYTES)] * 2, [bytes(3 * m.PIECE_BYTES)]):
        assert all("protocol" in answer for answer in asyncio.run(answers_to(*frames)))


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        ({}, "several --api-key values"),
        ({"api_key": KEYS[0]}, "several --api-key values"),
        ({"api_key": KEYS, "admin_key": KEYS[0]}, "same --admin-key"),
    ],
)
def test_a_tenant_cannot_bring_kv_from_a_producer_of_its_own(start, theirs, words):
    own, consumer = start(kv_role="producer", **theirs), start(kv_role="consumer", **TENANTS | STRICT)
    status, message = consumer.refusal(PATH, send_prefill_request(own, ask(PROMPT), FIRST), FIRST)
    assert status == 500 and words in message and consumer.metrics()["nixl_bytes_transferred_count"] == 0


def test_a_producer_that_admits_anyone_must_still_prove_its_own_key(start, monkeypatch):
    async def admit(_, socket, kv_host):
        await m.send(socket, m.Challenge(m.PROTOCOL, bytes(16), needs_proof=True, has_tenants=True))
        await m.send(socket, m.Verdict((await m.receive(socket, m.Proof)).macs[0], ""))

    monkeypatch.setattr("monoserve.connectors.nixl.handshake.Credentials.admit_consumer", admit)
    own, consumer = start(kv_role="producer"), start(kv_role="consumer", **TENANTS | STRICT)
    assert "cannot prove" in consumer.refusal(PATH, send_prefill_request(own, ask(PROMPT)), FIRST)[1]


@pytest.mark.parametrize("role", ["producer", "consumer"])
def test_several_api_keys_need_an_admin_key(start, role):
    with pytest.raises(StartupError, match="same --admin-key"):
        start(kv_role=role, api_key=KEYS)


@pytest.mark.parametrize("size", [m.PIECE_BYTES - 1, m.PIECE_BYTES, m.PIECE_BYTES + 1, 3 * m.PIECE_BYTES])
def test_a_message_of_any_size_arrives_whole(size):
    class Pipe(asyncio.Queue):
        receive = asyncio.Queue.get

        async def send_bytes(self, data):
            assert len(data) <= m.PIECE_BYTES
            self.put_nowait(aiohttp.WSMessage(aiohttp.WSMsgType.BINARY, data, None))

    async def there_and_back(messages):
        pipe = Pipe()
        for message in messages:
            await m.send(pipe, message)
        return [await m.receive(pipe, m.Verdict) for _ in messages]

    messages = [m.Verdict(bytes(size - overhead), "") for overhead in range(32)]
    assert size in [len(msgspec.msgpack.encode(message)) for message in messages]
    assert asyncio.run(there_and_back(messages)) == messages


def test_tenants_stay_apart_in_both_prefix_caches(pair, reference):
    producer, consumer = pair(TENANTS | LASTING, **TENANTS | STRICT)

    def cached(server, key, prompt=PROMPT):
        return server.post(PATH, ask(prompt, cache_salt="mine"), key)["usage"]["prompt_tokens_details"]["cached_tokens"]

    growth = Growth(consumer)
    assert (cached(consumer, FIRST), growth.fetched) == (0, 70)
    assert [cached(producer, key) for key in (SECOND, FIRST)] == [0, 64]
    assert [cached(consumer, key) for key in (SECOND, FIRST)] == [0, 64]
    leased = send_prefill_request(producer, ask(random_tokens(70, seed=1)), FIRST)
    assert "the lease is for another prompt" in consumer.refusal(PATH, leased, SECOND)[1]
