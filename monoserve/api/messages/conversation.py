"""Translates the system prompt and the messages of a Messages body into a chat's messages.

Later messages do not change the translation of a message, so a growing conversation keeps its prefix in the cache. The
one exception is a system message that asks to be cleared.
"""

import base64
from collections.abc import Iterator
from itertools import groupby

from monoserve.api.images import ImagePart
from monoserve.api.messages.tools import Tools
from monoserve.api.messages.wire import InputBlock, InputMessage
from monoserve.api.neutral import content_of
from monoserve.api.wire import FunctionCall, Message, ToolCall
from monoserve.core.errors import BadImage, InvalidRequest

_SIGNATURE = "monoserve:"
_BILLING = "x-anthropic-billing-header"  # Claude Code's first line, which may differ in each request
_MAX_NAME = 256  # no tool has a longer name, and any number of results may repeat a call's
# For each place, its types of block, and the fields that each needs.
_TEXT: dict[str, tuple[str, ...]] = {"text": ("text",)}
_BLOCKS: dict[str, dict[str, tuple[str, ...]]] = {
    "the system prompt": _TEXT,
    "system messages": _TEXT | {"tool_addition": ("tool",), "tool_removal": ("tool",)},
    "user messages": _TEXT | {"image": (), "tool_result": ("tool_use_id",)},
    "assistant messages": _TEXT
    | {"thinking": ("thinking",), "redacted_thinking": (), "tool_use": ("id", "name", "input")},
    "tool results": _TEXT | {"image": (), "tool_reference": ("tool_name",)},
}
# When Claude Code sees these words, it takes the file out of its conversation. After any other refusal it keeps the
# file, so every later turn would be refused too.
_NO_DOCUMENTS = "Could not process PDF, because monoserve reads only text and images; send those instead"


def signature_of(omitted_thinking: str) -> str:
    """Returns a thinking block's signature. Clients send it back, so it carries any text that they were not shown."""
    return _SIGNATURE + base64.b64encode(omitted_thinking.encode()).decode()


def read_system(given: str | list[InputBlock]) -> list[Message]:
    texts = (str(block.text) for block in _blocks(given, "the system prompt", "system"))
    text = "\n".join(filter(None, (it.partition("\n")[2] if it.startswith(_BILLING) else it for it in texts)))
    return [Message("system", text)] if text else []


def read_turns(given: list[InputMessage], tools: Tools) -> Iterator[Message]:
    """Consecutive messages of one role are one turn in this API. Their blocks may load or remove `tools`."""
    called: dict[str | None, str] = {}  # the tool's name for each call's id
    last_asked = max((index for index, message in enumerate(given) if message.role == "user"), default=-1)
    for role, run in groupby(enumerate(given), lambda each: each[1].role):
        blocks: list[InputBlock] = []
        for index, message in run:
            if role != "system" and (message.content is None or message.clear_at or message.output_config):
                has = "needs `content`, and takes neither `clear_at` nor `output_config`"
                raise InvalidRequest(f"messages.{index} has the role {role}, so it {has}", "messages")
            own = _blocks(message.content, f"{role} messages", f"messages.{index}.content")
            is_cleared = message.clear_at == "next_user_message" and index < last_asked
            blocks += (block for block in own if not (is_cleared and block.type == "text"))
        if role == "user":
            yield from _user(blocks, tools, called)
        elif role == "assistant":
            called |= {block.id: str(block.name)[:_MAX_NAME] for block in blocks if block.type == "tool_use"}
            yield from _assistant(blocks)
        else:
            yield from _system(blocks, tools)


def _blocks(content: str | list[InputBlock] | None, place: str, path: str) -> list[InputBlock]:
    """Returns the content as blocks, each of a type that `place` may have, and with the fields of that type.

    `path` is spelled as in Anthropic's errors, from which clients read which block is at fault.
    """
    if not isinstance(content, list):
        return [InputBlock("text", content)] if content else []
    field, known = path.partition(".")[0], _BLOCKS[place]
    for index, block in enumerate(content):
        where = f"{path}.{index}.{block.type}"
        if block.type == "document":
            raise InvalidRequest(f"{where}: {_NO_DOCUMENTS}", field)
        if block.type not in known:
            raise InvalidRequest(f"{where}: in {place}, monoserve takes only {', '.join(known)} blocks", field)
        for name in known[block.type]:
            if getattr(block, name) is None:
                raise InvalidRequest(f"{where}: this block needs `{name}`", field)
        if block.type == "tool_result":
            block.content = _blocks(block.content, "tool results", f"{where}.content")
        elif block.type == "image":
            block.source = _image(block.source, where)
    return content


def _image(source: object, name: str) -> ImagePart:
    match source:
        case {"type": "base64", "data": str(data)}:
            return ImagePart(name=name, given=data, is_base64=not data.startswith("data:"))
        case {"type": "url", "url": str(url)}:
            return ImagePart(name=name, given=url)
    raise BadImage(name, "needs a `source` of type base64 with `data`, or of type url with `url`", "messages")


def _user(blocks: list[InputBlock], tools: Tools, called: dict[str | None, str]) -> Iterator[Message]:
    """Results come first, because templates want them straight after their calls."""
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        if (call_id := result.tool_use_id) not in called:
            message = f"messages has a tool_result for {call_id!r}, but no tool_use before it has that id"
            raise InvalidRequest(message, "messages")
        parts = result.content
        assert isinstance(parts, list)  # `_blocks` has made it one
        said = content_of([tools.load(str(it.tool_name)) if it.type == "tool_reference" else _part(it) for it in parts])
        if result.is_error:
            said = f"Error: {said}" if isinstance(said, str) else ["Error: ", *said]
        yield Message("tool", said, called[call_id], call_id)
    own = [_part(block) for block in blocks if block.type == "image" or (block.type == "text" and block.text)]
    if own or not results:
        yield Message("user", content_of(own))


def _part(block: InputBlock) -> str | ImagePart:
    part: str | ImagePart = block.source if block.type == "image" else str(block.text)
    return part


def _assistant(blocks: list[InputBlock]) -> Iterator[Message]:
    uses = (block for block in blocks if block.type == "tool_use")
    calls = [ToolCall(id=use.id, function=FunctionCall(str(use.name), use.input)) for use in uses]
    thoughts = "\n".join(filter(None, (_thought(block) for block in blocks if block.type == "thinking")))
    if (text := _text(blocks)) or calls or thoughts:
        yield Message("assistant", text, tool_calls=calls or None, reasoning=thoughts or None)


def _system(blocks: list[InputBlock], tools: Tools) -> Iterator[Message]:
    if text := _text(blocks):
        yield Message("system", text)
    # A tool's description may come from anyone, and only in a user's text do control tokens stay text.
    if changes := [_change(block, tools) for block in blocks if block.type != "text"]:
        yield Message("user", "\n".join(changes))


def _change(block: InputBlock, tools: Tools) -> str:
    assert block.tool
    is_added = block.type == "tool_addition"
    if is_added and block.tool.definition:
        return tools.define(block.tool.definition)
    if block.tool.name is None:
        raise InvalidRequest(f"messages has a {block.type} block whose `tool` needs `name`", "messages")
    return tools.load(block.tool.name) if is_added else tools.remove(block.tool.name)


def _text(blocks: list[InputBlock]) -> str:
    return "\n".join(block.text for block in blocks if block.type == "text" and block.text)


def _thought(block: InputBlock) -> str:
    if block.thinking or not (block.signature or "").startswith(_SIGNATURE):
        return block.thinking or ""
    try:
        return base64.b64decode(str(block.signature).removeprefix(_SIGNATURE), validate=True).decode()
    except ValueError:
        raise InvalidRequest("a thinking block's signature has been changed; send it as it came", "messages") from None
