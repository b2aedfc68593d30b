"""Builds the aiohttp application: the access check for each route, and the headers and error format of all replies."""

from aiohttp import web
from aiohttp.typedefs import Handler

from monoserve.api import weight_transfer, weights
from monoserve.api.access import Access
from monoserve.api.caller import CALLER, Caller
from monoserve.api.encoding import json_response
from monoserve.api.errors import (
    MAX_BODY_BYTES,
    BodyTooLarge,
    ErrorShape,
    NotFound,
    describe,
    drop_locals,
    is_disconnect,
    openai_error,
)
from monoserve.api.job import REQUEST_ID
from monoserve.api.openapi import ROUTES, Route
from monoserve.api.routes import CLIENT_ROUTES, CONTROL_ROUTES, FALLBACK_ROUTES, NEEDS, OPEN_ROUTES
from monoserve.api.service import SERVICE, Service
from monoserve.core.errors import Busy


def make_app(service: Service, access: Access) -> web.Application:
    open_paths = {path for connector in service.model.engine.connections.connectors for path in connector.open_paths}
    offered = _offered(service)
    open_routes = [*OPEN_ROUTES, *(route for route in offered if route.path in open_paths)]
    client_routes = [*CLIENT_ROUTES, *(route for route in offered if route.path not in open_paths)]
    # Routes are told apart by handler, because one path can be written in many ways.
    unguarded = {access.cors.preflight, *(route.handler for route in open_routes)}
    controlling = {route.handler for route in CONTROL_ROUTES}
    shapes = {route.handler: route.error_shape for route in client_routes}

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        route, caller = request.match_info.handler, None
        try:
            access.check_origin(request)
            if route in controlling:
                access.check_operator(request)
            elif route not in unguarded:
                caller = request[CALLER] = Caller(request, service, access.check_client(request))
            limit = service.max_body_bytes if caller else MAX_BODY_BYTES
            if (request.content_length or 0) > limit and route is not weights.push:
                raise BodyTooLarge(limit)
            if request.match_info.http_exception and (need := NEEDS.get(request.path)):
                served = f"{service.names[0]} only generates text, and monoserve runs no such model"
                raise NotFound(f"{request.path} needs a model that {need}; {served}")
            return await handler(request)
        except BaseException as error:
            drop_locals(error)
            if not isinstance(error, Exception):
                raise
            if is_disconnect(error, request):
                response = web.Response()
            else:
                response = _refusal(error, shapes.get(route, openai_error))
                service.monitor.failed(request, error)
            error.__traceback__ = None  # this frame holds the request, which may hold the error, as it does a 404
            return response
        finally:
            if caller:
                request.pop(CALLER).close()

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        if REQUEST_ID.fullmatch(request_id := request.headers.get("X-Request-Id", "")):
            response.headers.setdefault("X-Request-Id", request_id)
        if request.match_info.handler not in controlling:
            response.headers.update(access.cors.headers(request))

    watch = service.monitor.middleware(probes={route.handler for route in OPEN_ROUTES})
    app = web.Application(middlewares=[watch, guard], client_max_size=MAX_BODY_BYTES)
    app[SERVICE] = service
    app[weight_transfer.LINK] = weight_transfer.Link()
    app.on_response_prepare.append(add_headers)
    app[ROUTES] = {"open": open_routes, "client": client_routes, "control": CONTROL_ROUTES}
    app.add_routes(
        web.route(route.method, route.path, route.handler) for group in app[ROUTES].values() for route in group
    )
    for path in dict.fromkeys(route.path for route in (*OPEN_ROUTES, *CLIENT_ROUTES)):
        app.router.add_options(path, access.cors.preflight)
    return app


def _offered(service: Service) -> list[Route]:
    offered = service.model.engine.connections.routes()
    routes = [Route("GET", path, handler, "A connector's own", replies=()) for path, handler in offered.items()]
    return routes + [route for route in FALLBACK_ROUTES if route.path not in offered]


def _refusal(error: Exception, shape: ErrorShape) -> web.Response:
    code, body = describe(error, shape)
    response = json_response(body, code)
    if isinstance(error, Busy):
        response.headers["Retry-After"] = "1"
    elif isinstance(error, web.HTTPMethodNotAllowed):
        response.headers["Allow"] = error.headers["Allow"]
    return response
