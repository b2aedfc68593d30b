"""POST /v1/responses, and GET and DELETE /v1/responses/{id}."""

from aiohttp import web

from monoserve.api.respond import respond
from monoserve.api.responses.job import ResponsesJob
from monoserve.api.responses.wire import ResponsesBody
from monoserve.api.service import SERVICE, json_response
from monoserve.core.errors import InvalidRequest


async def create(http: web.Request) -> web.StreamResponse:
    return await respond(http, ResponsesBody, lambda body: ResponsesJob(http.app[SERVICE], body, http.headers))


async def retrieve(http: web.Request) -> web.Response:
    if http.query.get("stream", "false").lower() != "false":
        raise InvalidRequest("a stored response cannot be streamed again; drop `stream`", "stream")
    reply, _ = http.app[SERVICE].responses.get(http.match_info["id"])
    return web.Response(body=reply, content_type="application/json")


async def delete(http: web.Request) -> web.Response:
    http.app[SERVICE].responses.delete(http.match_info["id"])
    return json_response({"id": http.match_info["id"], "object": "response", "deleted": True})
