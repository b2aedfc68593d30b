"""SentencePiece spells a text's first word with a space before it, which is no part of a chat's reply."""

import pytest

from monoserve import LLM, SamplingParams
from tests.checkpoints import edit_json, make_checkpoint, write_sentencepiece
from tests.scripted import script
from tests.servers import thread_server

CHAT = "/v1/chat/completions"
ASKED = {"messages": [{"role": "user", "content": "b"}], "max_tokens": 9}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_sentencepiece(make_checkpoint(tmp_path_factory.mktemp("sentencepiece")))
    edit_json(folder / "tokenizer_config.json", chat_template="{% for m in messages %}{{ m.content }}:{% endfor %}")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with thread_server(folder) as server:
        yield server


def test_a_reply_and_its_logprobs_begin_with_the_word(server):
    with script(server, "a b"):
        [choice] = server.post(CHAT, ASKED | {"logprobs": True})["choices"]
        chunks = server.post(CHAT, ASKED | {"stream": True, "stop": "bb"})
        [message] = server.post("/v1/responses", {"input": "b", "max_output_tokens": 9})["output"]
    assert choice["message"]["content"] == message["content"][0]["text"] == "a b"
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == "a b"
    entries = choice["logprobs"]["content"][:2]
    assert [(entry["token"], bytes(entry["bytes"])) for entry in entries] == [("a", b"a"), (" b", b" b")]


def test_text_that_goes_on_or_must_match_keeps_its_space(server):
    with script(server, "a b"):
        assert server.post("/v1/completions", {"prompt": "b"})["choices"][0]["text"] == " a b"
        for more in ({"continue_final_message": True}, {"structured_outputs": {"regex": " a b"}}):
            assert server.post(CHAT, ASKED | more)["choices"][0]["message"]["content"] == " a b"


def test_offline(folder, server):
    [word] = server.model.tokenizer.encode("a", False)
    params = SamplingParams(max_tokens=2, temperature=0, logit_bias={word: 100})
    with LLM(str(folder)) as llm:
        assert llm.chat(ASKED["messages"], params)[0].outputs[0].text == "a a"
        assert llm.generate("b", params)[0].outputs[0].text == " a a"
