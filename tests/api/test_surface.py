"""What users are promised. Adding to it fails nothing here; removing, renaming or reordering does."""

import dataclasses
import http.client
from contextlib import closing
from inspect import Parameter, signature

import pytest

import monoserve
from monoserve import LLM, connectors, engine

NAMES = {
    monoserve: """LLM SamplingParams StructuredOutputsParams LoRARequest RequestOutput CompletionOutput Logprob
        StartupError InvalidRequest WrongState NotEnoughMemory Busy TransferFailed ProfileFailed EngineStopped""",
    engine: "EngineLoop Steps",
    connectors: "Connector Needs EngineView Exchange Prompt BlockKey CacheChange HiddenSpan Event Params WeightsId",
}
ATTRIBUTES = {
    "LLM": "weight_version __enter__ __exit__",
    "SamplingParams": """n max_tokens min_tokens temperature top_k top_p min_p seed repetition_penalty frequency_penalty
        presence_penalty logit_bias stop stop_token_ids ignore_eos include_stop_str_in_output skip_special_tokens
        logprobs prompt_logprobs structured_outputs detokenize extra_args""",
    "StructuredOutputsParams": """json regex choice grammar json_object disable_any_whitespace
        disable_additional_properties whitespace_pattern""",
    "RequestOutput": """request_id prompt prompt_token_ids prompt_logprobs outputs num_cached_tokens weight_version
        weight_versions finished kv_transfer_params lora_request hidden_states""",
    "CompletionOutput": "index text token_ids cumulative_logprob logprobs finish_reason stop_reason hidden_states",
    "Logprob": "logprob rank decoded_token",
}
# fmt: off
SIGNATURES = {
    LLM.__init__: lambda self, model, **settings: ...,
    LLM.close: lambda self: ...,
    LLM.get_default_sampling_params: lambda self: ...,
    LLM.generate: lambda self, prompts, sampling_params=None, *, use_tqdm=True, lora_request=None, priority=None: ...,
    LLM.chat: lambda self, messages, sampling_params=None, *, use_tqdm=True, lora_request=None, tools=None,
        add_generation_prompt=None, continue_final_message=False, chat_template_kwargs=None: ...,
    LLM.enqueue: lambda self, prompts, sampling_params=None, lora_request=None, *, use_tqdm=True, priority=None: ...,
    LLM.wait_for_completion: lambda self, *, use_tqdm=True: ...,
    LLM.sleep: lambda self, level=1, mode="keep", reset_connector=True: ...,
    LLM.wake_up: lambda self, tags=None: ...,
    LLM.is_sleeping: lambda self: ...,
    LLM.reset_prefix_cache: lambda self, reset_running_requests=False, reset_connector=False: ...,
    LLM.update_weights: lambda self, weights, weight_version=None: ...,
    LLM.start_profile: lambda self, profile_prefix=None, *, delay_iterations=None, max_iterations=None,
        profiler_kwargs=None: ...,
    LLM.stop_profile: lambda self: ...,
    monoserve.LoRARequest: lambda lora_name, lora_int_id, lora_path, base_model_name=None, load_inplace=False: ...,
    monoserve.InvalidRequest: lambda message, field=None: ...,
    engine.EngineLoop.run: lambda self, steps: ...,
    engine.Steps.wait_for_work: lambda self: ...,
    engine.Steps.plan: lambda self: ...,
    engine.Steps.launch: lambda self, plan: ...,
    engine.Steps.commit: lambda self, launched: ...,
}
# fmt: on
ROUTES = {
    "GET": """/health /health_generate /get_load /metrics /version /openapi.json /get_server_info /get_model_info
        /kv_event_sources /v1/models /v1/models/org/name /v1/responses/ID /is_sleeping /is_paused /weight_info /profile
        /profile/NAME /ping /load /get_world_size /server_info""",
    "POST": """/v1/completions /v1/chat/completions /v1/responses /v1/completions/render /v1/chat/completions/render
        /tokenize /detokenize /sleep /wake_up /pause /resume /abort_requests /reset_prefix_cache /flush_cache
        /update_weights /update_weights_from_disk /update_weight_version /collective_rpc /v1/load_lora_adapter
        /v1/unload_lora_adapter /profile /start_profile /stop_profile /init_weight_transfer_engine /start_weight_update
        /finish_weight_update /shutdown_weight_transfer_engine /reset_encoder_cache /reset_mm_cache /ping""",
    "DELETE": "/v1/responses/ID",
}


@pytest.mark.parametrize("module", NAMES, ids=lambda module: module.__name__)
def test_names(module):
    assert set(NAMES[module].split()) <= set(module.__all__)
    assert all(getattr(module, name) for name in module.__all__)


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_attributes(name):
    kind = getattr(monoserve, name)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    assert set(ATTRIBUTES[name].split()) <= {*fields, *dir(kind)}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__qualname__)
def test_signatures(function):
    actual, promised = signature(function), signature(SIGNATURES[function]).parameters
    for place, (name, parameter) in enumerate(promised.items()):
        assert actual.parameters[name].default == parameter.default, name
        if parameter.kind is Parameter.POSITIONAL_OR_KEYWORD:
            assert (list(actual.parameters)[place], actual.parameters[name].kind) == (name, parameter.kind)
    actual.bind(**dict.fromkeys(promised))  # so a new argument has a default


def test_routes(server):
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        for method, paths in ROUTES.items():
            for path in paths.split():
                connection.request("PUT", path)  # no route takes it, so the refusal lists the methods that one does
                with connection.getresponse() as response:
                    assert method in response.headers.get("Allow", "").split(","), path
                    response.read()
