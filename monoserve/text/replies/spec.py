"""The constraints on one request's reply: its tools, its content grammar, and the state of its think block."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import msgspec

from monoserve.text.grammars.sources import Source

Thinking = Literal["may", "open", "closed"]  # the think block's state at the end of the prompt


class InputGrammar(NamedTuple):
    """The grammar of a tool whose only parameter is the string `input`."""

    syntax: Literal["lark", "regex"]
    definition: str


class Tool:
    """A callable tool.

    Its schema is kept encoded, because the decoded schemas of a long queue would lengthen every full garbage
    collection.
    """

    def __init__(
        self, name: str, parameters: dict[str, Any] | None, strict: bool, input_grammar: InputGrammar | None = None
    ) -> None:
        self.name, self.strict, self.input_grammar = name, strict, input_grammar
        self._parameters = msgspec.json.encode(parameters)

    def read_parameters(self) -> dict[str, Any] | None:
        return msgspec.json.decode(self._parameters, type=dict[str, Any] | None)

    @cached_property
    def parameters(self) -> dict[str, Any] | None:
        """The decoded schema, cached for a tool that the reply calls, perhaps many times."""
        return self.read_parameters()


@dataclass(frozen=True)
class ReplySpec:
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    parallel: bool = True
    content: Source | None = None
    thinking: Thinking = "closed"
    forbids_calls: bool = False  # the model is shown tools, but may call none

    @property
    def constrained(self) -> bool:
        """Whether the answer must match `content`, unless it consists of calls."""
        return self.content is not None and not self.must_call

    @property
    def verbatim(self) -> bool:
        """Whether the answer must match a grammar that, unlike JSON, may begin with whitespace or with a marker."""
        return self.constrained and "json_schema" not in (self.content or {})

    def for_reading(self) -> "ReplySpec":
        """Returns a copy without the text of the content's grammar, because a parser needs only its kind."""
        return replace(self, content=self.content and dict.fromkeys(self.content))
