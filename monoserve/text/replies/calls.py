"""What the ways of writing tool calls share: prose, with blocks of calls that each begin with a marker."""

import re
import secrets
from abc import ABC, abstractmethod
from typing import Any

from monoserve.core.errors import InvalidRequest
from monoserve.text.grammars.rewrite import rewrite
from monoserve.text.grammars.sources import literal
from monoserve.text.replies.feed import SPACE, Feed, Wait
from monoserve.text.replies.form import Form, Tool
from monoserve.text.replies.json_text import quote
from monoserve.text.replies.rules import GAP, Rules

BARE_NAME = re.compile(r"[^\s<>\[\]{}]*")


class CallSyntax(ABC):
    name: str
    opener: str
    other_openers: tuple[str, ...] = ()  # understood, but never asked for
    markers: tuple[str, ...]

    def call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    @abstractmethod
    def read_block(self, feed: Feed, form: Form) -> Wait[None]:
        """Takes an opener, and as much after it as belongs to calls."""

    @abstractmethod
    def block_rule(self, rules: Rules, form: Form) -> str:
        """What follows the opener."""

    def read(self, feed: Feed, form: Form) -> Wait[None]:
        """Reads the answer, unless it is constrained content. Whitespace that is still unsettled belongs to it."""
        if form.constrained and not (yield from feed.sees(self.opener)):
            return
        yield from feed.space()
        space = feed.settle()  # held, until it is known whether it only frames a call
        spoke = after_call = False
        while (yield from feed.peek()):
            if after_call and not spoke:
                space = ""  # between two runs of prose it is kept, to part their words
            if (yield from self.sees_block(feed, in_prose=spoke and not after_call)):
                calls = feed.calls
                yield from self.read_block(feed, form)
                yield from feed.space()
                rest = feed.settle()
                words = rest.rstrip(SPACE)
                feed.content(words if feed.calls > calls else space + words)
                space, spoke, after_call = rest[len(words) :], spoke or bool(words), not words
            else:
                feed.content(space)
                space = yield from feed.prose((self.opener, *self.other_openers), feed.content)
                feed.settle()
                spoke, after_call = True, False
        if not after_call:
            feed.content(space)

    def sees_block(self, feed: Feed, in_prose: bool) -> Wait[str]:
        return feed.sees(self.opener, *self.other_openers)

    def calls_rule(self, rules: Rules, form: Form) -> str:
        """One call or more, and no prose."""
        opener = rules.marker(self.opener)
        block = rules.rule(f"{self.block_rule(rules, form)} {GAP}")
        first = rules.contested(self.opener) if form.verbatim else opener
        return f"{first} {block} ({opener} {block})*" if form.parallel else f"{first} {block}"

    def prose_rule(self, rules: Rules, form: Form) -> str:
        """Free text, in which every call that is begun is enforced."""
        text = rules.text(self.opener, *self.other_openers)
        block = f"{rules.text_then(text, self.opener)} {self.block_rule(rules, form)}"
        return f"({block}){'*' if form.parallel else '?'} {text}?"


def enforced_schema(tool: Tool, form: Form) -> dict[str, Any]:
    if not tool.strict and not form.must_call:
        return {"type": "object"}
    if tool.parameters is None:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    kind = tool.parameters.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        if not tool.strict:
            return {"type": "object"}
        raise InvalidRequest(f'the parameters of the tool {tool.name!r} must have "type": "object"', "tools")
    return rewrite({**tool.parameters, "type": "object"}, "tools", tool.name, tool.strict)


def bare_name(tool: Tool) -> str:
    """The tool's name, for a syntax that does not quote it."""
    if not tool.name or not BARE_NAME.fullmatch(tool.name):
        raise InvalidRequest(f"this model cannot call {tool.name!r}: use a name without spaces or brackets", "tools")
    return tool.name


def json_call_rule(rules: Rules, form: Form, key: str = "arguments", opening: str = '"{"', closing: str = '"}"') -> str:
    """{"name": ..., key: ...} for any of the tools."""
    calls = []
    for tool in form.tools:
        words = [literal(word) for word in ('"name":', f"{quote(tool.name)},", f'"{key}":')]
        head = rules.lexeme(" ".join([opening, *(f'{word} " "?' for word in words)]))
        calls.append(f"{head} {rules.json(enforced_schema(tool, form), tool)}")
    return f"{rules.rule(' | '.join(calls))} {closing}"
