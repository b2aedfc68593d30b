"""The routes, behind the API key."""

import hmac
from collections.abc import Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from monoserve.api import chat, completions, status, tokens
from monoserve.api.errors import MAX_BODY_BYTES, Unauthorized, describe
from monoserve.api.service import SERVICE, Service, json_response

ROUTES = [
    web.post("/v1/completions", completions.completions),
    web.post("/v1/chat/completions", chat.chat_completions),
    web.get("/v1/models", status.list_models),
    web.get("/v1/models/{name:.+}", status.retrieve_model),
    web.post("/tokenize", tokens.tokenize),
    web.post("/detokenize", tokens.detokenize),
    web.get("/health", status.health),
    web.get("/version", status.version),
]


def make_app(service: Service, api_keys: Sequence[str]) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if api_keys and request.path != "/health":
                _check_key(request, api_keys)
            return await handler(request)
        except Exception as error:
            code, body = describe(error)
            return json_response(body, code)

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app[SERVICE] = service
    app.add_routes(ROUTES)
    return app


def _check_key(http: web.Request, api_keys: Sequence[str]) -> None:
    scheme, _, key = http.headers.get("Authorization", "").partition(" ")
    sent = key.encode(errors="surrogateescape")
    if scheme.lower() != "bearer" or not any(hmac.compare_digest(sent, known.encode()) for known in api_keys):
        raise Unauthorized("the API key is missing or wrong; send it as `Authorization: Bearer KEY`")
