import gc

import pytest

from monoserve.api.wire import CompletionBody
from tests.checkpoints import EOS, random_tokens

PATH = "/v1/completions"
GREEDY = {"prompt": "Hello there", "temperature": 0, "max_tokens": 30, "ignore_eos": True}


def complete(server, **fields):
    status, reply = server.call(PATH, GREEDY | fields)
    assert status == 200, reply
    return reply


def join(chunks, index=0):
    """A streamed choice as the plain reply would have it."""
    first, *rest = parts = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    assert [bool(part["finish_reason"]) for part in parts] == [False] * len(rest) + [True]
    joined = first | {key: parts[-1][key] for key in ("finish_reason", "stop_reason")}
    for part in rest:
        for key in {"text", "token_ids"} & set(part):
            joined[key] += part[key]
        for key in part["logprobs"] or ():
            joined["logprobs"][key] += part["logprobs"][key]
    return joined


def test_a_stream_equals_the_plain_reply_for_every_choice(server):
    fields = {"prompt": ["one", "and two"], "n": 3, "temperature": 1, "seed": 7, "stop": " 13", "echo": True}
    fields |= {"logprobs": 2, "return_token_ids": True}
    plain = complete(server, **fields)
    *chunks, last = complete(server, **fields, stream=True, stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]) == ([], plain["usage"])
    assert all(chunk["usage"] is None for chunk in chunks)
    assert plain["usage"]["prompt_tokens"] == 10
    assert plain["usage"]["completion_tokens"] == sum(len(choice["token_ids"]) for choice in plain["choices"])
    assert len({choice["text"] for choice in plain["choices"]}) == 6
    assert {choice["finish_reason"] for choice in plain["choices"]} == {"stop", "length"}
    for index, choice in enumerate(plain["choices"]):
        streamed = join(chunks, index)
        assert choice["text"].startswith(fields["prompt"][index // 3])
        assert "".join(choice["logprobs"]["tokens"]) == choice["text"]
        for whole in (choice, streamed):
            del whole["logprobs"]["top_logprobs"]
        assert streamed["logprobs"].pop("token_logprobs") == pytest.approx(
            choice["logprobs"].pop("token_logprobs"), abs=1e-4
        )
        assert streamed == choice


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_that_begins_and_ends_inside_tokens(server, stream, include):
    fields = {"logit_bias": {"300": 100}, "stop": ["never", "c 12c 1"], "include_stop_str_in_output": include}
    reply = complete(server, **fields, stream=stream)
    choice = join(reply if stream else [reply])
    assert choice["text"] == (" 12c 12c 1" if include else " 12")
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "c 12c 1")


def test_a_tail_that_might_have_been_a_stop_is_flushed(server):
    chunks = complete(server, logit_bias={"300": 100}, stop=" 12c" * 50, max_tokens=3, stream=True)
    assert join(chunks)["text"] == " 12c" * 3


def test_stop_tokens(server):
    def ending(token, **fields):
        choice = complete(server, logit_bias={str(token): 100}, max_tokens=2, **fields)["choices"][0]
        return choice["text"], choice["finish_reason"], choice["stop_reason"]

    assert ending(EOS, ignore_eos=False) == ("", "stop", None)
    assert ending(EOS) == ("", "length", None)
    assert ending(EOS, skip_special_tokens=False) == ("<|end|><|end|>", "length", None)
    assert ending(300, stop_token_ids=[300]) == ("", "stop", 300)
    assert ending(300, stop_token_ids=[300], include_stop_str_in_output=True) == (" 12c", "stop", 300)


def test_output_that_ends_inside_a_character(server):
    lead = server.model.tokenizer.encode("世", False)[0]
    choice = join(complete(server, logit_bias={str(lead): 100}, max_tokens=1, stream=True))
    assert (choice["text"], choice["finish_reason"]) == ("\ufffd", "length")


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echoed_logprobs_match_the_reference_when_chunked_and_when_cached(server, reference, max_tokens):
    prompts = [random_tokens(130, 1), [5], random_tokens(48, 2)]
    complete(server, prompt=prompts)
    reply = complete(server, prompt=prompts, echo=True, logprobs=3, max_tokens=max_tokens, return_token_ids=True)
    assert reply["usage"]["completion_tokens"] == 3 * max_tokens
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        logprobs, tokens = choice["logprobs"], prompt + choice["token_ids"]
        assert choice["prompt_token_ids"] == prompt
        assert logprobs["token_logprobs"] == pytest.approx([None, *reference.score(tokens).tolist()], abs=1e-4)
        assert logprobs["top_logprobs"][0] is None
        best = reference.logprobs(tokens)[:-1].max(1).values.tolist()
        assert [max(top.values()) for top in logprobs["top_logprobs"][1:]] == pytest.approx(best, abs=1e-4)
        assert "".join(logprobs["tokens"]) == choice["text"]
        assert logprobs["text_offset"] == [len("".join(logprobs["tokens"][:i])) for i in range(len(tokens))]


@pytest.mark.parametrize("logprobs", [None, 0])
def test_echo_alone_returns_the_prompt(server, logprobs):
    reply = complete(server, prompt=" é<|end|>世", echo=True, max_tokens=0, logprobs=logprobs)
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == (" é<|end|>世", 0)


def test_without_alternatives_each_token_lists_itself(server):
    logprobs = complete(server, prompt=random_tokens(9, 5), echo=True, logprobs=0)["choices"][0]["logprobs"]
    _, *pairs = zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
    assert len(pairs) > 8 and logprobs["top_logprobs"] == [None, *({token: own} for token, own in pairs)]


def test_one_alternative_is_the_first_of_several_and_then_the_token_itself(server):
    fields = {"prompt": random_tokens(300, 6), "echo": True, "max_tokens": 20, "ignore_eos": True}
    one, several = (complete(server, **fields, logprobs=count)["choices"][0]["logprobs"] for count in (1, 3))
    rows = zip(one["top_logprobs"][1:], several["top_logprobs"][1:], several["tokens"][1:], strict=True)
    for found, top, token in rows:
        assert list(found.items()) == [(key, top[key]) for key in dict.fromkeys([next(iter(top)), token])]
    assert {len(top) for top in one["top_logprobs"][1:]} == {1, 2}


def test_prompt_logprobs_in_vllms_form(server, reference):
    prompt = random_tokens(20, 3)
    first, *positions = complete(server, prompt=prompt, prompt_logprobs=2)["choices"][0]["prompt_logprobs"]
    assert first is None
    for token, position, row in zip(prompt[1:], positions, reference.logprobs(prompt)[:-1], strict=True):
        assert set(map(int, position)) == {token, *row.topk(2).indices.tolist()}
        for key, entry in position.items():
            assert entry["logprob"] == pytest.approx(row[int(key)].item(), abs=1e-4)
            assert entry["rank"] == (row > row[int(key)]).sum() + 1


def test_cached_tokens(server):
    def cached(**fields):
        return complete(server, prompt=random_tokens(40, 4), **fields)["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert [cached(n=2), cached(), cached(cache_salt="mine")] == [0, 32, 0]


def test_max_tokens_defaults_to_16_and_is_cut_to_the_context(server):
    assert complete(server, max_tokens=None)["usage"]["completion_tokens"] == 16
    assert complete(server, prompt=[1] * 1020, max_tokens=100)["usage"]["completion_tokens"] == 4


def test_truncation(server):
    def kept(**fields):
        reply = complete(server, prompt=[1, 2, 3, 4], return_token_ids=True, truncate_prompt_tokens=3, **fields)
        return reply["choices"][0]["prompt_token_ids"]

    assert (kept(), kept(truncation_side="right")) == ([2, 3, 4], [1, 2, 3])


def test_null_is_absent(server):
    nulls = dict.fromkeys([*CompletionBody.__struct_fields__, "tools", "suffix"])
    assert complete(server, **nulls | GREEDY)["choices"] == complete(server)["choices"]


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 1e-40}, {"temperature": 1e-300}, {"top_p": 1e-300}, {"top_k": 1, "seed": 10**30}, {"min_p": 1}],
    ids=str,
)
def test_extreme_settings_give_the_greedy_text(server, fields):
    assert complete(server, **{"temperature": 1} | fields)["choices"] == complete(server)["choices"]


def test_a_huge_top_k_is_no_filter(server):
    fields = {"temperature": 1, "seed": -(2**63)}
    assert complete(server, top_k=10**25, **fields)["choices"] == complete(server, top_k=-1, **fields)["choices"]


@pytest.mark.parametrize("prompt", ["a" * 777, [64] * 777, [[64] * 777]], ids=["text", "ids", "batch"])
def test_the_collector_need_not_walk_a_waiting_prompt(server, monkeypatch, prompt):
    engine, walked = server.model.engine, []
    generate = engine.generate

    def look_and_generate(*arguments):
        gc.collect(0)
        walked.extend(len(each) for each in gc.get_objects() if type(each) in (list, tuple) and len(each) == 777)
        return generate(*arguments)

    before = sum(type(each) is list and len(each) == 777 for each in gc.get_objects())  # this test's own
    monkeypatch.setattr(engine, "generate", look_and_generate)
    complete(server, prompt=prompt, max_tokens=0)
    assert len(walked) == before
