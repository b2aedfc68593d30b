"""POST /v1/responses, and GET and DELETE /v1/responses/{id}."""

from aiohttp import web

from monoserve.api.caller import CALLER
from monoserve.api.encoding import json_response
from monoserve.api.respond import respond
from monoserve.api.responses.conversation import recalled_bytes
from monoserve.api.responses.job import ResponsesJob
from monoserve.api.responses.wire import ResponsesBody
from monoserve.core.errors import InvalidRequest


async def create(http: web.Request) -> web.StreamResponse:
    store = http[CALLER].responses
    return await respond(http, ResponsesBody, ResponsesJob, lambda body: recalled_bytes(body, store))


async def retrieve(http: web.Request) -> web.StreamResponse:
    if http.query.get("stream", "false").lower() != "false":
        raise InvalidRequest("a stored response cannot be streamed again; drop `stream`", "stream")
    caller = http[CALLER]
    reply, _ = caller.responses.get(http.match_info["id"])
    return await caller.send(reply, iter(()))


async def delete(http: web.Request) -> web.Response:
    http[CALLER].responses.delete(http.match_info["id"])
    return json_response({"id": http.match_info["id"], "object": "response", "deleted": True})
