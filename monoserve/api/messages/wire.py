"""The body of POST /v1/messages.

A block is one struct with the fields of all its types, so that the error for an unsupported type can list the others.
"""

# ruff: noqa: RUF012  (msgspec copies an empty default)

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from monoserve.api.wire import MAX_TOOLS, ClosedKeys, GenerationBody

Effort = Literal["low", "medium", "high", "xhigh", "max"]


class MessagesTool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ChangedTool(Struct):
    """A tool that a system message adds or removes: the name of one in `tools`, or a whole definition."""

    name: str | None = None
    definition: MessagesTool | None = None


class InputBlock(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list["InputBlock"] | None = None
    is_error: bool | None = None
    tool_name: str | None = None
    tool: ChangedTool | None = None
    source: Any = None  # each type of block has its own shape for this


class TurnConfig(Struct, forbid_unknown_fields=True):
    effort: Effort | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock] | None = None
    # Only a system message may have these, and it may then have no content.
    clear_at: Literal["never", "next_user_message"] | None = None
    output_config: TurnConfig | None = None


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ContextEdit(Struct):
    type: str
    keep: Any = None


class ContextManagement(Struct):
    edits: list[ContextEdit] = []


class MessagesBody(GenerationBody, kw_only=True):
    closed: ClassVar[ClosedKeys] = GenerationBody.closed | {"output_config": OutputConfig.__struct_fields__}

    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: str | list[InputBlock] = ""
    stop_sequences: tuple[str, ...] = ()
    tools: Annotated[list[MessagesTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: MessagesToolChoice = field(default_factory=MessagesToolChoice)
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    context_management: ContextManagement = field(default_factory=ContextManagement)
    chat_template_kwargs: dict[str, Any] = {}
    # These are declared so that they can be refused.
    compaction: Any = None
    container: Any = None
    mcp_servers: Any = None
    output_format: Any = None
    parallel_tool_calls: bool = True
    prefill: Any = None
    resumption: Any = None
    safeguards: Any = None
    thread: Any = None
