"""Writes calls as each model does, and reads replies back."""

import json
import re
from itertools import pairwise

from monoserve.text.replies.parts import Arguments, Call, Content, Reasoning, join_parts
from monoserve.text.replies.reply_format import choose_reply_format

REPLY_FORMATS = {
    "hermes": choose_reply_format("", "hermes", "qwen3"),
    "xml": choose_reply_format("", "qwen3_coder", "qwen3"),
    "gemma": choose_reply_format("", "gemma4", "qwen3"),  # with <think>, so that it can share the others' tests
    "llama": choose_reply_format("", "llama3_json", "qwen3"),
    "mistral_list": choose_reply_format("[TOOL_CALLS]", "auto", "qwen3"),
    "mistral_args": choose_reply_format("[TOOL_CALLS] [ARGS]", "auto", "qwen3"),
    "mistral_id": choose_reply_format("[TOOL_CALLS] [CALL_ID] [ARGS]", "auto", "qwen3"),
}


GEMMA = choose_reply_format("", "gemma4", "gemma4")


def format_of(syntax):
    return GEMMA if syntax == "gemma_channel" else REPLY_FORMATS[syntax]


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _xml(name, arguments):
    spelt = {key: value if isinstance(value, str) else dumps(value) for key, value in arguments.items()}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in spelt.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def gemma_value(value):
    """As Gemma 4's template writes it. What that could not spell is JSON."""
    if isinstance(value, dict):
        keys = {key: key if re.fullmatch(r"\w+", key) else gemma_value(key) for key in sorted(value, key=str.lower)}
        return "{" + ",".join(f"{spelt}:{gemma_value(value[key])}" for key, spelt in keys.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) and '<|"|>' not in value else dumps(value)


def write_calls(syntax, calls):
    objects = [{"name": name, "arguments": arguments} for name, arguments in calls]
    match syntax:
        case "hermes":
            return "\n".join(f"<tool_call>\n{dumps(call)}\n</tool_call>" for call in objects)
        case "xml":
            return "\n".join(_xml(*call) for call in calls)
        case "gemma":
            return "".join(f"<|tool_call>call:{name}{gemma_value(value)}<tool_call|>" for name, value in calls)
        case "llama":
            return "<|python_tag|>" + "; ".join(dumps({"name": name, "parameters": value}) for name, value in calls)
        case "mistral_list":
            return "[TOOL_CALLS]" + dumps([call | {"id": "a1b2c3d4e"} for call in objects])
    call_id = "[CALL_ID]a1b2c3d4e" if syntax == "mistral_id" else ""
    return "".join(f"[TOOL_CALLS]{name}{call_id}[ARGS]{dumps(arguments)}" for name, arguments in calls)


def parse(syntax, spec, text, cuts=(), is_cut=False):
    parser = format_of(syntax).parser(spec)
    edges = [0, *sorted(min(cut, len(text)) for cut in cuts), len(text)]
    parts = [part for start, end in pairwise(edges) for part in parser.add(text[start:end])]
    parts += parser.finish(is_cut=True) if is_cut else parser.finish()
    assert all(part.name if isinstance(part, Call) else part.text for part in parts)
    return join_parts(parts)


def read(syntax, spec, text, cuts=()):
    """The reasoning, the content and the decoded calls, which must be the same character by character as whole."""
    parts = parse(syntax, spec, text)
    assert parse(syntax, spec, text, cuts) == parts == parse(syntax, spec, text, range(len(text)))
    names = [part.name for part in parts if isinstance(part, Call)]
    arguments = [json.loads(part.text) for part in parts if isinstance(part, Arguments)]
    return text_of(parts, Reasoning), text_of(parts, Content), list(zip(names, arguments, strict=True))


def text_of(parts, kind):
    return "".join(part.text for part in parts if isinstance(part, kind))
