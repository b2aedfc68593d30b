"""Parsed replies equal oss-harmony's, and replies that it refuses lose no text."""

import json
import random
from itertools import pairwise

import pytest
from openai_harmony import Role

from monoserve.core.outputs import Delta
from monoserve.core.request import Request
from monoserve.core.sampling import SamplingParams
from monoserve.text.choice_parser import ChoiceParser
from monoserve.text.replies.harmony_header import MARKERS
from monoserve.text.replies.parts import Arguments, Break, Call, Content, Reasoning, join_parts
from monoserve.text.replies.reply_format import markers_of
from monoserve.text.replies.spec import ReplySpec, Tool
from monoserve.text.transcript import Transcript
from tests.harmony.samples import NAMES, text, value
from tests.harmony.vocabulary import harmony

NUM_REPLIES = 1000
TOOLS = tuple(Tool(name, None, False) for name in NAMES)
NEXT, THINK, SAY = "<|end|><|start|>assistant", "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
CALL_GET = "<|channel|>commentary to=functions.get"


def markup(spelt):
    return harmony().encode(spelt, allowed_special="all")


def plain(spelt):
    return harmony().encode(spelt, disallowed_special=())


def read(model, tokens, cuts=(), finish_reason="stop", params=None, **spec):
    """Returns the parts, the finish reason and the number of reasoning tokens."""
    markers = markers_of(model.reply_format, model.tokenizer.special_token)
    transcript = Transcript(model.tokenizer, Request([1], params or SamplingParams(), len(tokens)), markers)
    spec = ReplySpec(**{"tools": TOOLS, "thinking": "may"} | spec)
    parser, parts = ChoiceParser(transcript, model.reply_format, spec), []
    for start, end in pairwise(sorted({0, *cuts, len(tokens)})):
        transcript.add(Delta(tuple(tokens[start:end]), finish_reason=finish_reason if end == len(tokens) else None))
        parts += parser.take()[1]
        if transcript.finish_reason:
            break
    ending = "tool_calls" if parser.has_called else transcript.finish_reason
    return join_parts(parts), ending, parser.num_reasoning_tokens


def random_reply(rng):
    """Returns the tokens, and how many of them are in messages of reasoning."""
    tokens, num_reasoning = [], 0
    for left in reversed(range(rng.randint(1, 4))):
        channel, said = rng.choice(["analysis", "commentary", "final"]), text(rng, 1)
        header, end = f"<|channel|>{channel}", "<|return|>"
        if is_call := channel != "final" and rng.random() < 0.4:
            recipient = " to=" + rng.choice([f"functions.{rng.choice(NAMES)}"] * 5 + ["browser.search", "get"])
            kind = rng.choice(["", " json", " code", " <|constrain|>json", "<|constrain|>json"])
            header = (recipient + header if rng.random() < 0.5 else header + recipient) + kind
            said, end = json.dumps({said: value(rng)}, ensure_ascii=False), "<|call|>"
        message = markup(f"{'<|start|>assistant' * bool(tokens)}{header}<|message|>") + plain(said)
        message += markup("<|end|>" if left else end)
        tokens, num_reasoning = tokens + message, num_reasoning + len(message) * (channel == "analysis" and not is_call)
    return tokens, num_reasoning


def parsed_by_harmony(tokens):
    parts = []
    for message in harmony().parse_messages_from_completion_tokens(tokens, Role.ASSISTANT):
        said, kind = message.content[0].text, Reasoning if message.channel == "analysis" else Content
        if message.recipient:
            parts += [Call(message.recipient.removeprefix("functions.")), Arguments(said)]
        else:
            parts += [Break(kind)] * any(isinstance(part, kind) for part in parts) + [kind(said)]
    return parts


def test_replies_are_parsed_as_harmony_parses_them(gpt_oss):
    for seed in range(NUM_REPLIES):
        tokens, num_reasoning = random_reply(rng := random.Random(seed))
        parts = parsed_by_harmony(tokens)
        expected = parts, "tool_calls" if any(isinstance(part, Call) for part in parts) else "stop", num_reasoning
        for cuts in ((), range(len(tokens)), rng.choices(range(len(tokens)), k=4)):
            assert read(gpt_oss, tokens, cuts) == expected, seed


def test_a_reply_that_is_cut_anywhere_is_the_beginning_of_the_whole(gpt_oss):
    for seed in range(60):
        tokens, num_reasoning = random_reply(random.Random(seed))
        whole = parsed_by_harmony(tokens)
        for length in range(1, len(tokens)):
            parts, reason, count = read(gpt_oss, tokens[:length], finish_reason="length")
            assert reason == "length" and count <= num_reasoning and parts[:-1] == whole[: len(parts)][:-1]
            if parts and (last := parts[-1]) != (full := whole[len(parts) - 1]):
                assert type(last) is type(full) and full.text.startswith(last.text.removesuffix("\ufffd"))
        assert parts == whole


@pytest.mark.parametrize(
    ("spelt", "expected"),
    [
        ("Hello.", [Content("Hello.")]),
        ("assistants use functions.py", [Content("assistants use functions.py")]),
        ("functions.py is json", [Content("functions.py is json")]),
        ("Word " * 200, [Content("Word " * 200)]),
        ("<|message|>Hello.", [Content("Hello.")]),
        ("<|channel|>Hello", [Content("Hello")]),
        ("<|channel|>finalHello you", [Content("Hello you")]),
        ("<|channel|>comment<|message|>Hello.", [Content("Hello.")]),
        ("<|channel|>final <|constrain|>json<|message|>{}", [Content("{}")]),
        ("<|channel|>final json<|message|>{}", [Content("{}")]),
        ("<|channel|>final <|constrain|>json_object<|message|>{}", [Content("{}")]),
        ("<|channel|>final<|constrain|>application/json<|message|>{}", [Content("{}")]),
        ("<|channel|>commentary?<|message|>Hello.", [Content("Hello.")]),
        (f"<|channel|>analysis code<|message|>Hm<|end|><|start|>bash{SAY}A", [Reasoning("Hm"), Content("A")]),
        (f"<|channel|>analysis让我想想{SAY}A", [Reasoning("让我想想"), Content("A")]),
        ("<|channel|>commentary to=assistant<|message|>Hello.", [Content("Hello.")]),
        (f"<|start|>assistant{SAY}Hello.", [Content("Hello.")]),
        (f"Sure!{THINK}Hm", [Content("Sure!"), Reasoning("Hm")]),
        (f"<|channel|>analysis Let me see.{SAY}A", [Reasoning("Let me see."), Content("A")]),
        (f"<|channel|>analysis{' Hm' * 200}{NEXT}{SAY}A", [Reasoning(" ".join(["Hm"] * 200)), Content("A")]),
        (f"{THINK}Hm{SAY}A", [Reasoning("Hm"), Content("A")]),
        (f"{THINK}Hm<|start|>assistant{SAY}A", [Reasoning("Hm"), Content("A")]),
        (f"{THINK}Hm<|end|>A", [Reasoning("Hm"), Content("A")]),
        (f"{THINK}Hm<|end|>\n<|end|>{SAY}A<|message|>B<|constrain|>C", [Reasoning("Hm"), Content("ABC")]),
        ("<|channel|>final It is<|message|>A", [Content("It is"), Break(Content), Content("A")]),
        (f"{CALL_GET}<|channel|>commentary json<|message|>{{}}", [Call("get"), Arguments("{}")]),
        ("<|channel|>commentary functions.get<|message|>{}", [Call("get"), Arguments("{}")]),
        ("<|channel|>commentary? to=functions.get<|message|>{}", [Call("get"), Arguments("{}")]),
        ("<|channel|>commentary json to=functions.get<|message|>{}", [Call("get"), Arguments("{}")]),
        ("<|channel|>comment to=functions.get<|message|>{}", [Call("get"), Arguments("{}")]),
        (f"{CALL_GET} application/ld+json<|message|>{{}}", [Call("get"), Arguments("{}")]),
        (f'{CALL_GET} <|constrain|>json{{"a": 1}}', [Call("get"), Arguments('{"a": 1}')]),
        (f'{CALL_GET}{{"a": 1}}', [Call("get"), Arguments('{"a": 1}')]),
        (f"{CALL_GET}<|message|>", [Call("get"), Arguments("{}")]),
        (CALL_GET, [Call("get"), Arguments("{}")]),
        (f"{CALL_GET} I will look<|message|>{{}}", [Content("I will look"), Call("get"), Arguments("{}")]),
    ],
    ids=lambda given: given[:50] if isinstance(given, str) else "",
)
def test_malformed_replies_lose_no_text(gpt_oss, spelt, expected):
    tokens = markup(spelt + ("<|call|>" if isinstance(expected[-1], Arguments) else "<|return|>"))
    assert read(gpt_oss, tokens)[0] == read(gpt_oss, tokens, range(len(tokens)))[0] == expected


def test_any_tokens_give_the_same_parts_however_they_arrive(gpt_oss):
    said = "Say this, please. "
    pieces = [*MARKERS * 2, "analysis", "final", "assistant", " to=functions.get ", " json", " ", said, said * 30]
    pieces = [*map(markup, pieces), plain("🦜")[:1], markup("<|endoftext|>")]
    for seed in range(1000):
        rng = random.Random(seed)
        tokens = [token for piece in rng.choices(pieces, k=rng.randint(1, 12)) for token in piece]
        stop = rng.choice([(), (), ("please. Say",), ("se. <", "a")])
        options = {"finish_reason": "length", "thinking": rng.choice(["may", "may", "open", "closed"])}
        options["params"] = SamplingParams(stop=stop, skip_special_tokens=rng.random() < 0.5)
        parts, *_ = whole = read(gpt_oss, tokens, **options)
        assert read(gpt_oss, tokens, range(len(tokens)), **options) == whole, seed
        found = "".join(getattr(part, "text", "") for part in parts)
        assert not any(marker in found for marker in MARKERS)
        assert stop or found.count("this, please.") == harmony().decode(tokens).count(said), seed


def test_a_stop_string_does_not_match_in_a_header(gpt_oss):
    tokens = markup(f"{THINK}Hm{NEXT}{SAY}The assistant says<|return|>")
    params = SamplingParams(stop=("final", "assistant", "<|"))
    assert read(gpt_oss, tokens, params=params)[:2] == ([Reasoning("Hm"), Content("The ")], "stop")
    tokens = markup(f"{THINK}H{NEXT}{SAY}<b>m</b><i><|return|>")
    for cuts in ((), range(len(tokens))):
        parts = read(gpt_oss, tokens, cuts, params=SamplingParams(stop=("><", "H<b")))[0]
        assert parts == [Reasoning("H"), Content("<b>m</b")]


def test_calls_that_the_request_does_not_allow(gpt_oss):
    tokens = markup(f"{CALL_GET}<|message|>{{}}{NEXT} to=functions.end<|message|>[]<|call|>")
    assert read(gpt_oss, tokens, parallel=False)[:2] == ([Call("get"), Arguments("{}")], "tool_calls")
    assert read(gpt_oss, tokens, tools=())[:2] == ([Content("{}"), Break(Content), Content("[]")], "stop")
