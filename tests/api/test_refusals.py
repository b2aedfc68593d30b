import pytest

from monoserve import __version__
from monoserve.api.errors import MAX_BODY_BYTES
from monoserve.api.responses.wire import ResponsesBody
from monoserve.api.unsupported import UNSUPPORTED_IN_GENERATION
from monoserve.api.wire import ChatBody, CompletionBody
from monoserve.core.errors import InvalidRequest
from tests.checkpoints import VOCAB
from tests.servers import thread_server

COMPLETIONS = [
    ({"prompt": [1, -1]}, "prompt"),
    ({"prompt": [[1], [VOCAB]]}, "prompt"),
    ({"prompt": [2**70]}, "prompt"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": ["a", ""]}, "prompt"),
    ({"prompt": [[1], []]}, "prompt"),
    ({"prompt": ["a", 1]}, "prompt"),
    ({"prompt": [1.5]}, "prompt"),
    ({"prompt": None}, "prompt"),
    ({"prompt": [1] * 1024}, "prompt"),
    ({"prompt": ["a"] * 1025}, "prompt"),
    ({"prompt": ["a"] * 40, "n": 40}, "n"),
    ({"n": 10**12}, "n"),
    ({"n": 0}, "n"),
    ({"logit_bias": {"word": 1}}, "logit_bias"),
    ({"logit_bias": {str(VOCAB): 1}}, "logit_bias"),
    ({"logit_bias": {"-1": 1}}, "logit_bias"),
    ({"logit_bias": {"1": 101}}, "logit_bias"),
    ({"stop_token_ids": [VOCAB]}, "stop_token_ids"),
    ({"stop": ["a"] * 65}, "stop"),
    ({"top_k": 1.5}, "top_k"),
    ({"top_k": -2}, "top_k"),
    ({"seed": 0.5}, "seed"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"top_p": 1.1}, "top_p"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"repetition_penalty": 1e300}, "repetition_penalty"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"max_tokens": 10**20}, "max_tokens"),
    ({"min_tokens": 17}, "min_tokens"),
    ({"prompt": [1] * 1020, "min_tokens": 5}, "min_tokens"),
    ({"logprobs": 21}, "logprobs"),
    ({"logprobs": -1, "echo": True}, "logprobs"),
    ({"prompt_logprobs": 21}, "prompt_logprobs"),
    ({"max_tokens": 4.5}, "max_tokens"),
    ({"temperature": "NaN"}, "temperature"),
    ({"logit_bias": {"1": "inf"}}, "logit_bias"),
    ({"max_completion_tokens": 2}, "max_completion_tokens"),
    ({"max_output_tokens": 2}, "max_output_tokens"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"messages": [{"role": "user", "content": "a"}]}, "messages"),
    ({"guided_whitespace_pattern": " "}, "guided_whitespace_pattern"),
    ({"structured_outputs": {"regexp": "a+"}}, "structured_outputs"),
    ({"structured_outputs": {"json_object": True, "whitespace": ""}}, "structured_outputs"),
    ({"response_format": {"type": "json_object", "schema": {"required": ["a"]}}}, "response_format"),
    ({"response_format": {"type": "json_schema", "json_schema": {"required": ["a"]}}}, "response_format"),
    ({"request_id": "a\r\nb"}, "request_id"),
    ({"best_of": 2}, "best_of"),
    ({"suffix": "end"}, "suffix"),
    ({"guided_regex": "a+"}, "guided_regex"),
    ({"use_beam_search": True}, "use_beam_search"),
]
CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "narrator", "content": "a"}]}, "messages"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]}, "messages"),
    ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"max_completion_tokens": 5000}, "max_completion_tokens"),
    ({"tools": [{"type": "function", "function": {"name": "f g"}}]}, "tools"),
    ({"tools": [{"type": "function", "function": {"name": "f\n"}}]}, "tools"),
    ({"functions": [{"name": "f"}]}, "functions"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"max_output_tokens": 2}, "max_output_tokens"),
    ({"text": {"format": {"type": "json_object"}}}, "text"),
    ({"moderation": {"model": "omni-moderation-latest"}}, "moderation"),
    ({"instructions": "Be brief."}, "instructions"),
    ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ({"reasoning": {"effort": "none"}}, "reasoning"),
    ({"enable_thinking": False}, "enable_thinking"),
    ({"best_of": 2}, "best_of"),
    ({"thinking": {"type": "disabled"}}, "thinking"),
    ({"regex": "a+"}, "regex"),
    ({"return_prompt_text": True}, "return_prompt_text"),
    ({"tools": [{"function": {"name": "f", "input_schema": {"type": "object"}}}]}, "tools"),
    ({"tools": [{"function": {"name": "f"}, "parameters": {"type": "object"}}]}, "tools"),
]
CASES = [("/v1/completions", {"prompt": "a"} | fields, param) for fields, param in COMPLETIONS]
CASES += [("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]} | f, param) for f, param in CHATS]
CASES += [
    ("/v1/responses", {"input": "a"} | fields, next(iter(fields)))
    for fields in (
        {"text": {"type": "json_schema", "name": "a", "schema": {}}},
        {"text": {"format": {"type": "json_schema", "json_schema": {}}}},
        {"reasoning": {"enabled": False}},
        {"reasoning_effort": "none"},
    )
]


@pytest.mark.parametrize(("path", "body", "param"), CASES, ids=[param for *_, param in CASES])
def test_a_bad_field_is_named_before_any_stream_begins(server, path, body, param):
    for stream in (False, True):
        status, reply = server.call(path, body | {"stream": stream})
        code = "context_length_exceeded" if "leaves no room" in reply["error"]["message"] else 400
        assert (status, reply["error"]["param"], reply["error"]["code"]) == (400, param, code), reply
        assert reply["error"]["type"] == "BadRequestError"


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[1]",
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "\xff"}',
        b'{"prompt": ' + b"[" * 100000,
        b'{"prompt": "a", "stream_options": {"include_usage": true}}',
    ],
    ids=range(8),
)
def test_bad_bodies(server, data):
    status, reply = server.call("/v1/completions", data)
    assert (status, set(reply["error"])) == (400, {"message", "type", "param", "code"})


def test_fields_that_ask_for_nothing_are_accepted(server):
    neutral = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "user": "a", "novelty": 1}
    neutral |= {"response_format": {"type": "text", "schema": None}, "n": 2, "best_of": 2, "use_beam_search": "false"}
    assert (
        server.call(
            "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1} | neutral
        )[0]
        == 200
    )


def test_numbers_and_switches_are_taken_as_vllm_takes_them(server):
    for fields in ({"max_tokens": 2.0, "stream": 0}, {"max_tokens": "2", "stream": "false", "temperature": "0.5"}):
        body = {"prompt": ["7", "8"], "ignore_eos": 1, "echo": "true"} | fields
        reply = server.post("/v1/completions", body)
        assert reply["usage"]["completion_tokens"] == 4
        assert [choice["text"][0] for choice in reply["choices"]] == ["7", "8"]  # texts of digits are no token ids


# None of these can change what is generated.
HARMLESS = {
    *("user", "safety_identifier", "service_tier", "metadata", "store", "prediction", "storage_routing"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "access_programs"),
    "background_options",  # `background` is refused
    "max_tool_calls",  # of built-in tools, which are refused
}


def test_every_field_of_the_openai_client_is_read_or_refused_or_harmless():
    from openai.types import completion_create_params as completion
    from openai.types.chat import completion_create_params as chat
    from openai.types.responses import response_create_params as response

    for theirs, ours in [
        (completion.CompletionCreateParamsBase, CompletionBody),
        (chat.CompletionCreateParamsBase, ChatBody),
        (response.ResponseCreateParamsBase, ResponsesBody),
    ]:
        assert theirs.__annotations__.keys() - {*ours.__struct_fields__, *UNSUPPORTED_IN_GENERATION} <= HARMLESS


def test_a_field_of_one_route_is_not_ignored_by_another():
    bodies = [set(kind.__struct_fields__) for kind in (CompletionBody, ChatBody, ResponsesBody)]
    without_effect = HARMLESS | {"chat_template_kwargs", "parallel_tool_calls"}  # where there is no template or tool
    assert set.union(*bodies) - set.intersection(*bodies) - UNSUPPORTED_IN_GENERATION.keys() <= without_effect


def test_other_errors_have_the_same_shape(server):
    for path, body, code, words in [
        ("/v1/completions", {"prompt": "a", "model": "other"}, 404, "use m or alias"),
        ("/v1/models/other", None, 404, "use m or alias"),
        ("/completions", {}, 404, "/v1"),
        ("/v1/completions", None, 405, "method"),
        ("/v1/completions", b" " * (MAX_BODY_BYTES + 1), 413, "32 MiB"),
        ("/tokenize", {}, 400, "either"),
        ("/detokenize", {"tokens": [-1]}, 400, "token id -1"),
    ]:
        status, reply = server.call(path, body)
        assert (status, reply["error"]["code"]) == (code, code)
        assert words in reply["error"]["message"]


def test_a_connectors_own_errors_reach_the_client(server, monkeypatch):
    class NotForYou(InvalidRequest):
        pass

    def fail_with(error):
        def fail(*_):
            raise error

        return fail

    body, connections = {"prompt": "a", "max_tokens": 1, "stream": True}, server.model.engine.connections
    monkeypatch.setattr(server.model.engine, "conclude", fail_with(ConnectionRefusedError()))
    assert server.post("/v1/completions", body)[-1]["error"]["code"] == 500
    monkeypatch.setattr(connections, "check", fail_with(NotForYou("no")))
    assert server.refusal("/v1/completions", body) == (400, "no")


def test_the_key_guards_all_but_health(tiny):
    with thread_server(tiny, api_key=("one", "two")) as server:
        assert server.call("/health")[0] == 200
        for path, body in [("/v1/models", None), ("/tokenize", {"prompt": "a"}), ("/version", None)]:
            keys = [{}, {"Authorization": "Bearer oné"}, {"Authorization": "one"}, {"Authorization": "Bearer two"}]
            assert [server.call(path, body, key)[0] for key in keys] == [401, 401, 401, 200]
        assert server.call("/version", None, keys[-1])[1] == {"version": __version__}
        models = server.client("one").models
        assert [(model.id, model.max_model_len) for model in models.list()] == [("m", 1024), ("alias", 1024)]
        assert models.retrieve("alias").id == "alias"


def test_a_route_that_needs_another_kind_of_model_says_so(server):
    status, message = server.refusal("/v1/embeddings", {"input": "a"})
    assert status == 404 and "makes embeddings" in message and "monoserve runs no such model" in message
    assert "an Anthropic client's does not" in server.refusal("/v1/v1/messages", {})[1]
    assert "no such route" in server.refusal("/v1/embedding", {"input": "a"})[1]
