"""Builds a chat's messages from a request's input and the stored responses that it refers to."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby, takewhile
from typing import Any

import msgspec
from msgspec import Struct

from monoserve.api.errors import MAX_BODY_BYTES, NotFound
from monoserve.api.images import ImagePart
from monoserve.api.large_json import parsed_size
from monoserve.api.neutral import content_of, describe_loaded
from monoserve.api.response_store import ResponseStore, Turn, response_id_of
from monoserve.api.responses.tools import SEARCH, Tools, function_name
from monoserve.api.responses.wire import Item, ItemPart, ResponsesBody
from monoserve.api.wire import ContentPart, FunctionCall, ImageUrl, Message, ToolCall
from monoserve.core.errors import BadImage, InvalidRequest
from monoserve.core.memory_budget import Claim

_NEEDED_FIELDS = {
    "message": ("role", "content"),
    "agent_message": ("content",),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("output",),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "tool_search_call": ("call_id", "arguments"),
    "tool_search_output": ("call_id", "tools"),
    "additional_tools": ("tools",),
    "item_reference": ("id",),
}
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_ROLES = ("system", "developer", "user", "assistant")
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
_GROWTH = 16  # decoded items and their messages take at most this multiple of the stored bytes

_Content = str | list[ItemPart] | None


class _Reply(Struct):
    output: list[Item]


class Conversation:
    def __init__(self, body: ResponsesBody, store: ResponseStore, claim: Claim) -> None:
        self._claim = claim
        self._store = store
        self._outputs: dict[str, dict[str | None, Item]] = {}  # the output items of each referenced response
        self._referenced_bytes = 0
        self._images: list[ImagePart] = []  # of the input, in order
        self._previous: Turn | None = None
        if body.previous_response_id is not None:
            _, self._previous = store.get(body.previous_response_id, "previous_response_id")
            self._count(self._previous.total_text_bytes, "previous_response_id")
        given = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
        self._input = [self._resolve(item, f"input[{index}]") for index, item in enumerate(given)]

    def messages(self, instructions: str | None, tools: Tools) -> list[Message]:
        """Also adds to `tools` those that the items bring."""
        turns = [*self._previous.back_to_first()] if self._previous else []
        items = [item for turn in reversed(turns) for item in msgspec.json.decode(turn.items, type=list[Item])]
        files = enumerate((file for turn in reversed(turns) for file in turn.files), 1)
        earlier = (ImagePart(name=f"image {number} of the earlier responses", given=file) for number, file in files)
        if not (messages := _messages(items + self._input, tools, chain(earlier, self._images))):
            raise InvalidRequest("input is missing or says nothing; send a text or a list of items", "input")
        if instructions:  # many templates accept only one system message
            leading = [*takewhile(lambda message: message.role in ("system", "developer"), messages)]
            content = "\n\n".join([instructions, *(str(message.content) for message in leading)])
            messages[: len(leading)] = [Message("system", content)]
        return messages

    def turn(self, output: list[dict[str, Any]]) -> Turn:
        items = msgspec.json.encode(self._input + msgspec.convert(output, list[Item]))
        return Turn(items, self._previous, [part.image.file for part in self._images])

    def _resolve(self, item: Item, where: str) -> Item:
        item.type = _type_of(item)
        if item.type == "agent_message" and isinstance(item.content, list):
            item.content = [*map(_in_the_clear, item.content)]
        _check(item, where)
        if item.type != "item_reference":
            self._take_images(item, where)
            return item
        response_id = response_id_of(item.id or "")
        if response_id not in self._outputs:
            try:
                reply, _ = self._store.get(response_id)
                output = msgspec.json.decode(reply, type=_Reply).output
                self._claim.grow(parsed_size(msgspec.json.encode(output)), "input")
            except NotFound:
                output = []
            self._outputs[response_id] = {stored.id: stored for stored in output}
        if (found := self._outputs[response_id].get(item.id)) is None:
            raise NotFound(f"{where} refers to no output item of a stored response; send the item itself", "input")
        self._count(len(msgspec.json.encode(found)), "input")
        return found

    def _take_images(self, item: Item, where: str) -> None:
        """Takes the URLs out of the item, which is kept until the response is stored."""
        if not (field := _field_with_images(item)) or not isinstance(parts := getattr(item, field), list):
            return
        for place, part in enumerate(parts):
            if part.type == "input_image":
                name, url = f"{where}.{field}[{place}]", part.image_url
                if (url := url.url if isinstance(url, ImageUrl) else url) is None:
                    raise BadImage(
                        name, "needs `image_url`, since monoserve has no files for a file_id to name", "input"
                    )
                self._images.append(ImagePart(name=name, given=url))
            part.image_url = None

    def _count(self, num_bytes: int, field: str) -> None:
        """Counts stored data against the body limit and the budget, so that a small body cannot bypass them."""
        self._referenced_bytes += num_bytes
        if self._referenced_bytes > MAX_BODY_BYTES:
            limit = f"{MAX_BODY_BYTES // 2**20} MiB"
            raise InvalidRequest(f"{field} names over {limit} of stored items; start a shorter conversation", field)
        self._claim.grow(_GROWTH * num_bytes, field)


def referenced_bytes(body: ResponsesBody, store: ResponseStore) -> int:
    """Returns an upper bound on the stored bytes that a request refers to, without decoding them."""
    total = 0
    if body.previous_response_id is not None:
        total += store.get(body.previous_response_id, "previous_response_id")[1].total_text_bytes
    for item in [] if isinstance(body.input, str) else body.input:
        if _type_of(item) == "item_reference":
            with suppress(NotFound):
                total += len(store.get(response_id_of(item.id or ""))[0])
    return total


def _type_of(item: Item) -> str:
    return item.type or ("item_reference" if item.id and not item.role else "message")


def _in_the_clear(part: ItemPart) -> ItemPart:
    """OpenAI encrypts what one agent writes to another. Here nothing is encrypted, so a client relays plain text."""
    return ItemPart("input_text", part.encrypted_content) if part.type == "encrypted_content" else part


def _field_with_images(item: Item) -> str | None:
    """Returns the field in which an item may have images. Templates drop those of other roles."""
    if item.type == "agent_message" or (item.type == "message" and item.role == "user"):
        return "content"
    return "output" if item.type in ("function_call_output", "custom_tool_call_output") else None


def _check(item: Item, where: str) -> None:
    if item.type not in _NEEDED_FIELDS:
        message = f"{where} has the type {item.type!r}; monoserve takes only {', '.join(_NEEDED_FIELDS)}"
        raise InvalidRequest(message, "input")
    for name in _NEEDED_FIELDS[item.type]:
        if getattr(item, name) is None:
            raise InvalidRequest(f"{where} is of type {item.type}, so it needs `{name}`", "input")
    if item.type == "function_call_output" and item.call_id is None and item.name is None:
        raise InvalidRequest(f"{where} needs `call_id`, or its tool's `name` if it answers no call", "input")
    if item.type == "message" and item.role not in _ROLES:
        raise InvalidRequest(f"{where}.role must be one of {', '.join(_ROLES)}, not {item.role!r}", "input")
    if item.type == "message" and item.role != "assistant" and item.content == []:
        raise InvalidRequest(f"{where} has the role {item.role}, so its `content` needs a part", "input")
    thoughts, said = _split_thinking(item)
    with_images = getattr(item, field) if (field := _field_with_images(item)) else None
    for parts in (*thoughts, said, item.summary, item.output):
        for part in parts if isinstance(parts, list) else ():
            if part.type == "input_image" and parts is with_images:
                continue
            if part.type not in _TEXT_PARTS or (part.text is None and part.refusal is None):
                hint = 'send {"type": "input_text", "text": ...}, or an input_image from the user or a tool'
                raise InvalidRequest(f"{where} has a part of type {part.type!r} that is not text; {hint}", "input")


def _messages(items: list[Item], tools: Tools, images: Iterator[ImagePart]) -> list[Message]:
    """`images` has one for each input_image of the items."""
    messages: list[Message] = []
    called: dict[str | None, str | None] = {}
    for is_assistant, group in groupby(items, _is_assistant):
        run = list(group)
        if is_assistant:
            called |= {item.call_id: _called(item).name for item in run if item.type in _CALLS}
            messages += _assistant_message(run)
            continue
        for item in run:
            if item.type == "message":
                messages.append(Message(str(item.role), _content(item.content, images)))
            elif item.type == "agent_message":
                messages.append(Message("user", _content(item.content, images)))
            elif item.type == "additional_tools":
                tools.show(item.tools or [], "input")
            elif item.call_id is None:
                messages += _unasked_result(item, f"call_unasked_{len(messages)}", images)
            elif item.call_id in called:
                is_search = item.type == "tool_search_output"
                said = describe_loaded(tools.load(item.tools or [])) if is_search else _content(item.output, images)
                messages.append(Message("tool", said, called[item.call_id], item.call_id))
            else:
                raise InvalidRequest(
                    f"input has a {item.type} for {item.call_id!r}, but no call before it has that call_id; "
                    "send the call too, or previous_response_id",
                    "input",
                )
    return messages


def _unasked_result(result: Item, call_id: str, images: Iterator[ImagePart]) -> list[Message]:
    """Puts a call before a result that answers none, because templates refuse or drop such a result.

    As a user's message, its text would have an authority that the client meant to withhold.
    """
    name = function_name(str(result.name), result.namespace)
    call = ToolCall(id=call_id, function=FunctionCall(name, {}))
    return [
        Message("assistant", "", tool_calls=[call]),
        Message("tool", _content(result.output, images), name, call_id),
    ]


def _is_assistant(item: Item) -> bool:
    return item.role == "assistant" if item.type == "message" else item.type in ("reasoning", *_CALLS)


def _called(call: Item) -> FunctionCall:
    """Returns a call of any kind of tool as the model wrote it."""
    if call.type == "tool_search_call":
        return FunctionCall(SEARCH, call.arguments)
    arguments = {"input": call.input} if call.type == "custom_tool_call" else call.arguments
    return FunctionCall(function_name(str(call.name), call.namespace), arguments)


def _assistant_message(run: list[Item]) -> list[Message]:
    """Merges consecutive assistant items into one message. Returns no message if they hold only encrypted reasoning."""
    texts, thoughts = list[str](), list[str]()
    for item in run:
        if item.type == "reasoning":
            thoughts += filter(None, [_text(item.content or item.summary)])
        elif item.type == "message":
            thinking, said = _split_thinking(item)
            thoughts += filter(None, map(_text, thinking))
            texts.append(_text(said))
    calls = [ToolCall(id=item.call_id, function=_called(item)) for item in run if item.type in _CALLS]
    message = Message("assistant", "\n".join(texts), tool_calls=calls or None, reasoning="\n".join(thoughts) or None)
    return [message] if texts or thoughts or calls else []


def _split_thinking(item: Item) -> tuple[list[_Content], _Content]:
    """Returns the contents of an assistant message's `thinking` parts, and the rest of its content."""
    if item.type != "message" or item.role != "assistant" or not isinstance(item.content, list):
        return [], item.content
    thoughts: list[_Content] = [part.thinking for part in item.content if part.type == "thinking"]
    return thoughts, [part for part in item.content if part.type != "thinking" or part.thinking is None]


def _content(content: _Content, images: Iterator[ImagePart]) -> str | list[ContentPart | str]:
    if not isinstance(content, list):
        return _text(content)
    return content_of([next(images) if part.type == "input_image" else _text([part]) for part in content])


def _text(content: _Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text or part.refusal or "" for part in content or ())
