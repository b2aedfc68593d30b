"""The arguments of control routes, from the query or from a JSON body."""

from typing import Any, get_origin

import msgspec
from aiohttp import web

from monoserve.api import bodies


async def read_arguments(http: web.Request, kind: type[bodies.S]) -> bodies.S:
    """Both places are read, so that a level sent in the wrong one is not taken for the default."""
    fields = await read_optional_json(http)
    lists = {field.name for field in msgspec.structs.fields(kind) if get_origin(field.type) is list}
    query = {name: http.query.getall(name) if name in lists else http.query[name] for name in http.query}
    return bodies.convert(fields | query, kind)


async def read_optional_json(http: web.Request) -> dict[str, Any]:
    data = await http.read()
    return bodies.decode(data) if data.strip() else {}
