"""Which web pages may read the API's replies."""

import re
from collections.abc import Sequence

from aiohttp import web

from monoserve.api.errors import Forbidden
from monoserve.core.errors import StartupError

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")
_HEADER_NAMES = re.compile(r"[ -~]+")


class Cors:
    def __init__(self, origins: Sequence[str]) -> None:
        self._origins = {_as_browsers_spell(origin) for origin in origins}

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


def _as_browsers_spell(given: str) -> str:
    origin = given.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise StartupError(
            f"--allowed-origins cannot be {given!r}; give *, or origins with no path, such as https://example.com "
            "http://localhost:3000"
        )
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))
