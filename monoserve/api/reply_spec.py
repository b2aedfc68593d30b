"""Reads the constraints on a reply from a body's response_format, structured_outputs, tools and tool_choice."""

from monoserve.api.wire import ChatBody, FunctionTool, GenerationBody, ToolChoice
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


def callable_tools(body: ChatBody) -> tuple[tuple[Tool, ...], bool]:
    """Returns the tools that the reply may call, and whether it must call one."""
    tools = {tool.function.name: _tool(tool) for tool in body.tools}
    if len(tools) < len(body.tools):
        raise InvalidRequest("two tools have the same name; rename one", "tools")
    names, mode = _chosen(body.tool_choice) if isinstance(body.tool_choice, ToolChoice) else (tools, body.tool_choice)
    if unknown := [name for name in names if name not in tools]:
        raise InvalidRequest(f"tool_choice names {unknown[0]!r}, which is not among `tools`", "tool_choice")
    if mode == "required" and not names:
        raise InvalidRequest("tool_choice requires a call, but there is no tool to call", "tool_choice")
    return () if mode == "none" else tuple(tools[name] for name in dict.fromkeys(names)), mode == "required"


def names_a_tool(body: ChatBody) -> bool:
    return isinstance(body.tool_choice, ToolChoice) and body.tool_choice.type == "function"


def _chosen(choice: ToolChoice) -> tuple[list[str], str]:
    if choice.type == "function" and choice.function:
        return [choice.function.name], "required"
    if choice.type == "allowed_tools" and choice.allowed_tools:
        return [tool.function.name for tool in choice.allowed_tools.tools], choice.allowed_tools.mode
    raise InvalidRequest(f"a tool_choice of type {choice.type} needs `{choice.type}`", "tool_choice")


def _tool(tool: FunctionTool) -> Tool:
    return Tool(tool.function.name, tool.function.parameters, bool(tool.function.strict))
