"""The routes, by the key that they need."""

from aiohttp import web

from monoserve.api import adapters, chat, completions, openapi, profile, render, sleep, status, tokens, weights
from monoserve.api.responses import handlers as responses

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
    web.post("/v1/responses", responses.create),
    web.get("/v1/responses/{id}", responses.retrieve),
    web.delete("/v1/responses/{id}", responses.delete),
    web.post("/v1/completions/render", render.completions),
    web.post("/v1/chat/completions/render", render.chat_completions),
    web.get("/v1/models", status.list_models),
    web.get("/v1/models/{name:.+}", status.retrieve_model),
    web.post("/tokenize", tokens.tokenize),
    web.post("/detokenize", tokens.detokenize),
    web.get("/openapi.json", openapi.document),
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
    web.post("/v1/load_lora_adapter", adapters.load),
    web.post("/v1/unload_lora_adapter", adapters.unload),
    web.post("/profile", profile.take),
    web.get("/profile", profile.state),
    web.get("/profile/{name}", profile.download),
    web.post("/start_profile", profile.start),
    web.post("/stop_profile", profile.stop),
]
