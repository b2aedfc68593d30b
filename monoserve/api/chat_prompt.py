"""Turns a chat's messages and tools into prompt tokens."""

import uuid
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec

from monoserve.api.bodies import decode_shallow
from monoserve.api.images import ImagePart, tokenize_with_images
from monoserve.api.neutral import Chat
from monoserve.api.wire import ContentPart, Function, Message, ToolCall
from monoserve.core.errors import BadImage, InvalidRequest
from monoserve.core.images import PlacedImage
from monoserve.core.piece_cache import NO_CACHE, PieceCache
from monoserve.engine.build import LoadedModel
from monoserve.media.reader import OpenedImage
from monoserve.text import image_marks
from monoserve.text.chat_template import ChatTemplate, nearest_effort
from monoserve.text.control_tokens import ControlTokens, split_spellings, unmarked
from monoserve.text.encoder import UNLIMITED, PromptLimits
from monoserve.text.harmony_prompt import AnswerSchema, HarmonyChat, HarmonyTemplate
from monoserve.text.history import Messages, calls_as_text, describe_tools, give_late_system_to_user, is_system
from monoserve.text.replies.harmony import HarmonyFormat
from monoserve.text.replies.spec import Thinking

# Other roles are refused, because a template silently drops a role that it does not know.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OPTIONAL_FIELDS = ("name", "tool_call_id", "reasoning", "reasoning_content")
_TEXT_PARTS = ("text", "input_text", "output_text")
# Fitting a history to its template copies each message, and each text that is merged with another, a few times.
_MESSAGE_BYTES, _NUM_TEXT_COPIES = 1500, 3
_JSON_VALUE_BYTES = 100
# No open model has a setting for this, so it is asked in words.
_VERBOSITIES: dict[str | None, str] = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}

_ReadArguments = Callable[[str | dict[str, Any], PromptLimits], object]


class ChatPrompt(NamedTuple):
    text: str
    tokens: "array[int]"
    thinking: Thinking
    images: tuple[PlacedImage, ...] = ()


class RenderedChat(NamedTuple):
    """Both texts may hold the marks of `control_tokens`."""

    text: str
    last: str  # the last message's text
    images: Sequence[OpenedImage] = ()  # one for each placeholder of the text


def render_chat(model: LoadedModel, chat: Chat, limits: PromptLimits) -> RenderedChat:
    if chat.continue_final_message and chat.add_generation_prompt:
        message = "continue_final_message and add_generation_prompt cannot both be true"
        raise InvalidRequest(message, "continue_final_message")
    if isinstance(template := model.chat_template, HarmonyTemplate):
        return _render_harmony(model, template, chat, limits)
    return _render_jinja(model, template, chat, limits)


def chat_prompt(
    model: LoadedModel,
    chat: Chat,
    limits: PromptLimits,
    cache: PieceCache = NO_CACHE,
    rendered: RenderedChat | None = None,
) -> ChatPrompt:
    """The chat's images must have been opened."""

    def encode(text: str, its_limits: PromptLimits) -> "array[int]":
        tokens = model.control_tokens.encode(text, chat.add_special_tokens, its_limits.widened(1), cache)
        if chat.add_special_tokens and list(tokens[:2]) == [model.tokenizer.bos_token] * 2:  # the template wrote one
            del tokens[0]
        return its_limits.truncate(tokens)

    text, last, images = rendered or render_chat(model, chat, limits)
    if images and model.images:
        tokens, placed = tokenize_with_images(model.images.placeholders, text, images, encode, limits)
    else:
        tokens, placed = encode(text, limits), ()
    text, continued = unmarked(text), unmarked(last) if chat.continue_final_message else None
    return ChatPrompt(text, tokens, model.reply_format.thinking(text, continued), placed)


def _render_harmony(model: LoadedModel, template: HarmonyTemplate, chat: Chat, limits: PromptLimits) -> RenderedChat:
    messages, images = _messages(model, chat, limits, limits, _arguments_as_text)
    if images:
        raise _unshown(images[0])
    functions = [msgspec.to_builtins(tool) for tool in chat.tools]
    wanted, answer = chat.response_format, None
    if wanted and wanted.type == "json_schema" and (given := wanted.json_schema) and given.schema is not None:
        answer = AnswerSchema(given.name, given.description, given.schema)
    effort = {"reasoning_effort": chat.reasoning_effort} if chat.reasoning_effort else {}
    variables, adds_role = effort | chat.template_variables, chat.add_generation_prompt is not False
    harmony = HarmonyChat(messages, functions, answer, variables, adds_role, chat.continue_final_message)
    return RenderedChat(template.render(harmony, limits), messages[-1]["content"])


def _render_jinja(model: LoadedModel, template: ChatTemplate, chat: Chat, limits: PromptLimits) -> RenderedChat:
    variables, bound = _variables(template, chat), limits if template.shows_every_turn else UNLIMITED
    messages, images = _messages(model, chat, limits, bound, _decoded_arguments)
    if images and not template.shows_images:
        raise _unshown(images[0])
    is_harmony = isinstance(model.reply_format, HarmonyFormat)
    for message in messages:
        limits.check_client()
        _protect(message, model.control_tokens, limits)
        if message["role"] == "developer" and not template.knows_developer:
            message["role"] = "system"
        # Templates made from gpt-oss's read this name, and refuse it in a message that has both text and calls.
        if is_harmony and "reasoning" in message and not (message["content"] and "tool_calls" in message):
            message["thinking"] = message["reasoning"]
    if chat.pins_system and not template.keeps_late_system:
        messages = give_late_system_to_user(messages)
    if not template.shows_tools:
        messages = calls_as_text(messages, template.drops_thoughts)
    if tools := [_tool_for_template(template, model.control_tokens, tool, limits) for tool in chat.tools]:
        if template.shows_tools:
            variables = variables | {"tools": tools}
        elif model.reply_format.name == "hermes":
            messages = describe_tools(messages, tools, template.shows_system)
        else:
            raise InvalidRequest("this chat template drops tools; give another with --chat-template", "tools")
    if images and model.images:  # a placeholder in any text, even the assistant's, would take an image's place
        messages, variables = split_spellings([messages, variables], model.images.placeholders.spellings, limits)
    last, adds_role = messages[-1]["content"], chat.add_generation_prompt is not False
    if chat.continue_final_message:  # a random mark after that text locates its end, however the template splits it
        mark, adds_role = uuid.uuid4().hex, False
        messages = [*messages[:-1], messages[-1] | {"content": f"{last}{mark} "}]
    if images:
        text, numbers = template.render_with_images(messages, adds_role, variables, limits)
    else:
        text, numbers = template.render(messages, adds_role, variables, limits), []
    text = _up_to(mark, text) if chat.continue_final_message else text
    return RenderedChat(text, last, [images[number].image for number in numbers])


def _unshown(part: ImagePart) -> BadImage:
    problem = "is an image, and this chat template writes none; give another with --chat-template"
    return BadImage(part.name, problem, "messages")


def _variables(template: ChatTemplate, chat: Chat) -> dict[str, Any]:
    variables = chat.template_variables
    if reserved := sorted(template.reserved_names.intersection(variables)):
        message = f"chat_template_kwargs cannot set `{reserved[0]}`, which the server sets; remove it"
        raise InvalidRequest(message, "chat_template_kwargs")
    if effort := chat.reasoning_effort:
        effort = nearest_effort(effort, template.efforts)
        return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    return variables


def _messages(
    model: LoadedModel, chat: Chat, limits: PromptLimits, bound: PromptLimits, read: _ReadArguments
) -> tuple[Messages, list[ImagePart]]:
    """Converts messages to the dicts that templates expect, and lists the images that their marks stand for.

    A chat that cannot fit in `bound` is refused here, because templates are slow on long chats.
    """
    given, images = chat.messages, list[ImagePart]()
    bound.check_length(sum(1 for message in given if message.content or message.role == "tool"))
    limits.grow(sum(1 + len(message.tool_calls or ()) for message in given) * _MESSAGE_BYTES)
    messages = [_for_template(message, index, read, limits, images) for index, message in enumerate(given)]
    # Only a lower bound is checked, because a template may trim texts and remove an assistant's reasoning.
    model.tokenizer.check_length((m["content"].strip() for m in messages if m["role"] != "assistant"), bound)
    limits.grow(sum(_size(message["content"]) for message in messages) * _NUM_TEXT_COPIES)
    if wish := _VERBOSITIES.get(chat.verbosity):
        _instruct(messages, wish)
    return messages, images


def _instruct(messages: Messages, text: str) -> None:
    """Ends the opening instructions with `text`."""
    if opening := list(takewhile(is_system, messages)):
        opening[-1]["content"] += f"\n\n{text}"
    else:
        messages.insert(0, {"role": "system", "content": text})


def _protect(message: dict[str, Any], controls: ControlTokens, limits: PromptLimits) -> None:
    if message["role"] in ("user", "tool"):
        protect = partial(controls.protect, limits=limits)
        message |= {key: protect(value) for key, value in message.items() if key not in ("role", "content")}
        message["content"] = image_marks.map_texts(message["content"], protect)
    for call in message.get("tool_calls", ()):
        if "id" in call:  # the id must still equal the one in the call's result
            call["id"] = controls.protect(call["id"], limits)


def _up_to(mark: str, rendered: str) -> str:
    """Cuts a chat at the end of the last message's text, which `mark` and a space were appended to."""
    text, found, rest = rendered.partition(mark)
    if not found:
        message = "the chat template leaves out the final message's text, so that cannot be continued"
        raise InvalidRequest(message, "continue_final_message")
    return text if rest.startswith(" ") else text.rstrip()  # if the template trims, the model never saw a space there


def _for_template(
    message: Message, index: int, read: _ReadArguments, limits: PromptLimits, images: list[ImagePart]
) -> dict[str, Any]:
    """Adds the message's images to `images`."""
    _check(message, index)
    texts, thoughts = _read_content(message, index, images)
    fields: dict[str, Any] = {"role": message.role, "content": "\n".join(texts)}
    # Templates test whether a key exists, so absent fields are left out instead of set to None.
    fields |= {key: value for key in _OPTIONAL_FIELDS if (value := getattr(message, key)) is not None}
    if reasoning := "\n".join(thoughts):
        fields |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if message.tool_calls:
        fields["tool_calls"] = [_call_for_template(call, read, limits) for call in message.tool_calls]
    return fields


def _check(message: Message, index: int) -> None:
    """Validates a message.

    An assistant message needs no content, because a reply that was cut off during reasoning has none.
    """
    role = message.role
    if role not in _ROLES:
        raise InvalidRequest(f"a message's role must be one of {', '.join(_ROLES)}, not {role!r}", "messages")
    if message.function_call:
        raise InvalidRequest("a message's function_call is not supported; send it as tool_calls", "messages")
    if role == "assistant":
        return
    if message.content is None or (message.content == [] and role != "tool"):
        raise InvalidRequest(f"messages[{index}] has the role {role}, so it needs `content`", "messages")
    if message.tool_calls or message.refusal:
        field = "tool_calls" if message.tool_calls else "refusal"
        raise InvalidRequest(f"messages[{index}] has `{field}`, so its role must be assistant, not {role}", "messages")


def _read_content(message: Message, index: int, images: list[ImagePart]) -> tuple[list[str], list[str]]:
    """Returns a message's texts and its reasoning.

    Clients may send either one twice, as a content part and as a field.
    """
    if isinstance(parts := message.content, list) and any(isinstance(part, ImagePart) for part in parts):
        return [_with_marks(parts, index, images)], []
    texts, thoughts, is_assistant = list[str](), list[str](), message.role == "assistant"
    for part in [message.content] if isinstance(message.content, str) else message.content or ():
        if isinstance(part, str):
            texts.append(part)
        elif is_assistant and part.type == "refusal" and part.refusal is not None:
            texts.append(part.refusal)
        elif is_assistant and part.type == "thinking" and part.thinking is not None:
            thoughts += (
                [part.thinking] if isinstance(part.thinking, str) else [_text(it, index) for it in part.thinking]
            )
        else:
            texts.append(_text(part, index))
    if message.refusal and message.refusal not in texts:
        texts = [*filter(None, texts), message.refusal]
    if (reasoning := message.reasoning or message.reasoning_content) and reasoning != "\n".join(thoughts):
        thoughts.insert(0, reasoning)
    return texts, thoughts


def _with_marks(parts: list[ContentPart | str], index: int, images: list[ImagePart]) -> str:
    pieces: list[str | int] = []
    for part in parts:
        if isinstance(part, ImagePart):
            pieces.append(len(images))
            images.append(part)
        else:
            pieces.append(part if isinstance(part, str) else _text(part, index))
    return image_marks.marked(pieces)


def _text(part: ContentPart, index: int) -> str:
    if part.type not in _TEXT_PARTS or part.text is None:
        problem = f"in messages[{index}], a part of type {part.type!r} is not text or an image"
        hint = 'send {"type": "text", "text": ...} or {"type": "image_url", "image_url": {"url": ...}}'
        raise InvalidRequest(f"{problem}; {hint}", "messages")
    return part.text


def _call_for_template(call: ToolCall, read: _ReadArguments, limits: PromptLimits) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": read(call.function.arguments or {}, limits)}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})


def _decoded_arguments(arguments: str | dict[str, Any], limits: PromptLimits) -> object:
    """The API sends arguments as text, and Jinja templates expect an object."""
    if isinstance(arguments, str):
        num_values = sum(map(arguments.count, "[{,"))
        limits.grow(num_values * _JSON_VALUE_BYTES + _size(arguments) * _NUM_TEXT_COPIES)
        with suppress(ValueError, RecursionError):
            return decode_shallow(arguments.encode())
    return arguments


def _arguments_as_text(arguments: str | dict[str, Any], limits: PromptLimits) -> str:
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    limits.grow(_size(text) * _NUM_TEXT_COPIES)
    return text


def _tool_for_template(
    template: ChatTemplate, controls: ControlTokens, tool: Function, limits: PromptLimits
) -> dict[str, Any]:
    """Converts a tool to the dict that templates expect, without `strict`, which models were not trained on."""
    fields = msgspec.to_builtins(msgspec.structs.replace(tool, strict=None))
    function = {key: controls.protect(value, limits) for key, value in fields.items()}
    missing = {key: value for key, value in template.tool_defaults.items() if key not in function}
    properties = function.get("parameters", {}).get("properties")
    if template.refuses_boolean_schemas and isinstance(properties, dict):
        properties |= {key: {} if it else {"not": {}} for key, it in properties.items() if isinstance(it, bool)}
    return {"type": "function", "function": function | missing}


def _size(text: str) -> int:
    return len(text) * (1 if text.isascii() else 4)
