"""The handshake that opens a link: two servers prove to each other that they have the same key, without sending it.

A link gives access to the whole KV pool, under any cache salt, and the consumer caches what the link brings. With one
API key there is one tenant, so that key opens the link. With several, no tenant may be trusted with the others' KV, and
the link takes the admin key.

A request can make the consumer dial any port of an allowed host, so the consumer's proof must be useless to whoever
listens there. The proof is an HMAC over a nonce from each side, so it cannot be replayed. It also covers the address
that the consumer dialled, which the producer compares with its own, so it cannot be relayed to a real producer.
"""

import hashlib
import hmac
import ipaddress
import secrets
from collections.abc import Sequence

import msgspec
from aiohttp import ClientWebSocketResponse, web
from yarl import URL

from monoserve.connectors.nixl import messages as m
from monoserve.connectors.nixl.identity import Mismatch
from monoserve.core.errors import PeerError, StartupError
from monoserve.core.settings import ServerSettings

_NONCE_BYTES = 16


class Credentials:
    def __init__(self, settings: ServerSettings) -> None:
        self._has_tenants = settings.has_tenants
        self._flag = "--admin-key" if self._has_tenants else "--api-key"
        if self._has_tenants and not settings.admin_key:
            raise StartupError(
                "with several --api-key values, prefill and decode servers authenticate each other with the admin "
                "key; give all of them the same --admin-key"
            )
        self._secrets = [_stretch(key) for key in (settings.admin_key if self._has_tenants else settings.api_key[:1])]

    async def admit_consumer(self, socket: web.WebSocketResponse, kv_host: str | None) -> None:
        """Runs the producer's half of the handshake. Raises PeerError if the consumer is refused."""
        challenge = m.Challenge(m.PROTOCOL, secrets.token_bytes(_NONCE_BYTES), bool(self._secrets), self._has_tenants)
        await m.send(socket, challenge)
        if not challenge.needs_proof:
            return
        proof = await m.receive(socket, m.Proof, m.PIECE_BYTES)
        host, port = socket.get_extra_info("sockname")[:2]
        own = {_address(name, port) for name in (host, kv_host or host)}
        if not (secret := self._secret_behind(proof.macs, "consumer", challenge, proof)):
            refusal = f"the two servers do not have the same {self._flag}"
        elif proof.addresses and own.isdisjoint(proof.addresses):
            refusal = (
                f"the prefill server was dialled as {proof.addresses[0]}, which is not its own address; if addresses "
                "are translated in between, set its --kv-host"
            )
        else:
            await m.send(socket, m.Verdict(_mac(secret, "producer", challenge, proof), ""))
            return
        await m.send(socket, m.Verdict(b"", refusal))
        raise PeerError(refusal)

    async def greet_producer(self, socket: ClientWebSocketResponse, url: str, is_configured: bool) -> None:
        """Runs the consumer's half. `is_configured` means that the operator named the URL, which may be a proxy's."""
        greeting = await m.receive(socket, dict)
        if (protocol := msgspec.convert(greeting, m.Greeting).protocol) != m.PROTOCOL:
            raise Mismatch(url, [("the protocol version", protocol, m.PROTOCOL)])
        challenge = msgspec.convert(greeting, m.Challenge)
        if challenge.has_tenants != self._has_tenants:
            raise PeerError(
                "only one of the two servers has several --api-key values, so the other would not keep tenants apart; "
                "give both the same --api-key values and the same --admin-key"
            )
        if not challenge.needs_proof and not self._has_tenants:
            return
        proof = m.Proof(secrets.token_bytes(_NONCE_BYTES), [] if is_configured else _dialled(socket, url), [])
        proof.macs = [_mac(secret, "consumer", challenge, proof) for secret in self._secrets]
        await m.send(socket, proof)
        verdict = await m.receive(socket, m.Verdict)
        if not self._secret_behind([verdict.mac], "producer", challenge, proof):
            raise PeerError(verdict.refusal or f"it cannot prove that it has this server's {self._flag}")

    def _secret_behind(self, macs: Sequence[bytes], role: str, challenge: m.Challenge, proof: m.Proof) -> bytes | None:
        for secret in self._secrets:
            expected = _mac(secret, role, challenge, proof)
            if any(hmac.compare_digest(mac, expected) for mac in macs):
                return secret
        return None


def _stretch(key: str) -> bytes:
    """Derives a secret from a key.

    Whoever receives a proof can test guesses against it. scrypt makes that slower than trying them on the API.
    """
    return hashlib.scrypt(key.encode(errors="surrogateescape"), salt=b"monoserve KV link", n=2**14, r=8, p=1)


def _mac(secret: bytes, role: str, challenge: m.Challenge, proof: m.Proof) -> bytes:
    """Returns one side's proof. It covers the role, so that it cannot be sent back as the other side's."""
    return hmac.digest(secret, msgspec.msgpack.encode([role, challenge, proof.nonce, proof.addresses]), "sha256")


def _dialled(socket: ClientWebSocketResponse, url: str) -> list[str]:
    if not (peer := socket.get_extra_info("peername")):
        raise ConnectionResetError
    host, port = peer[:2]
    # The name can match a --kv-host. On loopback it proves nothing: anyone may listen on localhost's other address.
    names = [host] if ipaddress.ip_address(host).is_loopback else [host, URL(url).host or host]
    return [_address(name, port) for name in names]


def _address(host: str, port: int) -> str:
    """Returns an address in one spelling, since a socket that listens on `::` sees IPv4 addresses in mapped form."""
    return URL.build(scheme="tcp", host=host.lower().removeprefix("::ffff:"), port=port).authority
