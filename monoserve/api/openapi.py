"""GET /openapi.json: describes the application's routes and the structs that they parse."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Struct

from monoserve import __version__
from monoserve.api.encoding import Json
from monoserve.api.errors import ErrorShape, openai_error

JSON, EVENTS, TEXT, BYTES = "application/json", "text/event-stream", "text/plain", "application/octet-stream"


@dataclass(frozen=True)
class Route:
    method: str
    path: str  # in aiohttp's syntax
    handler: Handler
    summary: str
    body: type[Struct] | None = None
    example: Json | None = None
    query: type[Struct] | None = None
    takes_file: bool = False
    replies: tuple[str, ...] = (JSON,)
    error_shape: ErrorShape = openai_error


ROUTES = web.AppKey[Mapping[str, Sequence[Route]]]("routes")  # grouped by OpenAPI tag


class Error(Struct):
    message: str
    type: str
    param: str | None
    code: int | Literal["context_length_exceeded"]


class ErrorReply(Struct):
    error: Error


class AnthropicError(Struct):
    type: str
    message: str


class AnthropicErrorReply(Struct):
    type: Literal["error"]
    error: AnthropicError


_TAGS = {
    "open": "These need no key.",
    "client": "In a body, a field that is null counts as absent, and an unknown one is ignored.",
    "control": "For operators. Except on /start_profile, the fields of a JSON body may be sent in the query instead.",
}
_KEYS = {
    "client": "Needed if the server was started with --api-key.",
    "control": "The --admin-key. It is needed if the server was started with any key.",
}


async def document(http: web.Request) -> web.Response:
    return web.Response(body=await asyncio.to_thread(_write, http.app[ROUTES]), content_type=JSON)


def _write(tagged: Mapping[str, Sequence[Route]]) -> bytes:
    routes = [(route, tag) for tag, group in tagged.items() for route in group]
    structs: list[type] = [ErrorReply, AnthropicErrorReply, *(route.body for route, _ in routes if route.body)]
    listed, components = msgspec.json.schema_components(structs, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(structs, listed, strict=True))
    paths: dict[str, Json] = {}
    for route, tag in routes:
        path = re.sub(r":[^}]*}", "}", route.path)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, path, tag, schemas)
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


def _operation(route: Route, path: str, tag: str, schemas: dict[type, Json]) -> Json:
    parameters = [
        {"name": part, "in": "path", "required": True, "schema": {"type": "string"}}
        for part in re.findall(r"{(\w+)}", path)
    ]
    for field in msgspec.structs.fields(route.query) if route.query else ():
        parameters.append({"name": field.name, "in": "query", "schema": msgspec.json.schema(field.type)})
    errors = {"schema": schemas[ErrorReply if route.error_shape is openai_error else AnthropicErrorReply]}
    operation = {
        "operationId": "_".join(re.findall(r"\w+", f"{route.method} {path}".lower())),
        "summary": route.summary,
        "tags": [tag],
        "security": [{tag: []}] if tag in _KEYS else [],
        "parameters": parameters,
        "responses": {
            "200": {"description": "Success", "content": {kind: {} for kind in route.replies}},
            "default": {"description": "A refusal or a failure", "content": {JSON: errors}},
        },
    }
    if route.body:
        content = {"schema": schemas[route.body]} | ({"example": route.example} if route.example else {})
        required = tag != "control" or any(field.required for field in msgspec.structs.fields(route.body))
        operation["requestBody"] = {"required": required, "content": {JSON: content}}
    elif route.takes_file:
        operation["requestBody"] = {"required": True, "content": {BYTES: {}}}
    return operation
