"""What one request's reply may look like."""

from dataclasses import dataclass
from typing import Any, Literal

from monoserve.text.grammars.sources import Source

Thinking = Literal["may", "open", "closed"]  # where the prompt leaves the think block


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None
    strict: bool


@dataclass(frozen=True)
class Form:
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
