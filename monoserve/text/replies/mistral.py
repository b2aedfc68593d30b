"""The tool call formats of Mistral, all of which the parser accepts.

Older models write [TOOL_CALLS][{"name": ..., "arguments": ...}, ...]. Newer ones write [TOOL_CALLS]name[ARGS]{...} for
each call, some with [CALL_ID]id after the name.
"""

import secrets
import string

from monoserve.text.grammars.sources import literal
from monoserve.text.replies.calls import BARE_NAME, CallSyntax, bare_name, enforced_schema, json_call_rule
from monoserve.text.replies.feed import Feed, Wait
from monoserve.text.replies.json_text import read_arguments, read_call
from monoserve.text.replies.prose_rules import Sign, between_sentences, spaced_signs, spelt
from monoserve.text.replies.rules import Rules
from monoserve.text.replies.spec import ReplySpec

CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_LENGTH = 9  # the templates refuse any other length
_ID = f"/[a-zA-Z0-9]{{{_ID_LENGTH}}}/"
_LIST_BEGINS = spaced_signs(CALLS, r"\[")
_NAME_BEGINS = (Sign((*spelt(CALLS), r"\w"), between_sentences),)
_EITHER_FORM = spaced_signs(CALLS, r"[^ \t\r\n<>\[\]{}`~]*", r"[\[{]", begins_call=False)


class Mistral(CallSyntax):
    name = "mistral"
    opener = CALLS
    markers = (CALLS, CALL_ID, ARGS)

    def __init__(self, template: str) -> None:
        self._listed = ARGS not in template
        self._with_id = CALL_ID in template
        self.signs = (_LIST_BEGINS if self._listed else _NAME_BEGINS) + _EITHER_FORM

    def call_id(self) -> str:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))

    def read_block(self, feed: Feed, spec: ReplySpec) -> Wait[None]:
        yield from feed.accept(CALLS)
        yield from feed.space()
        if not (yield from feed.sees(CALLS)):
            yield from _read_list(feed) if (yield from feed.accept("[")) else _read_named(feed)

    def block_rule(self, rules: Rules, spec: ReplySpec) -> str:
        if self._listed:
            id_key, quote = literal(', "id": "'), literal('"')
            call = rules.rule(json_call_rule(rules, spec, closing=f'({id_key} {_ID} {quote})? "}}"'))
            more = f'("," " "? {call})*' if spec.parallel else ""
            return f'" "? "[" {call} {more} "]"'
        call_id = f"({rules.marker(CALL_ID)} {_ID})?" if self._with_id else ""
        calls = (
            f"{literal(bare_name(tool))} {call_id} {rules.marker(ARGS)} {rules.json(enforced_schema(tool, spec), tool)}"
            for tool in spec.tools
        )
        return rules.rule(" | ".join(calls))


def _read_list(feed: Feed) -> Wait[None]:
    while True:
        yield from feed.space()
        if not (yield from read_call(feed)):
            return
        if not (yield from feed.close(",")):
            yield from feed.close("]")
            return


def _read_named(feed: Feed) -> Wait[None]:
    name = yield from feed.collect(BARE_NAME)
    if (yield from feed.accept(CALL_ID)):
        yield from feed.collect(BARE_NAME)
    marked = yield from feed.accept(ARGS)
    if marked:
        yield from feed.space()
    if name and (yield from feed.sees("{", '"') if marked else feed.sees("{")):
        feed.call(name)
        yield from read_arguments(feed, feed.arguments)
        feed.settle()
