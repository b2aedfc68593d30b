"""Access control: API keys, admin keys, and which web pages may call the server (CORS)."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence

from aiohttp import web

from monoserve.api.cors import Cors
from monoserve.api.errors import Forbidden, Unauthorized
from monoserve.core.settings import ServerSettings

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]*)?")


class Access:
    def __init__(self, settings: ServerSettings, address: str) -> None:
        """`address` is the address that the listening socket is bound to."""
        self._settings = settings
        self._api_keys, self._admin_keys = _digests(settings.api_key), _digests(settings.admin_key)
        self._on_loopback = ipaddress.ip_address(address).is_loopback
        self.cors = Cors(settings.allowed_origins)

    def check_origin(self, http: web.Request) -> None:
        """Refuses foreign web pages on a server without an API key.

        A browser sends a page's simple POST to any server without a preflight, so only a key or this check stops the
        request.
        """
        if self._api_keys or (origin := http.headers.get("Origin")) is None or self.cors.allowed(http):
            return
        name = _host_name(origin.partition("://")[2])
        is_local = f".{name}".endswith(".localhost")  # browsers resolve all such names to loopback
        if not is_local and not ((address := _address(name)) and address.is_loopback):
            raise Forbidden(
                "a server without an API key refuses web pages that are not on loopback; start it with this page's "
                "origin in --allowed-origins"
            )

    def check_client(self, http: web.Request) -> str:
        """Returns the name of the client's tenant, which is empty unless the server has several API keys."""
        if not self._api_keys:
            return ""
        digest = _check_key(http, self._api_keys, "API")
        # The name goes into the prefix cache's salt, so every server must derive the same name from a key.
        return hashlib.blake2s(digest, digest_size=16).hexdigest() if self._settings.has_tenants else ""

    def check_operator(self, http: web.Request) -> None:
        origin = http.headers.get("Origin")
        if origin is not None and not (origin == f"{http.scheme}://{http.host}" and self._is_own(http.host)):
            raise Forbidden("a web page may not call control routes; call them without an Origin header, as curl does")
        if self._admin_keys:
            _check_key(http, self._admin_keys, "admin")
        elif self._api_keys:
            raise Forbidden("control routes take no API key; start the server with --admin-key KEY, and send that key")
        elif not self._settings.open_control_routes and not (self._on_loopback and self._is_own(http.host)):
            raise Forbidden(
                "with no key set, control routes are open only on a loopback listener, called by its address or as "
                "localhost; start the server with --admin-key KEY, or with --open-control-routes"
            )

    def _is_own(self, host: str) -> bool:
        """Returns whether a Host header names this server in a way that DNS rebinding cannot fake."""
        name = _host_name(host)
        return name in ("localhost", self._settings.host.lower()) or _address(name) is not None


def _host_name(authority: str) -> str | None:
    """Returns the host of `host[:port]`, or None for any other text.

    A URL parser would read `a@localhost` as localhost.
    """
    found = _AUTHORITY.fullmatch(authority.lower())
    return found[1] or found[2] if found else None


def _address(name: str | None) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name or "")
    except ValueError:
        return None


def _digests(keys: Sequence[str]) -> set[bytes]:
    # All digests have the same length, so the time that a comparison takes does not reveal a key's length.
    return {hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in keys}


def _check_key(http: web.Request, known: set[bytes], kind: str) -> bytes:
    """Returns the digest of the request's key, or raises Unauthorized if the key is not in `known`."""
    scheme, _, key = http.headers.get("Authorization", "").partition(" ")
    [sent] = _digests([key])
    if not sum(hmac.compare_digest(sent, digest) for digest in known) or scheme.lower() != "bearer":
        raise Unauthorized(f"the {kind} key is missing or wrong; send it as `Authorization: Bearer KEY`")
    return sent
