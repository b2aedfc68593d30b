"""`thinking_token_budget`, `allowed_token_ids` and `bad_words` through the routes, an `LLM` and a prefill peer."""

import json

import pytest

from monoserve import LLM, InvalidRequest, SamplingParams, StructuredOutputsParams
from monoserve.api.large_json import MAX_VALUES
from tests.api.test_structured import ASK, CHAT
from tests.api.test_tools import ROLL, with_markers
from tests.chats import real
from tests.checkpoints import VOCAB
from tests.harmony.test_serving import folder as harmony  # noqa: F401
from tests.servers import thread_server

CLOSER = 300
LONG = {"max_position_embeddings": 4096}
CHOICE = {"structured_outputs": {"choice": ["yes", "no"]}}


@pytest.fixture(scope="module", params=[True, False], ids=["special", "ordinary"])
def thinker(request, tiny, tmp_path_factory):
    """Its template opens the think block."""
    markers = ["</think>", "<tool_call>", "</tool_call>", "<think>"]
    return with_markers(tiny, tmp_path_factory.mktemp("thinker"), real("qwen3_5_think"), markers, request.param)


@pytest.fixture(scope="module")
def served(thinker):
    with thread_server(thinker, hf_overrides=LONG) as server:
        yield server


def chat(server, **fields):
    body = {"messages": ASK, "max_tokens": 40, "seed": 0, "return_token_ids": True, "logit_bias": {CLOSER: -100}}
    return server.post(CHAT, body | fields)["choices"]


def test_a_budget_ends_the_reasoning_before_a_grammars_answer(served):
    choices = chat(served, n=12, thinking_token_budget=6, **CHOICE)
    assert all(choice["message"]["content"] in ("yes", "no") for choice in choices)
    lengths = {choice["token_ids"].index(CLOSER) for choice in choices}
    assert min(lengths) <= 6 < max(lengths) < 10  # some were within a character, which the grammar does not let end


def test_a_budget_ends_the_reasoning_before_a_required_call(served):
    [choice] = chat(served, thinking_token_budget=0, tools=[ROLL], tool_choice="required", max_tokens=80)
    assert choice["token_ids"][0] == CLOSER and choice["message"]["tool_calls"][0]["function"]["name"] == "roll"


def test_a_marker_in_a_users_text_opens_no_reasoning(served):
    fields = {"messages": [{"role": "user", "content": "<think>"}], "reasoning_effort": "none"}
    assert chat(served, thinking_token_budget=0, **fields) == chat(served, **fields)


def test_every_route_takes_the_fields(served):
    [newline], [a], [b] = (served.model.tokenizer.encode(text, False) for text in "\nab")
    fields = {"allowed_token_ids": [a, b, newline, CLOSER], "bad_words": ["aa", "bb"], "thinking_token_budget": 5}
    fields |= {"logit_bias": {a: 100, b: 50, CLOSER: -100}, "skip_special_tokens": False}
    reply = served.post("/v1/completions", fields | {"prompt": "<think>", "max_tokens": 8})
    assert reply["choices"][0]["text"] == "abab\n</think>ab"
    [choice] = chat(served, **fields, max_tokens=8)
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("abab", "ab")
    output = served.post("/v1/responses", fields | {"input": "Hi", "max_output_tokens": 8})["output"]
    assert [item["content"][0]["text"] for item in output] == ["abab", "ab"]


def test_bans_that_leave_no_token_are_the_clients_error(served):
    status, message = served.refusal("/v1/completions", {"prompt": "a", "allowed_token_ids": [0], **CHOICE})
    assert status == 400 and "no token was left" in message


def test_a_long_list_of_ids_is_exempt_from_the_limit_on_values(served):
    body = {"prompt": "a", "allowed_token_ids": [1] * MAX_VALUES}
    assert "longer than the vocabulary" in served.refusal("/v1/completions", body)[1]
    body = json.dumps({"prompt": "a", "allowed_token_ids": list(range(1, VOCAB))}, indent=2).encode()
    assert served.post("/v1/completions", body)["choices"]


@pytest.mark.parametrize("thinker", [True], indirect=True)
def test_a_prefill_peer_changes_nothing(thinker, served):
    cases = [{"thinking_token_budget": count} for count in (0, 1, 2)] + [{"allowed_token_ids": [5]}]
    with (
        thread_server(thinker, hf_overrides=LONG, kv_role="producer") as producer,
        thread_server(thinker, hf_overrides=LONG, prefill_peer=producer.url, remote_prefill_min_tokens=0) as consumer,
    ):
        for salt, fields in enumerate(cases):
            fields |= {"max_tokens": 6, "cache_salt": str(salt)}
            assert chat(consumer, **fields) == chat(served, **fields)
        made, length = producer.metrics(), served.post("/tokenize", {"messages": ASK})["count"]
    # In the other cases the consumer must sample the first token itself.
    assert made["generation_tokens_total"] == 1 and made["prompt_tokens_total"] >= len(cases) * (length - 1)


def test_a_marker_in_a_message_to_an_llm_opens_no_reasoning(tiny):
    messages = [{"role": "user", "content": "What is <think> for?"}]
    options = {"chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}\nAssistant:"}  # no EOS ends a turn
    with LLM(tiny, device="cpu", reasoning_parser="qwen3", num_gpu_blocks_override=64) as llm:
        params = [SamplingParams(temperature=0, thinking_token_budget=count) for count in (0, None)]
        limited, free = llm.chat([messages] * 2, params, **options)
        assert limited.outputs == free.outputs
        params[0].structured_outputs = StructuredOutputsParams(regex="a+")
        with pytest.raises(InvalidRequest, match="the grammar covers the whole reply"):
            llm.chat(messages, params[0], **options)


def test_an_llm_ends_harmonys_analysis_before_a_grammars_answer(harmony):  # noqa: F811
    with LLM(str(harmony), device="cpu", dtype="float32", num_gpu_blocks_override=64) as llm:
        constraint = StructuredOutputsParams(choice=["yes", "no"])
        [analysis], [end] = (llm._model.tokenizer.encode(text, False) for text in ("analysis", "<|end|>"))
        fields = {"logit_bias": {analysis: 100, end: -100}, "max_tokens": 40, "structured_outputs": constraint}
        [output] = llm.chat(ASK, SamplingParams(thinking_token_budget=2, seed=0, **fields))
    before, _, after = output.outputs[0].text.partition("<|end|><|start|>assistant<|channel|>final")
    assert before.endswith("<|channel|>analysis<|message|>analysisanalysis") and after.endswith(("yes", "no"))
