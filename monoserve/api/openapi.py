"""GET /openapi.json: the routes that the application has, with the structs that they read."""

import asyncio
import re
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import msgspec
from aiohttp import web
from msgspec import Struct

from monoserve import __version__
from monoserve.api import adapters, profile, sleep, weights, wire
from monoserve.api.responses.wire import ResponsesBody
from monoserve.observe import profile_options

Json = dict[str, Any]

_JSON, _EVENTS, _BYTES = "application/json", "text/event-stream", "application/octet-stream"
_PROMPT = {"prompt": "The capital of France is", "max_tokens": 8}
_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_completion_tokens": 8}


class Error(Struct):
    message: str
    type: str
    param: str | None
    code: int


class ErrorReply(Struct):
    error: Error


class _Route(NamedTuple):
    method: str
    path: str
    tag: str


@dataclass(frozen=True)
class _Entry:
    """What the router cannot tell of a route."""

    summary: str
    body: type[Struct] | None = None
    example: Json | None = None
    query: type[Struct] | None = None
    takes_file: bool = False
    replies: tuple[str, ...] = (_JSON,)


_ENTRIES = {
    "GET /health": _Entry("200 until the engine fails", replies=()),
    "GET /health_generate": _Entry("200 while the engine is neither failed, paused nor asleep", replies=()),
    "GET /metrics": _Entry("Prometheus metrics", replies=("text/plain",)),
    "GET /get_load": _Entry("Count the requests that run or wait"),
    "POST /v1/completions": _Entry("Continue prompts", wire.CompletionBody, _PROMPT, replies=(_JSON, _EVENTS)),
    "POST /v1/chat/completions": _Entry("Answer a chat", wire.ChatBody, _CHAT, replies=(_JSON, _EVENTS)),
    "POST /v1/responses": _Entry(
        "Make a response", ResponsesBody, {"input": "Hello", "max_output_tokens": 16}, replies=(_JSON, _EVENTS)
    ),
    "GET /v1/responses/{id}": _Entry("Fetch a stored response"),
    "DELETE /v1/responses/{id}": _Entry("Delete a stored response"),
    "POST /v1/completions/render": _Entry("The tokens that a completion would run", wire.CompletionBody, _PROMPT),
    "POST /v1/chat/completions/render": _Entry("The tokens that a chat would run", wire.ChatBody, _CHAT),
    "GET /v1/models": _Entry("List the served names and the adapters"),
    "GET /v1/models/{name}": _Entry("Describe one served name or adapter"),
    "POST /tokenize": _Entry("From a prompt or a chat to token ids", wire.TokenizeBody, {"prompt": "Hello"}),
    "POST /detokenize": _Entry("From token ids to text", wire.DetokenizeBody, {"tokens": [40, 41]}),
    "GET /openapi.json": _Entry("This document"),
    "GET /version": _Entry("The server's version"),
    "GET /get_server_info": _Entry("Describe the server and its model"),
    "GET /get_model_info": _Entry("The same as /get_server_info"),
    "GET /kv_event_sources": _Entry("Where KV events are published"),
    "POST /sleep": _Entry("Stop work and release memory", sleep._Sleep),
    "POST /wake_up": _Entry("Take memory back", sleep._Wake),
    "GET /is_sleeping": _Entry("Whether the engine is paused or asleep"),
    "POST /pause": _Entry("Stop work and keep the memory", sleep._Pause),
    "POST /resume": _Entry("End a pause"),
    "GET /is_paused": _Entry("Whether the engine is paused or asleep"),
    "POST /abort_requests": _Entry("End the named requests, or all", sleep._Abort),
    "POST /reset_prefix_cache": _Entry("Empty the prefix cache", sleep._Reset),
    "POST /flush_cache": _Entry("The same as /reset_prefix_cache", sleep._Reset),
    "POST /update_weights_from_disk": _Entry("Load weights from a folder", weights._FromDisk),
    "POST /update_weights": _Entry("Load weights from a safetensors body", query=weights._Push, takes_file=True),
    "POST /collective_rpc": _Entry("Reload weights, by the method reload_weights", weights._Call),
    "POST /update_weight_version": _Entry("Rename the loaded weights", weights._Rename),
    "GET /weight_info": _Entry("The version of the loaded weights"),
    **{f"POST {path}": _Entry("Not offered: 501; use /update_weights") for path in weights.TRANSFER_ENGINE_PATHS},
    "POST /v1/load_lora_adapter": _Entry("Load or replace a LoRA adapter", adapters._Load, replies=("text/plain",)),
    "POST /v1/unload_lora_adapter": _Entry("Unload a LoRA adapter", adapters._Unload, replies=("text/plain",)),
    "POST /profile": _Entry("Profile some steps and summarise them", profile._Take),
    "GET /profile": _Entry("The profiler's state and its traces"),
    "GET /profile/{name}": _Entry("Download a trace", replies=(_BYTES,)),
    "POST /start_profile": _Entry("Start the profiler", profile_options._Start, replies=()),
    "POST /stop_profile": _Entry("Stop the profiler and write its trace", replies=()),
}
_TAGS = {
    "open": "These need no key.",
    "client": "In a body, a field that is null counts as absent, and an unknown one is ignored.",
    "control": "For operators. Except on /start_profile, the fields of a JSON body may be sent in the query instead.",
}
_KEYS = {
    "client": "Needed if the server was started with --api-key.",
    "control": "Needed if the server was started with --admin-key, or else with --api-key.",
}


async def document(http: web.Request) -> web.Response:
    from monoserve.api.routes import CONTROL_ROUTES, OPEN_ROUTES  # not at the top, since it imports this module

    tags = {route.handler: "open" for route in OPEN_ROUTES} | {route.handler: "control" for route in CONTROL_ROUTES}
    routes = tuple(
        _Route(route.method, resource.canonical, tags.get(route.handler, "client"))
        for resource in http.app.router.resources()
        for route in resource
        if route.method not in ("HEAD", "OPTIONS")  # they come with GET, and with CORS
    )
    return web.Response(body=await asyncio.to_thread(_write, routes), content_type=_JSON)


@cache
def _write(routes: tuple[_Route, ...]) -> bytes:
    structs: list[type] = [ErrorReply, *(entry.body for entry in _ENTRIES.values() if entry.body)]
    listed, components = msgspec.json.schema_components(structs, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(structs, listed, strict=True))
    paths: dict[str, Json] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    keys = {tag: {"type": "http", "scheme": "bearer", "description": text} for tag, text in _KEYS.items()}
    return msgspec.json.encode(
        {
            "openapi": "3.1.0",
            "info": {"title": "monoserve", "version": __version__},
            "tags": [{"name": tag, "description": text} for tag, text in _TAGS.items()],
            "paths": paths,
            "components": {"schemas": components, "securitySchemes": keys},
        }
    )


def _operation(route: _Route, schemas: dict[type, Json]) -> Json:
    name = f"{route.method} {route.path}"
    entry = _ENTRIES.get(name, _Entry("", replies=()))  # a connector may bring a route of its own
    parameters = [
        {"name": part, "in": "path", "required": True, "schema": {"type": "string"}}
        for part in re.findall(r"{(\w+)}", route.path)
    ]
    for field in msgspec.structs.fields(entry.query) if entry.query else ():
        parameters.append({"name": field.name, "in": "query", "schema": msgspec.json.schema(field.type)})
    operation = {
        "operationId": "_".join(re.findall(r"\w+", name.lower())),
        "summary": entry.summary,
        "tags": [route.tag],
        "security": [{route.tag: []}] if route.tag in _KEYS else [],
        "parameters": parameters,
        "responses": {
            "200": {"description": "Success", "content": {kind: {} for kind in entry.replies}},
            "default": {"description": "A refusal or a failure", "content": {_JSON: {"schema": schemas[ErrorReply]}}},
        },
    }
    if entry.body:
        content = {"schema": schemas[entry.body]} | ({"example": entry.example} if entry.example else {})
        required = route.tag != "control" or any(field.required for field in msgspec.structs.fields(entry.body))
        operation["requestBody"] = {"required": required, "content": {_JSON: content}}
    elif entry.takes_file:
        operation["requestBody"] = {"required": True, "content": {_BYTES: {}}}
    return operation
