"""The body of POST /v1/responses.

Items, parts and tools are each one struct with the fields of all their types, instead of a tagged union. That lets a
message omit its type, and lets the error for an unsupported type list the supported ones.
"""

# ruff: noqa: RUF012  (msgspec copies an empty default)

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from monoserve.api.wire import MAX_TOOLS, ClosedKeys, GenerationBody, ImageUrl, JsonSchema, Verbosity


class ItemPart(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | list["ItemPart"] | None = None
    encrypted_content: str | None = None  # of an agent's message
    image_url: str | ImageUrl | None = None  # None once it is stored, since a turn keeps its files apart


class CustomFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ResponsesTool(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: CustomFormat | None = None
    tools: Annotated[list["ResponsesTool"], Meta(max_length=MAX_TOOLS)] | None = None  # of a namespace
    execution: str | None = None  # of a tool search
    input_schema: Any = None  # `Function` refuses these two
    inputSchema: Any = None


class Item(Struct, omit_defaults=True):
    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[ItemPart] | None = None
    tools: list[ResponsesTool] | None = None


class ResponsesToolChoice(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list["ResponsesToolChoice"] | None = None


class TextFormat(JsonSchema, kw_only=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Struct):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(Struct):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: str | None = None
    experimental: dict[str, Any] | None = None


class ResponsesBody(GenerationBody, kw_only=True):
    closed: ClassVar[ClosedKeys] = GenerationBody.closed | {
        "text": TextOptions.__struct_fields__,
        "text.format": TextFormat.__struct_fields__,
        "reasoning": (*ReasoningOptions.__struct_fields__, "summary", "generate_summary"),
    }

    input: str | list[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, str] = {}
    max_output_tokens: int | None = None
    tools: Annotated[list[ResponsesTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = field(default_factory=TextOptions)
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    include: list[str] = []
    top_logprobs: Annotated[int, Meta(ge=0)] = 0
    chat_template_kwargs: dict[str, Any] = {}
    truncation: Literal["auto", "disabled"] = "disabled"
