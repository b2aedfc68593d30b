"""Who may call what."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from aiohttp import web

from monoserve.api.cors import Cors
from monoserve.api.errors import Forbidden, Unauthorized
from monoserve.core.settings import ServerSettings


class Access:
    def __init__(self, settings: ServerSettings, address: str) -> None:
        """`address` is the one that the listener is bound to."""
        self._settings = settings
        self._api_keys, self._admin_keys = _digests(settings.api_key), _digests(settings.admin_key)
        self._on_loopback = ipaddress.ip_address(address).is_loopback
        self.cors = Cors(settings.allowed_origins)

    def check_client(self, http: web.Request) -> None:
        if self._api_keys:
            _check_key(http, self._api_keys, "API")

    def check_operator(self, http: web.Request) -> None:
        origin = http.headers.get("Origin")
        if origin is not None and not (origin == f"{http.scheme}://{http.host}" and self._is_own(http.host)):
            raise Forbidden("a web page may not call control routes; call them without an Origin header, as curl does")
        if self._admin_keys:
            _check_key(http, self._admin_keys, "admin")
        elif self._api_keys:
            _check_key(http, self._api_keys, "API")
        elif not self._settings.open_control_routes and not (self._on_loopback and self._is_own(http.host)):
            raise Forbidden(
                "with no key set, control routes are open only on a loopback listener, called by its address or as "
                "localhost; start the server with --admin-key KEY, or with --open-control-routes"
            )

    def _is_own(self, host: str) -> bool:
        """Any other name could be a web page's own, made to resolve to this server."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in ("localhost", self._settings.host.lower()) or ipaddress.ip_address(name) is not None
        except ValueError:
            return False


def _digests(keys: Sequence[str]) -> list[bytes]:
    # Digests are all of one length, so that the time of a comparison does not tell a key's.
    return [hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in keys]


def _check_key(http: web.Request, known: list[bytes], kind: str) -> None:
    scheme, _, key = http.headers.get("Authorization", "").partition(" ")
    [sent] = _digests([key])
    if not sum(hmac.compare_digest(sent, digest) for digest in known) or scheme.lower() != "bearer":
        raise Unauthorized(f"the {kind} key is missing or wrong; send it as `Authorization: Bearer KEY`")
