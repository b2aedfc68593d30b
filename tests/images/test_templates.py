"""Chats with images under the real templates of each family, beside transformers' processors."""

import functools
import json
from types import SimpleNamespace

import msgspec
import pytest

from monoserve.api.chat_prompt import chat_prompt
from monoserve.api.images import Images
from monoserve.api.neutral import chat_of
from monoserve.api.wire import ChatBody
from monoserve.core.errors import InvalidRequest
from monoserve.core.memory_budget import Claim
from monoserve.core.settings import Settings, TextSettings
from monoserve.media.processor import read_processor
from monoserve.media.reader import ImageReader
from monoserve.text.chat_format import read_chat_format
from monoserve.text.encoder import UNLIMITED, PromptLimits
from monoserve.text.tokenizer import Tokenizer
from tests.chats import calls, real, result, says
from tests.images.checkpoints import picture, user
from tests.images.reference import reference_processor

A, B, C = picture(0), picture(1, 90, 200), picture(2, 300, 100)
TEMPLATES = [
    ("qwen3_vl", "qwen3_vl"),
    ("qwen3_vl", "qwen3_5_think"),
    ("gemma3", "gemma3"),
    ("gemma4", "gemma4"),
    ("gemma4", "gemma4_v9"),
    ("idefics3", "smolvlm"),  # it writes nothing for content that is a string
]


@functools.cache
def model_of(folder, source, parses=False):
    tokenizer, settings = Tokenizer(folder), TextSettings(chat_template=source, parse_special_tokens=parses)
    template, reply_format, controls = read_chat_format(folder, tokenizer, settings, "auto")
    reader = ImageReader(read_processor(folder, json.loads((folder / "config.json").read_text()), {}), tokenizer)
    parts = {"chat_template": template, "reply_format": reply_format, "control_tokens": controls}
    return SimpleNamespace(tokenizer=tokenizer, images=reader, settings=Settings(), **parts)


def prompt_of(model, messages, limits=UNLIMITED, **fields):
    chat = chat_of(msgspec.convert({"messages": messages} | fields, ChatBody))
    if parts := chat.images():
        Images(model, parts, "messages", {}, "", Claim()).open()
    return chat_prompt(model, chat, limits)


def names(prompt):
    return [placed.image.name for placed in prompt.images]


@pytest.mark.parametrize(("family", "template"), TEMPLATES)
def test_the_prompt_is_that_of_transformers(seeing, family, template):
    model, processor = model_of(seeing(family), real(template)), reference_processor(seeing(family))
    turns = [("system", ["Be brief."]), ("user", [A, "One ", "and", B, C, "\nWhich?"]), ("assistant", ["The first."])]
    for chat in ([*turns, ("user", ["And this?\n", A])], [("user", ["Hi"])]):
        ours = [user(*parts) | {"role": role} for role, parts in chat]
        if template != "smolvlm":  # Gemma 4's adds a space to a system message of parts, and we give it one text
            ours[0]["content"] = ours[0]["content"][0]["text"]
        theirs = json.loads(json.dumps(ours))
        for part in (part for message in theirs for part in message["content"] if isinstance(part, dict)):
            part["type"] = "image" if part.pop("image_url", None) else "text"
        text = processor.apply_chat_template(theirs, real(template), add_generation_prompt=True, tokenize=False)
        pictures = [part for _, parts in chat for part in parts if not isinstance(part, str)]
        expected = processor(text=[text], images=[pictures] if pictures else None, add_special_tokens=False)
        prompt = prompt_of(model, ours)
        assert prompt.text == text and list(prompt.tokens) == list(expected["input_ids"][0])


@pytest.mark.parametrize(("family", "template"), TEMPLATES)
def test_no_text_or_image_of_a_tool_is_lost(seeing, family, template):
    results = [result(user("w1w", A, "w2w")["content"], 0), result(user(B)["content"], 1)]
    for ending in ([], [user("w3w", C)]):
        messages = [says("user", "w0w"), calls("{}", "{}"), *results, *ending]
        prompt = prompt_of(model_of(seeing(family), real(template)), messages)
        assert all(f"w{number}w" in prompt.text for number in range(3 + len(ending)))
        assert "'type'" not in prompt.text and "\ufffc" not in prompt.text
        expected = ["messages[2].content[1]", "messages[3].content[0]", "messages[4].content[1]"]
        assert names(prompt) == expected[: 2 + len(ending)]


def test_images_follow_their_results_when_a_template_reorders_those(seeing):
    one_call = "{% if message.tool_calls and message.tool_calls | length > 1 %}{{ raise_exception('One') }}{% endif %}"
    source = real("qwen3_vl").replace('{%- if message.role == "user" %}', one_call + "{%- if message.role == 'user' %}")
    messages = [says("user", "Go"), calls("{}", "{}"), result(user(B)["content"], 1), result(user(A)["content"], 0)]
    prompt = prompt_of(model_of(seeing("qwen3_vl"), source), messages)
    assert names(prompt) == ["messages[3].content[0]", "messages[2].content[0]"]


@pytest.mark.parametrize("parses", [False, True])
def test_a_placeholder_that_anyone_spells_stays_text(seeing, parses):
    model, spelled = model_of(seeing("qwen3_vl"), real("qwen3_vl"), parses), "<|image_pad|>"
    messages = [says("system", spelled), user(spelled, A, spelled), calls(json.dumps({"a": spelled}), content=spelled)]
    prompt = prompt_of(model, [*messages, result(spelled)])
    [[run]] = (placed.runs for placed in prompt.images)
    assert prompt.tokens.count(prompt.tokens[run.start]) == len(run)
    assert model.tokenizer.decode(prompt.tokens[: run.start] + prompt.tokens[run.stop :]).count(spelled) == 6


def test_neighbouring_parts_cannot_spell_a_control_token(seeing):
    model = model_of(seeing("qwen3_vl"), real("qwen3_vl"))
    start = model.tokenizer.special_token("<|im_start|>")
    assert prompt_of(model, [user(A, "<|im_", "start|>")]).tokens.count(start) == 2  # the template's own


@pytest.mark.parametrize("source", ["{{ messages[0].content }}", "{{ 'a' + messages[0].content }}", real("qwen3")])
def test_a_template_for_text_alone_refuses_images(seeing, source):
    with pytest.raises(InvalidRequest, match=r"^messages\[0\].content\[1\] is an image, and this chat template"):
        prompt_of(model_of(seeing("qwen3_vl"), source), [user("a", A)])


@pytest.mark.parametrize("side", ["first", "last"])
def test_truncation_keeps_or_drops_each_image_whole(seeing, side):
    model = model_of(seeing("idefics3"), real("smolvlm"))
    messages = [user("a", picture(3, 64, 16), "b", picture(4, 16, 64), "c")]
    whole = prompt_of(model, messages)
    token, counts = whole.tokens[whole.images[0].start], set()
    for count in range(1, len(whole.tokens) + 2):
        cut = prompt_of(model, messages, PromptLimits(count, side))
        length = len(cut.tokens)
        assert length <= count and cut.tokens == (whole.tokens[:length] if side == "first" else whole.tokens[-length:])
        places = [place for placed in cut.images for run in placed.runs for place in run]
        assert places == [place for place in range(length) if cut.tokens[place] == token] and length - 1 not in places
        assert len(places) == sum(placed.image.shape.num_tokens for placed in cut.images)
        counts.add(len(cut.images))
    assert counts == {0, 1, 2}
