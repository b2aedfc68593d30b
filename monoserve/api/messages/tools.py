"""The tools of a Messages request: those that the prompt starts with, and those that its messages add or remove."""

from typing import Literal

import msgspec

from monoserve.api.messages.wire import MessagesTool, MessagesToolChoice
from monoserve.api.neutral import Calls, describe_loaded
from monoserve.api.wire import Function
from monoserve.core.errors import InvalidRequest

_MODES: dict[str, Literal["none", "auto", "required"]] = {"none": "none", "auto": "auto", "any": "required"}


class Tools:
    def __init__(self, given: list[MessagesTool]) -> None:
        own = [tool for tool in given if not (tool.type or "").startswith("tool_search_tool")]
        shows_all = len(own) < len(given)  # Anthropic's servers would run that search, so nothing here can load a tool
        functions = [*map(_function, own)]
        self._known = {function.name: function for function in functions}
        if len(self._known) < len(functions):
            raise InvalidRequest("two tools have the same name; rename one", "tools")
        self.shown = [it for it, tool in zip(functions, own, strict=True) if shows_all or not tool.defer_loading]
        self.loaded: dict[str, Function] = {}
        self._described = {function.name for function in self.shown}
        self._removed: set[str] = set()

    def define(self, tool: MessagesTool) -> str:
        """Adds or replaces a tool, and returns the text that tells the model."""
        function = _function(tool)
        self._known[function.name] = function
        self._described.discard(function.name)
        return self.load(function.name)

    def load(self, name: str) -> str:
        """Makes a known tool callable, and returns the text that tells the model."""
        if not (function := self._known.get(name)):
            return f"The tool {name} is not available."  # a long session outlives some of its tools
        self._removed.discard(name)
        if name in self._described:  # or a small body could repeat a large description until memory runs out
            return f"You can call the tool {name}, as it was described earlier."
        self._described.add(name)
        self.loaded[name] = function
        return describe_loaded([function])

    def remove(self, name: str) -> str:
        self._removed.add(name)
        return f"The tool {name} is no longer available."

    def calls(self, choice: MessagesToolChoice) -> Calls:
        names = [name for name in self._known if name in self._described and name not in self._removed]
        if choice.type != "tool":
            return Calls(_MODES[choice.type], names, not choice.disable_parallel_tool_use)
        if choice.name is None:
            raise InvalidRequest("a tool_choice of type tool needs `name`", "tool_choice")
        if choice.name in self._known and choice.name not in names:
            message = f"tool_choice names {choice.name!r}, which is deferred or removed; load it, or name another tool"
            raise InvalidRequest(message, "tool_choice")
        return Calls("required", [choice.name], is_named=True)


def _function(tool: MessagesTool) -> Function:
    if tool.type not in (None, "custom"):
        message = f"tools has the type {tool.type!r}, which monoserve lacks; send a `name` and an `input_schema`"
        raise InvalidRequest(message, "tools")
    if tool.name is None or tool.input_schema is None:
        raise InvalidRequest("each of tools needs `name` and `input_schema`", "tools")
    description = tool.description
    if tool.input_examples:
        examples = msgspec.json.encode(tool.input_examples).decode()
        description = f"{description or ''}\n\nExample inputs: {examples}".strip()
    fields = {"name": tool.name, "description": description, "parameters": tool.input_schema, "strict": tool.strict}
    try:
        return msgspec.convert(fields, Function)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"one of tools is not valid: {error}".replace("`$.", "`"), "tools") from None
