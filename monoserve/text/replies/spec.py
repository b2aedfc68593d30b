"""What one request's reply may look like."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import msgspec

from monoserve.text.grammars.sources import Source

Thinking = Literal["may", "open", "closed"]  # where the prompt leaves the think block


class Tool:
    """Its schema is kept encoded. As objects, those of a long queue would stop the server at each full collection."""

    def __init__(self, name: str, parameters: dict[str, Any] | None, strict: bool) -> None:
        self.name, self.strict = name, strict
        self._parameters = msgspec.json.encode(parameters)

    def read_parameters(self) -> dict[str, Any] | None:
        return msgspec.json.decode(self._parameters, type=dict[str, Any] | None)

    @cached_property
    def parameters(self) -> dict[str, Any] | None:
        """For a tool that the reply calls, perhaps many times."""
        return self.read_parameters()


@dataclass(frozen=True)
class ReplySpec:
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    parallel: bool = True
    content: Source | None = None
    thinking: Thinking = "closed"

    @property
    def constrained(self) -> bool:
        """Whether the answer, unless it is calls, is matched by `content`."""
        return self.content is not None and not self.must_call

    @property
    def verbatim(self) -> bool:
        """Whether it is matched by a grammar that, unlike JSON, may begin with whitespace or with a marker."""
        return self.constrained and "json_schema" not in (self.content or {})

    def for_reading(self) -> "ReplySpec":
        """Without the content's grammar, of which a parser needs only the kind."""
        return replace(self, content=self.content and dict.fromkeys(self.content))
