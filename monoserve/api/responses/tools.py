"""Shows each kind of tool to the model as a function, since open models know no other kind."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from monoserve.api.neutral import Calls
from monoserve.api.responses.wire import ResponsesBody, ResponsesTool, ResponsesToolChoice
from monoserve.api.wire import Function
from monoserve.core.errors import InvalidRequest
from monoserve.text.replies.spec import InputGrammar

SEARCH = "tool_search"
# OpenAI's servers run these. Their types may have a version after the name.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "programmatic_tool", SEARCH)
_INPUT = {"type": "string", "description": "The tool's whole input, as plain text."}
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": _INPUT},
    "required": ["input"],
    "additionalProperties": False,
}


class ToolName(NamedTuple):
    """A tool as the client knows it."""

    type: str
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    """Returns the name that the model sees."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def is_hosted(tool: ResponsesTool | ResponsesToolChoice) -> bool:
    return tool.type.startswith(_HOSTED) and getattr(tool, "execution", None) != "client"


class Tools:
    def __init__(self, given: list[ResponsesTool]) -> None:
        # The keys are the names that the model sees.
        self.shown: dict[str, Function] = {}
        self.loaded: list[Function] = []
        self.grammars: dict[str, InputGrammar] = {}
        self.names: dict[str, ToolName] = {}
        self._defers = False
        self.show(given, "tools")

    def show(self, given: list[ResponsesTool], field: str) -> None:
        """Adds tools to the prompt. One that an earlier list has defined is replaced."""
        # Only a search can find a deferred tool, so without one the model gets them all.
        self._defers |= any(tool.type == SEARCH and not is_hosted(tool) for tool in given)
        seen = set[str]()
        for function, is_deferred in self._read(given, field):
            if function.name in seen:
                raise InvalidRequest(f"{field} has two tools named {function.name!r}; rename one", field)
            seen.add(function.name)
            if not (is_deferred and self._defers):
                self.shown[function.name] = function

    def load(self, found: list[ResponsesTool]) -> list[Function]:
        """Makes the results of a search callable, and returns them."""
        functions = [function for function, _ in self._read(found, "input")]
        self.loaded += functions
        return functions

    def calls(self, body: ResponsesBody) -> Calls:
        choice, parallel = body.tool_choice, body.parallel_tool_calls
        if choice == "required" and not self.names and (hosted := next(filter(is_hosted, body.tools), None)):
            raise _needs_hosted(hosted.type)
        if isinstance(choice, str):
            return Calls(choice, None, parallel)
        if choice.type != "allowed_tools":
            return Calls("required", self._chosen([choice], is_required=True), is_named=True)
        if choice.mode is None or choice.tools is None:
            raise InvalidRequest("a tool_choice of type allowed_tools needs `mode` and `tools`", "tool_choice")
        return Calls(choice.mode, self._chosen(choice.tools, choice.mode == "required"), parallel)

    def _chosen(self, choices: list[ResponsesToolChoice], is_required: bool) -> list[str]:
        """Returns the names by which the model knows the chosen tools. A namespace stands for its callable tools."""
        members = defaultdict[str | None, list[str]](list)
        offered = dict.fromkeys(function.name for function in (*self.shown.values(), *self.loaded))
        for name in offered:
            members[self.names[name].namespace].append(name)
        names, namespaces = list[str](), list[str]()
        for choice in choices:
            if choice.type == SEARCH and self._defers:
                names.append(SEARCH)
            elif choice.type == "namespace":
                namespaces.append(_name_of(choice, "tool_choice"))
            elif not is_hosted(choice):
                names.append(function_name(_name_of(choice, "tool_choice"), choice.namespace))
        for namespace in dict.fromkeys(namespaces):
            names += members.get(namespace, [namespace])  # an unknown one is then refused like an unknown tool
        if is_required and choices and not names:
            raise _needs_hosted(choices[0].type)
        if absent := [name for name in names if name not in offered]:
            self._explain_absence(absent[0])
        return names

    def _explain_absence(self, chosen: str) -> None:
        """Refuses a chosen tool that the client has defined. One that is unknown is refused later, as in a chat."""
        if tool := self.names.get(chosen):
            problem = "is deferred; let a search find it first"
        elif tool := next((tool for tool in self.names.values() if tool.name == chosen), None):
            problem = f"is in a namespace; add `namespace`: {tool.namespace!r}"
        else:
            return
        raise InvalidRequest(f"tool_choice names {tool.name!r}, which {problem}", "tool_choice")

    def _read(self, given: list[ResponsesTool], field: str) -> Iterator[tuple[Function, bool | None]]:
        """Yields each function, and whether its tool is deferred."""
        for tool in given:
            if tool.type == "namespace":
                namespace = _name_of(tool, field)
                for number, inner in enumerate(tool.tools or ()):
                    about = None if number else tool.description  # which may be long, so it is given once
                    yield self._function(inner, field, namespace, about), inner.defer_loading
            elif not is_hosted(tool):
                yield self._function(tool, field), tool.defer_loading

    def _function(
        self, tool: ResponsesTool, field: str, namespace: str | None = None, about: str | None = None
    ) -> Function:
        if tool.type == "namespace":
            raise InvalidRequest(f"a namespace in {field} cannot hold another", field)
        own_name = SEARCH if tool.type == SEARCH else _name_of(tool, field)
        name, known_as = function_name(own_name, namespace), ToolName(tool.type, own_name, namespace)
        if self.names.setdefault(name, known_as) != known_as:
            raise InvalidRequest(f"two tools would both be shown to the model as {name!r}; rename one", field)
        fields: dict[str, Any] = msgspec.structs.asdict(tool) | {"name": name}
        texts = [about, tool.description]
        if tool.type == "custom":
            fields |= {"parameters": _CUSTOM_PARAMETERS, "strict": True}  # other arguments could not be returned
            self.grammars.pop(name, None)  # of an earlier definition
            if tool.format and tool.format.type == "grammar":
                if tool.format.syntax is None or tool.format.definition is None:
                    raise InvalidRequest(f"the grammar of {own_name!r} needs `syntax` and `definition`", field)
                self.grammars[name] = grammar = InputGrammar(tool.format.syntax, tool.format.definition)
                texts.append(f"The input must match this {grammar.syntax} grammar:\n{grammar.definition}")
        fields["description"] = "\n\n".join(filter(None, texts)) or tool.description
        try:
            return msgspec.convert(fields, Function)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"a function in {field} is not valid: {error}".replace("`$.", "`"), field) from None


def _name_of(tool: ResponsesTool | ResponsesToolChoice, field: str) -> str:
    if tool.type not in ("function", "custom", "namespace"):
        message = f"{field} has the type {tool.type!r}; monoserve has tools of type function, custom and namespace"
        raise InvalidRequest(message, field)
    if tool.name is None:
        raise InvalidRequest(f"a {tool.type} in {field} needs `name` beside `type`, not inside `{tool.type}`", field)
    return tool.name


def _needs_hosted(kind: str) -> InvalidRequest:
    message = f"tool_choice requires a hosted tool, {kind!r}, and monoserve runs none; offer it as a function"
    return InvalidRequest(message, "tool_choice")
