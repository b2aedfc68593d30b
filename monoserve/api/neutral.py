"""The neutral request. Each API translates its body into one, and nothing that runs it knows which API that was."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal

import msgspec
from msgspec import Struct

from monoserve.api.images import ImagePart
from monoserve.api.wire import (
    ChatBody,
    ContentPart,
    Function,
    GenerationBody,
    ImageUrl,
    Message,
    ResponseFormat,
    TokenizeBody,
)
from monoserve.core.errors import BadImage
from monoserve.text.replies.spec import InputGrammar

_IMAGE_PARTS = ("image_url", "input_image", "image_pil")
_OPTIONS = GenerationBody.__struct_fields__
_read_options = attrgetter(*_OPTIONS)


class Prompts(Struct):
    """Texts, or lists of token ids, which the model continues."""

    each: Sequence[Any]
    add_special_tokens: bool = True


class Calls(Struct, frozen=True):
    """Which calls a reply may make."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None  # None allows every tool
    parallel: bool = True
    is_named: bool = False  # the client named the one tool to call


class Chat(Struct, kw_only=True):
    """A conversation that the model answers. Its messages and tools have the shape that chat templates expect."""

    messages: list[Message]
    tools: list[Function] = []  # the template describes these, near the prompt's start
    # These were loaded on the way, and a message describes them, so the prompt's start stays in the prefix cache.
    loaded_tools: list[Function] = []
    input_grammars: dict[str, InputGrammar] = {}  # by the tool's name
    calls: Calls = Calls()
    response_format: ResponseFormat | None = None  # only to be shown in the prompt
    template_variables: dict[str, Any] = {}
    reasoning_effort: str | None = None
    verbosity: str | None = None
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool = False
    # A later system message must stay in its place. A template that moved it would spoil the cached prefix.
    pins_system: bool = False
    drops_oldest: bool = False  # if the chat is too long, instead of refusing it

    def images(self) -> list[ImagePart]:
        lists = (message.content for message in self.messages if isinstance(message.content, list))
        return [part for parts in lists for part in parts if isinstance(part, ImagePart)]


class NeutralRequest(Struct):
    input: Prompts | Chat
    options: GenerationBody  # from `options_of`
    sampling: dict[str, Any] = {}  # fields of SamplingParams that the API spells in its own way. None is absent
    field_names: Mapping[str, str] = {}  # the API's names for fields, so that errors name what the client sent
    default_max_tokens: int | None = None


def chat_of(body: ChatBody | TokenizeBody) -> Chat:
    """Returns the fields of a body that decide its prompt. Its images' parts are replaced in place."""
    for index, message in enumerate(body.messages or ()):
        if isinstance(parts := message.content, list):
            for place, part in enumerate(parts):
                if isinstance(part, ContentPart) and part.type in _IMAGE_PARTS:
                    parts[place] = _image_of(part, message.role, f"messages[{index}].content[{place}]")
    return Chat(
        messages=body.messages or [],
        tools=[tool.function for tool in body.tools],
        response_format=body.response_format,
        template_variables=body.chat_template_kwargs,
        reasoning_effort=body.reasoning_effort,
        verbosity=body.verbosity,
        add_special_tokens=bool(body.add_special_tokens),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )


def _image_of(part: ContentPart, role: str, name: str) -> ImagePart:
    if role not in ("user", "tool"):  # templates drop the images of other roles
        raise BadImage(name, "is an image, which only a user or tool message may have; move it to one", "messages")
    url = part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url
    if (given := part.image_pil if part.type == "image_pil" else url) is None:
        needs = "`image_pil`" if part.type == "image_pil" else "`image_url` with a `url`"
        raise BadImage(name, f"is of type {part.type}, so it needs {needs}", "messages")
    return ImagePart(name=name, given=given)


def content_of(parts: Sequence[str | ImagePart]) -> str | list[ContentPart | str]:
    """Returns a message's content, which is one text unless it has images."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else list(parts)


def describe_loaded(tools: Sequence[Function]) -> str:
    """Returns the text with which a message tells the model of tools that were loaded on the way."""
    lines = (msgspec.json.encode(msgspec.structs.replace(tool, strict=None)).decode() for tool in tools)
    return "\n".join(f"You can now call this function: {line}" for line in lines) or "No tools were found."


def options_of(body: GenerationBody, **changes: Any) -> GenerationBody:
    """Returns the fields that all APIs share, without the rest of the body, which can then be freed."""
    return GenerationBody(**dict(zip(_OPTIONS, _read_options(body), strict=True), **changes))
