"""The table of routes, grouped by the key that they need."""

from functools import partial

from monoserve.api import chat, completions, control, generate, openapi, profile, status, tokens, weights
from monoserve.api import weight_transfer as nccl
from monoserve.api.messages import reply as messages
from monoserve.api.messages.wire import MessagesBody
from monoserve.api.openapi import BYTES, EVENTS, JSON, TEXT, Route
from monoserve.api.responses import reply as responses
from monoserve.api.responses.wire import ResponsesBody
from monoserve.api.wire import ChatBody, CompletionBody, DetokenizeBody, GenerateBody, TokenizeBody
from monoserve.observe import profile_options

_PROMPT = {"prompt": "The capital of France is", "max_tokens": 8}
_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_completion_tokens": 8}
_INPUT = {"input": "Hello", "max_output_tokens": 16}
_MESSAGES = {"messages": _CHAT["messages"], "max_tokens": 8}
_IDS = {"token_ids": [40, 41], "sampling_params": {"max_tokens": 8}}
_STREAMS = (JSON, EVENTS)
_anthropic = partial(Route, "POST", body=MessagesBody, example=_MESSAGES, error_shape=messages.anthropic_error)

OPEN_ROUTES = [
    Route("GET", "/health", status.health, "200 until the engine fails", replies=()),
    *(Route(method, "/ping", status.health, "SageMaker's name for /health", replies=()) for method in ("GET", "POST")),
    Route("GET", "/load", status.server_load, "Count the open HTTP requests that generate"),
    Route("GET", "/metrics", status.metrics, "Prometheus metrics", replies=(TEXT,)),
    # vllm-router calls these without a key. They reveal nothing that /metrics does not.
    Route("GET", "/health_generate", status.readiness, "200 unless the engine is failed, paused or asleep", replies=()),
    Route("GET", "/get_load", status.load, "Count the requests that run or wait"),
]
CLIENT_ROUTES = [
    Route("POST", "/v1/completions", completions.create, "Continue prompts", CompletionBody, _PROMPT, replies=_STREAMS),
    Route("POST", "/v1/chat/completions", chat.create, "Answer a chat", ChatBody, _CHAT, replies=_STREAMS),
    Route("POST", "/v1/responses", responses.create, "Make a response", ResponsesBody, _INPUT, replies=_STREAMS),
    Route("POST", "/v1/responses/input_tokens", responses.count_tokens, "Count a prompt", ResponsesBody, _INPUT),
    Route("GET", "/v1/responses/{id}", responses.retrieve, "Fetch a stored response"),
    Route("DELETE", "/v1/responses/{id}", responses.delete, "Delete a stored response"),
    _anthropic("/v1/messages", messages.create, "Answer a chat, as Anthropic's API does", replies=_STREAMS),
    _anthropic("/v1/messages/count_tokens", messages.count_tokens, "Count a prompt"),
    Route("POST", "/inference/v1/generate", generate.create, "From ids to ids", GenerateBody, _IDS, replies=_STREAMS),
    Route(
        "POST", "/v1/completions/render", tokens.render_completions, "A completion's token ids", CompletionBody, _PROMPT
    ),
    Route("POST", "/v1/chat/completions/render", tokens.render_chat, "A chat's token ids", ChatBody, _CHAT),
    Route("GET", "/v1/models", status.list_models, "List the served names and the adapters"),
    Route("GET", "/v1/models/{name:.+}", status.retrieve_model, "Describe one served name or adapter"),
    Route("POST", "/tokenize", tokens.tokenize, "From a prompt or a chat to tokens", TokenizeBody, {"prompt": "Hello"}),
    Route("POST", "/detokenize", tokens.detokenize, "From tokens to text", DetokenizeBody, {"tokens": [40, 41]}),
    Route("GET", "/openapi.json", openapi.document, "This document"),
    Route("GET", "/version", status.version, "The server's version"),
    Route("GET", "/get_server_info", status.info, "Describe the server and its model"),
    Route("GET", "/get_model_info", status.info, "vllm-router's other name for /get_server_info"),
]
CONTROL_ROUTES = [
    Route("POST", "/sleep", control.sleep, "Stop work and release memory", control.SleepBody),
    Route("POST", "/wake_up", control.wake_up, "Take memory back", control.WakeBody),
    Route("GET", "/is_sleeping", control.is_sleeping, "Whether the engine is paused or asleep"),
    Route("POST", "/pause", control.pause, "Stop work and keep the memory", control.PauseBody),
    Route("POST", "/resume", control.resume, "End a pause"),
    Route("GET", "/is_paused", control.is_paused, "Whether the engine is paused or asleep"),
    Route("POST", "/abort_requests", control.abort_requests, "End the named requests, or all", control.AbortBody),
    Route("POST", "/reset_prefix_cache", control.reset_prefix_cache, "Empty the prefix cache", control.ResetBody),
    Route("POST", "/flush_cache", control.reset_prefix_cache, "vllm-router's /reset_prefix_cache", control.ResetBody),
    Route("POST", "/update_weights_from_disk", weights.load, "Load weights from a folder", weights.FromDiskBody),
    Route("POST", "/update_weights", weights.push, "Load a safetensors body", query=weights.PushQuery, takes_file=True),
    Route("POST", "/collective_rpc", weights.collective_rpc, "Only the method reload_weights", weights.RpcBody),
    Route("POST", "/update_weight_version", weights.rename, "Rename the loaded weights", weights.RenameBody),
    Route("GET", "/weight_info", weights.info, "The version of the loaded weights"),
    Route("POST", "/init_weight_transfer_engine", nccl.init, "Join a trainer's NCCL group", nccl.InitBody),
    Route("POST", "/shutdown_weight_transfer_engine", nccl.shut_down, "Leave the trainer's group"),
    Route(
        "POST", "/start_weight_update", nccl.start, "Open an update; JSON to /update_weights follows", nccl.StartBody
    ),
    Route("POST", "/finish_weight_update", nccl.finish, "Serve the update's weights", nccl.FinishBody),
    *(
        Route("POST", path, nccl.reset_encoder_cache, "Nothing; /reset_prefix_cache forgets images too", replies=())
        for path in ("/reset_encoder_cache", "/reset_mm_cache")
    ),
    Route("GET", "/get_world_size", nccl.world_size, "How many ranks this server adds to a group"),
    Route("GET", "/server_info", nccl.server_info, "The settings that trainers read"),
    Route("POST", "/v1/load_lora_adapter", control.load_adapter, "Load an adapter", control.LoadBody, replies=(TEXT,)),
    Route(
        "POST",
        "/v1/unload_lora_adapter",
        control.unload_adapter,
        "Unload an adapter",
        control.UnloadBody,
        replies=(TEXT,),
    ),
    Route("POST", "/profile", profile.take, "Profile some steps and summarise them", profile.ProfileBody),
    Route("GET", "/profile", profile.state, "The profiler's state and its traces"),
    Route("GET", "/profile/{name}", profile.download, "Download a trace", replies=(BYTES,)),
    Route("POST", "/start_profile", profile.start, "Start the profiler", profile_options.StartProfileBody, replies=()),
    Route("POST", "/stop_profile", profile.stop, "Stop the profiler and write its trace", replies=()),
]
# Served unless a connector offers the same path.
FALLBACK_ROUTES = [Route("GET", "/kv_event_sources", status.no_event_sources, "Where KV events are published")]
# Routes of other servers, by what they need. A client that calls one is told so, rather than that the path is wrong.
_NOT_OFFERED = {
    "makes embeddings": ("/v1/embeddings", "/v2/embed", "/pooling"),
    "scores pairs of texts": ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score"),
    "classifies": ("/classify", "/v1/moderations"),
    "hears or speaks": ("/v1/audio/transcriptions", "/v1/audio/translations", "/v1/audio/speech", "/v1/realtime"),
    "draws": ("/v1/images/generations", "/v1/images/edits"),
}
NEEDS = {path: need for need, paths in _NOT_OFFERED.items() for path in paths}
