"""The routes that describe the server."""

from typing import Any

from aiohttp import web

from monoserve import __version__
from monoserve.api.service import SERVICE, Service, json_response


async def health(http: web.Request) -> web.Response:
    http.app[SERVICE].model.engine.check_alive()
    return web.Response()


async def metrics(http: web.Request) -> web.Response:
    text = http.app[SERVICE].model.engine.meter.metrics.exposition()
    return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


async def version(http: web.Request) -> web.Response:
    return json_response({"version": __version__})


async def list_models(http: web.Request) -> web.Response:
    service = http.app[SERVICE]
    return json_response({"object": "list", "data": [_card(service, name) for name in service.names]})


async def retrieve_model(http: web.Request) -> web.Response:
    service, name = http.app[SERVICE], http.match_info["name"]
    service.check_name(name)
    return json_response(_card(service, name))


def _card(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "monoserve",
        "root": service.root,
        "parent": None,
        "max_model_len": service.model.max_model_len,
        "permission": [],
    }
