"""Writes llguidance's Lark. Each method returns an expression for use in a rule.

The lexer is greedy and never steps back. So text that runs up to a spelt-out marker must be one lexeme with it, and a
marker that competes with other text must be lazy, which makes it win the moment it is complete.
"""

from collections.abc import Callable

import msgspec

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
        self._sources: list[Source] = []
        self._num_bytes = 0  # of the tools' schemas

    def finish(self, start: str) -> list[Source]:
        lines = [f"{name}{options}: {body}" for (_, options, body), name in self._names.items()]
        return [{"lark_grammar": "\n".join([f"start: {start}", *lines])}, *self._sources]

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def lexeme(self, body: str) -> str:
        return self._define("LEXEME", body)

    def embed(self, source: Source) -> str:
        name = f"source_{len(self._sources)}"
        self._sources.append({**source, "name": name})
        return f"@{name}"

    def json(self, rewritten: Schema, tool: Tool, *path: str) -> str:
        """For a tool's parameters, or for the one that `path` names."""
        source = json_source(rewritten) | {ORIGIN: Origin(tool.name, tool.strict, path)}
        self._num_bytes += len(msgspec.json.encode(source))
        check_size(self._num_bytes, "tools")  # at once, since each parameter may bring all the tool's definitions
        return self.embed(source)

    def marker(self, marker: str) -> str:
        token = self._special(marker)
        return literal(marker) if token is None else f"<[{token}]>"

    def contested(self, marker: str, after: str = "") -> str:
        """A marker at a place where other text could spell it. The parser cannot tell, so that counts as the marker."""
        spelt = self._define("rule", f"{after} {literal(marker)}", "[lazy]")
        return spelt if self._special(marker) is None else either(self.marker(marker), spelt)

    def text(self, *without: str) -> str:
        """A lexeme for text, not empty, that spells none of the markers."""
        return self.lexeme(f"/(?s:.+)/ & ~({ANYTHING} {either(*map(literal, without))} {ANYTHING})")

    def text_then(self, text: str, marker: str) -> str:
        """The lexeme `text` or nothing, and then a marker that it cannot spell."""
        body = f"{text}? {self.marker(marker)}"
        return self.lexeme(body) if self._special(marker) is None else self.rule(body)

    def _define(self, kind: str, body: str, options: str = "") -> str:
        return self._names.setdefault((kind, options, body), f"{kind}_{len(self._names)}")
