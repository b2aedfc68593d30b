"""Builds a grammar in llguidance's Lark. Each method returns an expression for use in a rule.

The lexer is greedy and never backtracks. So text that runs up to a marker in ordinary tokens must form one lexeme with
that marker. A marker that competes with other text must be lazy, so that it wins as soon as it is complete.
"""

from collections.abc import Callable
from functools import cached_property

import msgspec

from monoserve.text.grammars.inputs import INPUT, InputSource
from monoserve.text.grammars.schemas import ORIGIN, Origin, Schema
from monoserve.text.grammars.sources import Source, check_size, json_source, literal
from monoserve.text.replies.spec import Tool

ANYTHING = "/(?s:.*)/"
SPACES = r"/[ \t\r\n]*/"
GAP = r"/[ \n]{1,4}/?"  # bounded, so that even a random model moves on


def either(*choices: str) -> str:
    return f"({' | '.join(choices)})"


class Rules:
    def __init__(self, special: Callable[[str], int | None]) -> None:
        self._special = special
        self._names: dict[tuple[str, str, str], str] = {}
        self._declared: dict[str, str] = {}  # the body of each rule that was named before it was built
        self._included: list[str] = []
        self._sources: list[Source] = []
        self._num_bytes = 0  # the total size of the tools' schemas

    def finish(self, start: str) -> list[Source]:
        lines = [f"{name}{options}: {body}" for (_, options, body), name in self._names.items()]
        lines += (f"{name}: {body}" for name, body in self._declared.items())
        return [{"lark_grammar": "\n".join([f"start: {start}", *lines, *self._included])}, *self._sources]

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def declare(self) -> str:
        """Returns the name of a rule that may refer to itself. `complete` must then give its body."""
        self._declared[name := f"declared_{len(self._declared)}"] = ""
        return name

    def complete(self, name: str, body: str) -> None:
        self._declared[name] = body

    def lexeme(self, body: str) -> str:
        return self._define("LEXEME", body)

    def include(self, definitions: str) -> None:
        """Adds definitions that have names of their own."""
        self._included.append(definitions)

    def embed(self, source: Source) -> str:
        name = f"source_{len(self._sources)}"
        self._sources.append({**source, "name": name})
        return f"@{name}"

    def json(self, rewritten: Schema, tool: Tool, *path: str) -> str:
        """Embeds the schema of a tool's parameters, or of the one parameter that `path` names."""
        if rewritten == {"type": "object"} and not tool.strict:
            return self._any_object
        source = json_source(rewritten) | {ORIGIN: Origin(tool.name, tool.strict, path)}
        self._num_bytes += len(msgspec.json.encode(source))
        # Checked early, because each parameter may copy all of the tool's definitions.
        check_size(self._num_bytes, "tools")
        return self.embed(source)

    @cached_property
    def _any_object(self) -> str:
        """Any JSON object. Without the option, a model that began `\\u00e9` would get a control character."""
        source = json_source({"type": "object"})
        source["json_schema"]["x-guidance"]["json_allow_general_unicode_escapes"] = True
        return self.embed(source)

    def tool_input(self, tool: Tool, as_json: str, as_text: str = "", closer: str = "") -> str:
        """Embeds the grammar of a tool's input. The spellings are those of `InputSource`, and cannot name our rules."""
        assert tool.input_grammar
        return self.embed({INPUT: InputSource(tool.name, *tool.input_grammar, as_json, as_text, closer)})

    def marker(self, marker: str) -> str:
        token = self._special(marker)
        return literal(marker) if token is None else f"<[{token}]>"

    def contested(self, marker: str, after: str = "") -> str:
        """Returns a marker for a place where ordinary text could also spell it.

        The parser cannot tell the two apart, so the grammar treats that text as the marker too.
        """
        as_text = self._define("rule", f"{after} {literal(marker)}", "[lazy]")
        return as_text if self._special(marker) is None else either(self.marker(marker), as_text)

    def text(self, *without: str) -> str:
        """Returns a lexeme for non-empty text that contains none of the markers."""
        return self.lexeme(f"/(?s:.+)/ & ~({ANYTHING} {either(*map(literal, without))} {ANYTHING})")

    def text_then(self, text: str, marker: str, is_optional: bool = True) -> str:
        """Returns an expression for the lexeme `text`, followed by a marker that `text` cannot contain."""
        body = f"{text}{'?' * is_optional} {self.marker(marker)}"
        return self.lexeme(body) if self._special(marker) is None else self.rule(body)

    def _define(self, kind: str, body: str, options: str = "") -> str:
        return self._names.setdefault((kind, options, body), f"{kind}_{len(self._names)}")
