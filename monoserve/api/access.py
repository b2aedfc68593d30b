"""Access control: API keys, admin keys, and which web pages may call the server (CORS)."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence

from aiohttp import web

from monoserve.api.errors import Forbidden, Unauthorized
from monoserve.core.errors import StartupError
from monoserve.core.settings import ServerSettings

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]*)?")
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")
_HEADER_NAMES = re.compile(r"[ -~]+")


class Cors:
    def __init__(self, origins: Sequence[str]) -> None:
        self._origins = {_normalize_origin(origin) for origin in origins}

    def headers(self, http: web.Request) -> dict[str, str]:
        """Returns the CORS headers for a reply. Control routes must not get them."""
        if not self._origins:
            return {}
        if not (origin := self.allowed(http)):
            return {"Vary": "Origin"}
        exposed = "X-Request-Id, Retry-After"
        return {"Vary": "Origin", "Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": exposed}

    async def preflight(self, http: web.Request) -> web.Response:
        """Answers a CORS preflight, which browsers send without a key."""
        if "Origin" in http.headers and not self.allowed(http):
            raise Forbidden("pages of this origin may not call the API; start the server with it in --allowed-origins")
        headers = {"Access-Control-Allow-Methods": "GET, POST, DELETE", "Access-Control-Max-Age": "600"}
        # The headers are allowed by name, because * does not cover Authorization.
        if _HEADER_NAMES.fullmatch(names := http.headers.get("Access-Control-Request-Headers", "")):
            headers["Access-Control-Allow-Headers"] = names
        return web.Response(status=204, headers=headers)

    def allowed(self, http: web.Request) -> str | None:
        """Returns the entry of --allowed-origins that matches the request's origin, or None."""
        origin = http.headers.get("Origin")
        return "*" if "*" in self._origins else origin if origin in self._origins else None


def _normalize_origin(given: str) -> str:
    origin = given.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise StartupError(
            f"--allowed-origins cannot be {given!r}; give *, or origins with no path, such as https://example.com "
            "http://localhost:3000"
        )
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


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
        digest = _check_key([_bearer(http), http.headers.get("X-Api-Key")], self._api_keys, "API")
        # The name goes into the prefix cache's salt, so every server must derive the same name from a key.
        return hashlib.blake2s(digest, digest_size=16).hexdigest() if self._settings.has_tenants else ""

    def check_operator(self, http: web.Request) -> None:
        origin = http.headers.get("Origin")
        if origin is not None and not (origin == f"{http.scheme}://{http.host}" and self._is_own(http.host)):
            raise Forbidden("a web page may not call control routes; call them without an Origin header, as curl does")
        if self._admin_keys:
            _check_key([_bearer(http)], self._admin_keys, "admin")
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


def _bearer(http: web.Request) -> str | None:
    scheme, _, key = http.headers.get("Authorization", "").partition(" ")
    return key if scheme.lower() == "bearer" else None


def _check_key(keys: Sequence[str | None], known: set[bytes], kind: str) -> bytes:
    """Returns the digest of the first of a request's keys that is in `known`, or raises Unauthorized."""
    for key in filter(None, keys):
        [sent] = _digests([key])
        if sum(hmac.compare_digest(sent, digest) for digest in known):
            return sent
    raise Unauthorized(f"the {kind} key is missing or wrong; send it as `Authorization: Bearer KEY`")
