"""Prompts for chats under any template, without a model, and the real templates that the trl wheel carries."""

import importlib.metadata
from pathlib import Path
from types import SimpleNamespace

import msgspec

from monoserve.api.chat_prompt import chat_prompt
from monoserve.api.neutral import chat_of
from monoserve.api.wire import ChatBody
from monoserve.core.piece_cache import NO_CACHE
from monoserve.core.settings import TextSettings
from monoserve.text.chat_template import ChatTemplate
from monoserve.text.control_tokens import ControlTokens
from monoserve.text.encoder import UNLIMITED
from monoserve.text.replies.reply_format import choose_reply_format
from monoserve.text.tokenizer import Tokenizer

FOLDER = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
# deepseekv3_v2 and _v4 come with checkpoints of Qwen3's and Llama's architectures too.
_FAMILIES = ["llama3*", "tinyllama", "smollm2", "qwen2*", "qwen3", "qwen3_v2", "qwen3_instruct*", "qwen3_thinking*"]
_FAMILIES += ["qwen3_coder*", "mistral", "mistral_v?", "mistral_7b*", "mistral_nemo", "gemma3", "deepseek_r1*"]
_FAMILIES += ["deepseekv3_v[24]", "qwen3_[568]*", "gemma4*"]
_PATHS = [path for family in _FAMILIES for path in sorted(FOLDER.glob(f"{family}.jinja"))]
TEMPLATES = [path.stem for path in _PATHS if not path.stem.endswith(("_training", "_vl"))]


def real(name):
    return (FOLDER / f"{name}.jinja").read_text()


class Chats:
    def __init__(self, folder, source, parse_special_tokens=False):
        self.tokenizer = tokenizer = Tokenizer(folder)
        named = {"bos_token": ""} | tokenizer.named_tokens
        self.template = template = ChatTemplate(folder, named, TextSettings(chat_template=source))
        reply_format = choose_reply_format(template.source, "auto", "auto")
        controls = ControlTokens(tokenizer, [template.markup, *reply_format.markers], parse_special_tokens)
        self._model = SimpleNamespace(
            tokenizer=tokenizer, chat_template=template, reply_format=reply_format, control_tokens=controls
        )

    def tokens(self, messages, limits=UNLIMITED, cache=NO_CACHE, **fields):
        body = msgspec.convert({"messages": messages} | fields, ChatBody)
        return chat_prompt(self._model, chat_of(body), limits, cache).tokens.tolist()

    def text(self, messages, **fields):
        return self.tokenizer.decode(self.tokens(messages, **fields))


def says(role, content, **fields):
    return {"role": role, "content": content} | fields


def calls(*arguments, content=None, ids=None):
    """An assistant's message that calls `save` once for each of the arguments."""
    ids = ids or [f"call_4f9a01c2d7e{number}" for number in range(len(arguments))]
    functions = [{"name": "save", "arguments": each} for each in arguments]
    made = [{"id": id, "type": "function", "function": function} for id, function in zip(ids, functions, strict=True)]
    return says("assistant", content, tool_calls=made)


def result(content, number=0):
    return says("tool", content, tool_call_id=f"call_4f9a01c2d7e{number}")


def tool(name="save", **fields):
    return {"type": "function", "function": {"name": name} | fields}
