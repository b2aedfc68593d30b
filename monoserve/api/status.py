"""The routes that describe the server."""

from typing import Any

from aiohttp import web

from monoserve import __version__
from monoserve.api.encoding import json_response
from monoserve.api.service import SERVICE, Service


async def health(http: web.Request) -> web.Response:
    http.app[SERVICE].model.engine.check_alive()
    return web.Response()


async def readiness(http: web.Request) -> web.Response:
    """Reports whether the engine can run steps.

    It generates nothing, because the route needs no key, and the stall timeout already detects a stuck engine.
    """
    if http.app[SERVICE].model.control.is_sleeping:
        raise web.HTTPServiceUnavailable(reason="the engine is paused or asleep")
    return await health(http)


async def load(http: web.Request) -> web.Response:
    now = http.app[SERVICE].model.engine.meter.metrics.load()
    return json_response({"load": now.running + now.waiting})


async def server_load(http: web.Request) -> web.Response:
    return json_response({"server_load": http.app[SERVICE].queue.num_requests})


async def info(http: web.Request) -> web.Response:
    service = http.app[SERVICE]
    about_model = {"model_path": service.root, "served_model_name": service.names[0]}
    state = {"max_model_len": service.model.max_model_len, "weight_version": service.model.engine.store.version}
    return json_response({"version": __version__} | about_model | state)


async def metrics(http: web.Request) -> web.Response:
    text = http.app[SERVICE].model.engine.meter.metrics.exposition()
    return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


async def no_event_sources(http: web.Request) -> web.StreamResponse:
    return json_response({})


async def version(http: web.Request) -> web.Response:
    return json_response({"version": __version__})


async def list_models(http: web.Request) -> web.Response:
    service = http.app[SERVICE]
    names = [*service.names, *(adapter.id.name for adapter in service.model.engine.adapters.loaded)]
    return json_response({"object": "list", "data": [_card(service, name) for name in names]})


async def retrieve_model(http: web.Request) -> web.Response:
    return json_response(_card(http.app[SERVICE], http.match_info["name"]))


def _card(service: Service, name: str) -> dict[str, Any]:
    adapter = service.adapter_for(name)
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "monoserve",
        "root": adapter.source.path if adapter else service.root,
        "parent": (adapter.source.base_model_name or service.names[0]) if adapter else None,
        "max_model_len": service.model.max_model_len,
        "permission": [],
    }
