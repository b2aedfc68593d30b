"""Reads the constraints on a reply from a request's response_format, structured_outputs, tools and tool choice."""

from monoserve.api.neutral import Chat
from monoserve.api.wire import MAX_TOOLS, GenerationBody
from monoserve.core.errors import InvalidRequest
from monoserve.core.sampling import StructuredOutputsParams
from monoserve.text.grammars.sources import Source, source_of
from monoserve.text.replies.spec import Tool


def content_source(body: GenerationBody, compact: bool) -> tuple[Source | None, str]:
    """Returns the grammar that the reply's text must match, if any, and the name of the field that asks for it."""
    asked, wanted = body.structured_outputs, body.response_format
    if asked and asked == StructuredOutputsParams():
        asked = None
    if wanted and wanted.type != "json_schema" and wanted.json_schema and wanted.json_schema.schema is not None:
        message = f"a response_format of type {wanted.type} takes no schema; drop it, or set the type to json_schema"
        raise InvalidRequest(message, "response_format")
    if wanted is None or wanted.type == "text":
        return source_of(asked, "structured_outputs", compact) if asked else None, "structured_outputs"
    if wanted.type == "json_schema" and not wanted.json_schema:
        raise InvalidRequest("a response_format of type json_schema needs json_schema", "response_format")
    schema = wanted.json_schema.schema if wanted.type == "json_schema" and wanted.json_schema else None
    asked = asked or StructuredOutputsParams()  # it may still hold whitespace options
    if asked.json is not None or asked.json_object or (asked.regex, asked.choice, asked.grammar) != (None,) * 3:
        raise InvalidRequest("send response_format or structured_outputs, but not both", "response_format")
    asked.json = {"type": "object"} if schema is None else schema
    return source_of(asked, "response_format", compact), "response_format"


def callable_tools(chat: Chat) -> tuple[Tool, ...]:
    """Returns the tools that the reply may call."""
    tools = {tool.name: tool for tool in chat.tools}
    if len(tools) < len(chat.tools):
        raise InvalidRequest("two tools have the same name; rename one", "tools")
    tools |= {tool.name: tool for tool in chat.loaded_tools}
    if len(tools) > MAX_TOOLS:
        raise InvalidRequest(f"there are {len(tools)} tools; send at most {MAX_TOOLS}", "tools")
    names = tools.keys() if chat.calls.names is None else dict.fromkeys(chat.calls.names)
    if unknown := [name for name in names if name not in tools]:
        raise InvalidRequest(f"tool_choice names {unknown[0]!r}, which is not among `tools`", "tool_choice")
    if chat.calls.mode == "required" and not names:
        raise InvalidRequest("tool_choice requires a call, but there is no tool to call", "tool_choice")
    chosen = [] if chat.calls.mode == "none" else [tools[name] for name in names]
    return tuple(Tool(it.name, it.parameters, bool(it.strict), chat.input_grammars.get(it.name)) for it in chosen)
