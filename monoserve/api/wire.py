"""The bodies of requests."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from monoserve.core.sampling import StructuredOutputsParams

MAX_TOOLS = 1024

Verbosity = Literal["low", "medium", "high"]
ClosedKeys = dict[str, tuple[str, ...]]  # for the path of each object, the keys that it takes


class Body(Struct, kw_only=True, omit_defaults=True):
    # These objects refuse unknown keys, because a misspelt or misplaced constraint would go unenforced.
    closed: ClassVar[ClosedKeys] = {}

    model: str | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Struct):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None  # ignored: the schema is always enforced


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(Body, kw_only=True):
    closed: ClassVar[ClosedKeys] = {
        "structured_outputs": tuple(StructuredOutputsParams.__annotations__),
        "response_format": (*ResponseFormat.__struct_fields__, "strict"),
        "response_format.json_schema": JsonSchema.__struct_fields__,
    }

    # A field left as None takes its default from generation_config.json or SamplingParams, which also validates it.
    n: int | None = None
    max_tokens: int | None = None
    best_of: int | None = None  # accepted only if it equals n
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[str, float] = {}
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[str, ...] = ()
    thinking_token_budget: int | None = None
    stop: str | tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputsParams | None = None

    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    priority: int = 0
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    request_id: str | None = None
    kv_transfer_params: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = {}
    media_io_kwargs: dict[str, Any] = {}  # declared so that its options for images can be refused


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | tuple[int | str | tuple[int, ...], ...]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: int | None = None


class GenerateBody(GenerationBody, kw_only=True):
    token_ids: tuple[int, ...]
    sampling_params: dict[str, Any]  # read as a SamplingBody, over the fields beside it
    features: Any = None  # images, declared so that they can be refused


class ExtraArguments(Struct, forbid_unknown_fields=True):
    kv_transfer_params: dict[str, Any] | None = None


class SamplingBody(GenerationBody, kw_only=True):
    logprobs: int | None = None
    extra_args: ExtraArguments = field(default_factory=ExtraArguments)


class ImageUrl(Struct):
    url: str | None = None
    detail: str | None = None  # ignored: the model's processor decides the size


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | list["ContentPart"] | None = None
    image_url: str | ImageUrl | None = None
    image_pil: Any = None  # only a caller of `LLM.chat` can give one


class FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct, kw_only=True):
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


class Function(Struct, omit_defaults=True):
    # The name must be valid in every tool call format. Python's $ alone would accept a trailing newline.
    name: Annotated[str, Meta(pattern=r"^[^\s\x00-\x1f<>\[\]{}\"\\]+$(?!\n)", max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    input_schema: Any = None
    inputSchema: Any = None

    def __post_init__(self) -> None:
        if self.input_schema or self.inputSchema:  # Anthropic's and MCP's names for it
            raise ValueError("A function's schema goes in `parameters`, not in `input_schema` or `inputSchema`")


class FunctionTool(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function
    strict: bool | None = None  # some clients put it here
    parameters: Any = None

    def __post_init__(self) -> None:
        if self.parameters:
            raise ValueError("A tool's `parameters` go inside its `function`")
        if self.function.strict is None:
            self.function.strict = self.strict


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[FunctionTool]


class ToolChoice(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class Message(Struct, omit_defaults=True):
    role: str
    content: str | list[ContentPart | str] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: dict[str, Any] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0)] = 0
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    verbosity: Verbosity | None = None
    echo: bool = False


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)] = []
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    verbosity: Verbosity | None = None
    response_format: ResponseFormat | None = None  # a Harmony prompt shows it
    return_token_strs: bool = False
    mm_processor_kwargs: dict[str, Any] = {}


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]
