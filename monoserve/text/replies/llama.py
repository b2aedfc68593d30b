"""The tool call format of Llama 3: {"name": ..., "parameters": ...}, optionally after <|python_tag|>.

Several calls are separated by `;`. Without the tag, a call is an object that begins the answer or follows a call, and
that names one of the request's tools. If the content is constrained, it may be just such an object, so only the tag
marks a call.
"""

from monoserve.text.grammars.sources import literal
from monoserve.text.replies.calls import CallSyntax, json_call_rule
from monoserve.text.replies.free_text_rules import ANY_SPACE, Trigger, spaced_triggers
from monoserve.text.replies.json_text import quote, read_call
from monoserve.text.replies.rules import ANYTHING, GAP, SPACES, Rules, either
from monoserve.text.replies.scanner import Scanner, Wait
from monoserve.text.replies.spec import ReplySpec

TAG = "<|python_tag|>"
_TYPE = literal('"type": "function", ')


class Llama(CallSyntax):
    name = "llama3_json"
    opener = TAG
    bare_opener = "{"
    markers = (TAG,)
    triggers = (*spaced_triggers(TAG, "[{]"), Trigger((ANY_SPACE, "[{]"), where=None, begins_call=False))

    def read_block(self, scanner: Scanner, spec: ReplySpec) -> Wait[None]:
        yield from scanner.accept(TAG)
        yield from scanner.space()
        if (yield from read_call(scanner, {quote(tool.name) for tool in spec.tools})):
            yield from scanner.close(";")

    def block_rule(self, rules: Rules, spec: ReplySpec) -> str:
        # The gap is part of the call's first lexeme; otherwise the greedy lexer would match it as the start of free
        # text.
        call = rules.rule(json_call_rule(rules, spec, "parameters", opening=f'{GAP} "{{" {GAP} {_TYPE}?'))
        return f'{call} (";" {call})*' if spec.parallel else call

    def calls_rule(self, rules: Rules, spec: ReplySpec) -> str:
        tag = rules.contested(TAG) if spec.verbatim else rules.marker(TAG)
        return f"{tag}{'' if spec.constrained else '?'} {self.block_rule(rules, spec)}"

    def free_text_rule(self, rules: Rules, spec: ReplySpec) -> str:
        names = either(*(literal(quote(tool.name)) for tool in spec.tools))
        key = literal('"name"')
        call = f'{SPACES} "{{" {ANYTHING} {key} {SPACES} ":" {SPACES} {names} {ANYTHING}'
        other_object = rules.lexeme(f'{rules.text(TAG)} & ({SPACES} "{{" {ANYTHING}) & ~({call})')
        text, tagged = self.free_text_and_call(rules, spec)
        return either(f"{text}?", other_object, tagged, self.block_rule(rules, spec))
