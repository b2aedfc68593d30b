import re

import pytest

from monoserve.core.errors import StartupError
from monoserve.text.replies.reply_format import choose_reply_format
from tests.chats import TEMPLATES, real


@pytest.mark.parametrize(
    ("template", "name", "reasons"),
    [
        ("", "hermes", False),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "hermes", False),
        ("<tool_call>{{ call | tojson }}</tool_call>{{ text.split('</think>')[-1] }}", "hermes", True),
        ('ipython "parameters" <tool_call>{{ call | tojson }}</tool_call>', "hermes", False),
        ("<tool_call><function={{ name }}><parameter={{ key }}> <think>", "qwen3_coder", True),
        ("<|python_tag|>{{ call | tojson }}", "llama3_json", False),
        ('{% if role == "ipython" %}{"name": "{{ name }}", "parameters": {{ arguments }} }', "llama3_json", False),
        ("[TOOL_CALLS]{{ calls | tojson }}", "mistral", False),
    ],
)
def test_the_template_chooses(template, name, reasons):
    reply_format = choose_reply_format(template, "auto", "auto")
    assert (reply_format.name, reply_format.reasons, "</think>" in reply_format.markers) == (name, reasons, reasons)


@pytest.mark.parametrize(
    "name", [name for name in TEMPLATES if name.startswith(("gemma4", "qwen3_5", "qwen3_6", "qwen3_8"))]
)
def test_real_templates_choose(name):
    reply_format = choose_reply_format(real(name), "auto", "auto")
    expected, closer = ("gemma4", "<channel|>") if name.startswith("gemma4") else ("qwen3_coder", "</think>")
    assert reply_format.name == expected and closer in reply_format.markers


def test_flags_override_the_template():
    template = "[TOOL_CALLS] <think>"
    assert choose_reply_format(template, "qwen3_xml", "none").markers == {"<tool_call>", "</tool_call>"}
    assert choose_reply_format(template, "llama4_json", "").markers == {"<|python_tag|>"}
    assert choose_reply_format("", "mistral", "deepseek_r1").markers >= {
        "[TOOL_CALLS]",
        "[ARGS]",
        "[CALL_ID]",
        "<think>",
    }


def test_an_unknown_parser_is_refused_with_the_choices():
    with pytest.raises(StartupError, match=r"--tool-call-parser 'pythonic'.*auto, hermes.*mistral"):
        choose_reply_format("", "pythonic", "auto")
    with pytest.raises(StartupError, match=r"--reasoning-parser 'granite'.*auto, none.*deepseek_r1"):
        choose_reply_format("", "auto", "granite")


@pytest.mark.parametrize(
    ("prompt", "continued", "thinking"),
    [
        ("<assistant>", None, "may"),
        ("<assistant><think>\n", None, "open"),
        ("<assistant><think>\n\n</think>\n\n", None, "closed"),
        ("<user>what is <think><end><assistant>", None, "may"),
        ("<user>and </think><end><assistant>", None, "may"),
        ("<assistant>", "", "may"),
        ("<user><think><end><assistant>It is", "It is ", "closed"),
        ("<assistant>The tag <think>", "The tag <think>", "closed"),
        ("<assistant><think>\nLet me", "Let me", "open"),
        ("<assistant><think>\nLet me", "<think>\nLet me", "open"),
        ("<assistant><think>a</think>So", "<think>a</think>So", "closed"),
    ],
)
def test_where_the_prompt_leaves_the_think_block(prompt, continued, thinking):
    assert choose_reply_format("", "auto", "qwen3").thinking(prompt, continued) == thinking
    assert choose_reply_format("<think>", "auto", "none").thinking(prompt, continued) == "closed"


@pytest.mark.parametrize(("parser", "shape"), [("hermes", "call_[0-9a-f]+"), ("mistral", "[a-zA-Z0-9]{9}")])
def test_call_ids(parser, shape):
    ids = {choose_reply_format("", parser, "auto").call_id() for _ in range(20)}
    assert len(ids) == 20
    assert all(re.fullmatch(shape, one) for one in ids)
