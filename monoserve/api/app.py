"""The routes, each behind the key that it needs."""

from aiohttp import web
from aiohttp.typedefs import Handler

from monoserve.api import chat, completions, profile, render, sleep, status, tokens, weights
from monoserve.api.access import Access
from monoserve.api.errors import MAX_BODY_BYTES, describe
from monoserve.api.service import SERVICE, Service, json_response

OPEN_ROUTES = [
    web.get("/health", status.health),
    web.get("/metrics", status.metrics),
    # vllm-router asks these with no key. They tell nothing that /metrics does not.
    web.get("/health_generate", status.readiness),
    web.get("/get_load", status.load),
]
CLIENT_ROUTES = [
    web.post("/v1/completions", completions.completions),
    web.post("/v1/chat/completions", chat.chat_completions),
    web.post("/v1/completions/render", render.completions),
    web.post("/v1/chat/completions/render", render.chat_completions),
    web.get("/v1/models", status.list_models),
    web.get("/v1/models/{name:.+}", status.retrieve_model),
    web.post("/tokenize", tokens.tokenize),
    web.post("/detokenize", tokens.detokenize),
    web.get("/version", status.version),
    web.get("/get_server_info", status.info),
    web.get("/get_model_info", status.info),
]
CONTROL_ROUTES = [
    web.post("/sleep", sleep.sleep),
    web.post("/wake_up", sleep.wake_up),
    web.get("/is_sleeping", sleep.is_sleeping),
    web.post("/pause", sleep.pause),
    web.post("/resume", sleep.resume),
    web.get("/is_paused", sleep.is_paused),
    web.post("/abort_requests", sleep.abort_requests),
    web.post("/reset_prefix_cache", sleep.reset_prefix_cache),
    web.post("/flush_cache", sleep.reset_prefix_cache),
    web.post("/update_weights_from_disk", weights.update_from_disk),
    web.post("/update_weights", weights.update_from_body),
    web.post("/collective_rpc", weights.collective_rpc),
    web.post("/update_weight_version", weights.update_version),
    web.get("/weight_info", weights.weight_info),
    *(web.post(path, weights.no_transfer_engine) for path in weights.TRANSFER_ENGINE_PATHS),
    web.post("/profile", profile.take),
    web.get("/profile", profile.state),
    web.get("/profile/{name}", profile.download),
    web.post("/start_profile", profile.start),
    web.post("/stop_profile", profile.stop),
]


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
            return json_response(body, code)

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app[SERVICE] = service
    app.add_routes([*OPEN_ROUTES, *CLIENT_ROUTES, *CONTROL_ROUTES])
    offered = {"/kv_event_sources": status.no_event_sources} | service.model.engine.connections.routes()
    app.add_routes(web.get(path, handler) for path, handler in offered.items())
    return app
