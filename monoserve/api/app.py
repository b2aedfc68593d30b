"""The application: each route behind the key that it needs."""

from aiohttp import web
from aiohttp.typedefs import Handler

from monoserve.api import status
from monoserve.api.access import Access
from monoserve.api.errors import MAX_BODY_BYTES, Busy, describe
from monoserve.api.routes import CLIENT_ROUTES, CONTROL_ROUTES, OPEN_ROUTES
from monoserve.api.service import SERVICE, Service, json_response


def make_app(service: Service, access: Access) -> web.Application:
    # By handler and not by path, of which there are many spellings.
    unguarded, controlling = ({route.handler for route in routes} for routes in (OPEN_ROUTES, CONTROL_ROUTES))

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.match_info.handler in controlling:
                access.check_operator(request)
            elif request.match_info.handler not in unguarded:
                access.check_client(request)
            return await handler(request)
        except Exception as error:
            code, body = describe(error)
            response = json_response(body, code)
            if isinstance(error, Busy):
                response.headers["Retry-After"] = "1"
            return response

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app[SERVICE] = service
    app.add_routes([*OPEN_ROUTES, *CLIENT_ROUTES, *CONTROL_ROUTES])
    offered = {"/kv_event_sources": status.no_event_sources} | service.model.engine.connections.routes()
    app.add_routes(web.get(path, handler) for path, handler in offered.items())
    return app
