"""The base of all tool call formats. A reply has blocks of calls, and each block begins with a marker, the opener."""

import re
import secrets
from abc import ABC, abstractmethod
from typing import Any

from monoserve.core.errors import InvalidRequest
from monoserve.text.grammars.inputs import INPUT, STRING
from monoserve.text.grammars.rewrite import rewrite
from monoserve.text.grammars.sources import literal
from monoserve.text.replies.free_text_rules import Trigger, free_text_lexemes
from monoserve.text.replies.json_text import quote
from monoserve.text.replies.rules import GAP, Rules, either
from monoserve.text.replies.scanner import Scanner, Wait
from monoserve.text.replies.spec import ReplySpec, Tool

BARE_NAME = re.compile(r"[^\s<>\[\]{}`~]*")
NAME_INITIAL = r"[^ \t\r\n<>]"  # for triggers; it matches every character that may begin a bare name
JSON_INPUT = (
    rf'/\{{[ \n]{{0,8}}"{INPUT}": ?/ {STRING} /[ \n]{{0,8}}\}}/'  # the arguments of a tool with an input grammar
)


class CallSyntax(ABC):
    name: str
    opener: str
    bare_opener = ""  # begins a call without the opener, at the start of the answer or after a call
    is_bare_after_text = False  # whether the bare opener also counts at the start of any other line
    markers: tuple[str, ...]
    ends: tuple[str, ...] = ()  # special tokens that end a reply, which some checkpoints do not list as EOS tokens
    triggers: tuple[Trigger, ...]  # text that ends free text under a grammar

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, self.bare_opener) if self.bare_opener else (self.opener,)

    def call_id(self) -> str:
        return new_call_id()

    @abstractmethod
    def read_block(self, scanner: Scanner, spec: ReplySpec) -> Wait[None]:
        """Parses an opener, and as much of the following text as belongs to calls."""

    @abstractmethod
    def block_rule(self, rules: Rules, spec: ReplySpec) -> str:
        """Returns the grammar rule for the text after the opener."""

    def calls_rule(self, rules: Rules, spec: ReplySpec) -> str:
        """Returns the grammar rule for one or more calls, without free text."""
        opener = rules.marker(self.opener)
        block = rules.rule(f"{self.block_rule(rules, spec)} {GAP}")
        first = rules.contested(self.opener) if spec.verbatim else opener
        return f"{first} {block} ({opener} {block})*" if spec.parallel else f"{first} {block}"

    def free_text_rule(self, rules: Rules, spec: ReplySpec) -> str:
        """Returns the grammar rule for free text in which every call that begins outside code is enforced."""
        text, call = self.free_text_and_call(rules, spec)
        return f"{call}{'*' if spec.parallel else '?'} {text}?"

    def free_text_and_call(self, rules: Rules, spec: ReplySpec) -> tuple[str, str]:
        """Returns a lexeme for free text, and a rule for a block of calls with the free text before it."""
        free_text, marker = free_text_lexemes(rules, *self.triggers), rules.marker(self.opener)
        calls = [f"{free_text.before_call} {self.triggered_rule(rules, spec)}"]
        if marker != literal(self.opener):  # a special token cannot be part of free text, so it needs no trigger
            calls.append(f"{free_text.before_marker}? {marker} {self.block_rule(rules, spec)}")
        return either(free_text.text, free_text.plain_lines), either(*calls)

    def triggered_rule(self, rules: Rules, spec: ReplySpec) -> str:
        """Returns the grammar rule for a block, starting at the last character of its trigger."""
        return self.block_rule(rules, spec)


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def is_enforced(spec: ReplySpec) -> bool:
    """Returns whether a grammar constrains the reply.

    The parser must then read the reply exactly as the grammar does.
    """
    return spec.must_call or spec.content is not None or any(tool.strict or tool.input_grammar for tool in spec.tools)


def enforced_schema(tool: Tool, spec: ReplySpec) -> dict[str, Any]:
    if not tool.strict and not spec.must_call:
        return {"type": "object"}
    if (parameters := tool.read_parameters()) is None:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    kind = parameters.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        if not tool.strict:
            return {"type": "object"}
        raise InvalidRequest(f'the parameters of the tool {tool.name!r} must have "type": "object"', "tools")
    return rewrite({**parameters, "type": "object"}, "tools", tool.name, tool.strict)


def json_arguments_rule(rules: Rules, tool: Tool, spec: ReplySpec) -> str:
    """Returns the grammar rule for a call's arguments as a JSON object."""
    return rules.tool_input(tool, JSON_INPUT) if tool.input_grammar else rules.json(enforced_schema(tool, spec), tool)


def bare_name(tool: Tool) -> str:
    """Returns the tool's name for a format that does not quote it, or raises if the name would be ambiguous there."""
    if not tool.name or not BARE_NAME.fullmatch(tool.name):
        raise InvalidRequest(f"this model cannot call {tool.name!r}: use a name without spaces or symbols", "tools")
    return tool.name


def json_call_rule(
    rules: Rules, spec: ReplySpec, key: str = "arguments", opening: str = '"{"', closing: str = '"}"'
) -> str:
    """Returns the grammar rule for {"name": ..., key: ...} with any of the tools."""
    calls = []
    for tool in spec.tools:
        words = [literal(word) for word in ('"name":', f"{quote(tool.name)},", f'"{key}":')]
        head = rules.lexeme(" ".join([opening, *(f'{word} " "?' for word in words)]))
        calls.append(f"{head} {json_arguments_rule(rules, tool, spec)}")
    return f"{rules.rule(' | '.join(calls))} {closing}"
