"""The /render routes give the tokens that generation runs."""

import pytest

CHAT = {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]}
RUN = {"max_tokens": 1, "return_token_ids": True}


@pytest.mark.parametrize(
    "body",
    [{"prompt": "Hello"}, {"prompt": ["a b", "c d e"]}, {"prompt": [5, 6, 7, 8], "truncate_prompt_tokens": 2}],
    ids=str,
)
def test_completions_are_a_list(server, body):
    rendered, reply = (server.post(f"/v1/completions{end}", body | RUN) for end in ("/render", ""))
    assert [each["token_ids"] for each in rendered] == [choice["prompt_token_ids"] for choice in reply["choices"]]


@pytest.mark.parametrize("fields", [{}, {"add_generation_prompt": False, "cache_salt": "a", "n": 2}], ids=str)
def test_a_chat_is_one_object(server, fields):
    before = server.metrics()["iteration_tokens_count"]
    rendered = server.post("/v1/chat/completions/render", CHAT | fields | {"stream": True})
    assert server.metrics()["iteration_tokens_count"] == before
    assert rendered["token_ids"] == server.post("/v1/chat/completions", CHAT | fields | RUN)["prompt_token_ids"]
    assert rendered["cache_salt"] == fields.get("cache_salt")


def test_a_prompt_need_not_fit_but_must_be_one(server):
    assert server.post("/v1/completions/render", {"prompt": [1] * 2000})[0]["token_ids"] == [1] * 2000
    for body, status in (({"prompt": []}, 400), ({"prompt": [400]}, 400), ({"prompt": "a", "model": "other"}, 404)):
        assert server.refusal("/v1/completions/render", body)[0] == status
