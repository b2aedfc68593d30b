"""/inference/v1/generate, against completions of the same tokens."""

import pytest

from tests.servers import thread_server

PATH = "/inference/v1/generate"
SAMPLING = {"max_tokens": 12, "n": 2, "seed": 3, "temperature": 0.8, "logprobs": 2, "ignore_eos": True}


def test_it_gives_the_tokens_and_logprobs_of_a_completion(server):
    prompt = list(range(5, 205))
    expected = server.post("/v1/completions", {"prompt": prompt, "return_token_ids": True} | SAMPLING)["choices"]
    # A serialised SamplingParams of vLLM's has fields such as these too.
    body = {"token_ids": prompt, "sampling_params": SAMPLING | {"detokenize": False, "output_kind": 2, "stop": None}}
    reply, chunks = server.post(PATH, body | {"request_id": "r"}), server.post(PATH, body | {"stream": True})
    assert reply["request_id"] == "generate-tokens-r" and reply["usage"]["completion_tokens"] == 24
    for choice, wanted in zip(reply["choices"], expected, strict=True):
        entries = choice["logprobs"]["content"]
        assert (choice["token_ids"], choice["finish_reason"]) == (wanted["token_ids"], "length")
        assert [entry["token"] for entry in entries] == [f"token_id:{token}" for token in wanted["token_ids"]]
        assert [entry["logprob"] for entry in entries] == pytest.approx(wanted["logprobs"]["token_logprobs"], abs=1e-4)
        own = [piece for chunk in chunks for piece in chunk["choices"] if piece["index"] == choice["index"]]
        assert [token for piece in own for token in piece["token_ids"]] == wanted["token_ids"]


def test_it_takes_a_rendered_chat_and_scores_its_prompt(server):
    rendered = server.post("/v1/chat/completions/render", {"messages": [{"role": "user", "content": "Hi"}]})
    reply = server.post(PATH, rendered | {"sampling_params": {"max_tokens": 1, "prompt_logprobs": 0}})
    assert [int(*entry) for entry in reply["prompt_logprobs"][1:]] == rendered["token_ids"][1:]


def test_the_models_sampling_defaults_do_not_apply_and_the_reply_may_fill_the_context(tiny, server):
    body = {"token_ids": [1] * 990, "sampling_params": {"seed": 0, "ignore_eos": True}}
    with thread_server(tiny, override_generation_config={"top_k": 1}) as narrowed:
        [choice] = narrowed.post(PATH, body)["choices"]
    assert len(choice["token_ids"]) == 1024 - 990 and [choice] == server.post(PATH, body)["choices"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [10**6] * 500}, "token_ids"),
        ({"token_ids": [1] * 2000}, "token_ids"),
        ({"sampling_params": None}, "sampling_params"),
        ({"sampling_params": {"top_p": 2}}, "top_p"),
        ({"sampling_params": {"logits_processors": ["a"]}}, "logits_processors"),
        ({"sampling_params": {"extra_args": {"a": 1}}}, "extra_args"),
        ({"sampling_params": {"structured_outputs": {"regexp": "a"}}}, "structured_outputs"),
        ({"features": {"mm_hashes": {}}}, "features"),
    ],
)
def test_a_bad_field_is_named(server, fields, param):
    status, reply = server.call(PATH, {"token_ids": [1], "sampling_params": {}} | fields)
    assert (status, reply["error"]["param"]) == (400, param)


def test_an_overflow_is_told_in_the_words_of_the_other_routes(server):
    error = server.call(PATH, {"token_ids": [1] * 2000, "sampling_params": {}})[1]["error"]
    assert error["code"] == "context_length_exceeded" and "the prompt has 2000" in error["message"]
