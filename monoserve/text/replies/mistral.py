"""The tool call formats of Mistral, all of which the parser accepts.

Older models write [TOOL_CALLS][{"name": ..., "arguments": ...}, ...]. Newer ones write [TOOL_CALLS]name[ARGS]{...} for
each call, some with [CALL_ID]id after the name.
"""

import secrets
import string

from monoserve.text.grammars.sources import literal
from monoserve.text.replies.calls import BARE_NAME, CallSyntax, bare_name, json_arguments_rule, json_call_rule
from monoserve.text.replies.free_text_rules import Trigger, between_sentences, literal_steps, spaced_triggers
from monoserve.text.replies.json_text import read_arguments, read_call
from monoserve.text.replies.rules import Rules
from monoserve.text.replies.scanner import Scanner, Wait
from monoserve.text.replies.spec import ReplySpec

CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_LENGTH = 9  # the templates refuse any other length
_ID = f"/[a-zA-Z0-9]{{{_ID_LENGTH}}}/"
_LIST_BEGINS = spaced_triggers(CALLS, r"\[")
_NAME_BEGINS = (Trigger((*literal_steps(CALLS), r"\w"), between_sentences),)
_EITHER_FORMAT = spaced_triggers(CALLS, r"[^ \t\r\n<>\[\]{}`~]*", r"[\[{]", begins_call=False)


class Mistral(CallSyntax):
    name = "mistral"
    opener = CALLS
    markers = (CALLS, CALL_ID, ARGS)

    def __init__(self, template: str) -> None:
        self._listed = ARGS not in template
        self._with_id = CALL_ID in template
        self.triggers = (_LIST_BEGINS if self._listed else _NAME_BEGINS) + _EITHER_FORMAT

    def call_id(self) -> str:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))

    def read_block(self, scanner: Scanner, spec: ReplySpec) -> Wait[None]:
        yield from scanner.accept(CALLS)
        yield from scanner.space()
        if not (yield from scanner.sees(CALLS)):
            yield from _read_list(scanner) if (yield from scanner.accept("[")) else _read_named(scanner)

    def block_rule(self, rules: Rules, spec: ReplySpec) -> str:
        if self._listed:
            id_key, quote = literal(', "id": "'), literal('"')
            call = rules.rule(json_call_rule(rules, spec, closing=f'({id_key} {_ID} {quote})? "}}"'))
            more = f'("," " "? {call})*' if spec.parallel else ""
            return f'" "? "[" {call} {more} "]"'
        call_id = f"({rules.marker(CALL_ID)} {_ID})?" if self._with_id else ""
        calls = (
            f"{literal(bare_name(tool))} {call_id} {rules.marker(ARGS)} {json_arguments_rule(rules, tool, spec)}"
            for tool in spec.tools
        )
        return rules.rule(" | ".join(calls))


def _read_list(scanner: Scanner) -> Wait[None]:
    while True:
        yield from scanner.space()
        if not (yield from read_call(scanner)):
            return
        if not (yield from scanner.close(",")):
            yield from scanner.close("]")
            return


def _read_named(scanner: Scanner) -> Wait[None]:
    name = yield from scanner.collect(BARE_NAME)
    if (yield from scanner.accept(CALL_ID)):
        yield from scanner.collect(BARE_NAME)
    marked = yield from scanner.accept(ARGS)
    if marked:
        yield from scanner.space()
    if name and (yield from scanner.sees("{", '"') if marked else scanner.sees("{")):
        scanner.call(name)
        yield from read_arguments(scanner, scanner.arguments)
        scanner.settle()
