"""The tool call format of Gemma 4: <|tool_call>call:name{key:<|"|>text<|"|>,count:1}<tool_call|>"""

from monoserve.text.grammars.sources import literal
from monoserve.text.replies.calls import BARE_NAME, NAME_INITIAL, CallSyntax, bare_name
from monoserve.text.replies.free_text_rules import ANY_SPACE, Trigger, literal_steps, spaced_triggers
from monoserve.text.replies.gemma_rules import arguments_rule
from monoserve.text.replies.gemma_values import QUOTE, read_object
from monoserve.text.replies.rules import Rules
from monoserve.text.replies.scanner import Scanner, Wait
from monoserve.text.replies.spec import ReplySpec

OPEN, CLOSE = "<|tool_call>", "<tool_call|>"
_CALL = "call:"


class Gemma(CallSyntax):
    name = "gemma4"
    opener = OPEN
    bare_opener = _CALL  # the model may leave the marker out
    markers = (OPEN, CLOSE, QUOTE)
    ends = ("<turn|>", "<|tool_response>")
    triggers = (
        *spaced_triggers(OPEN, *literal_steps(_CALL), NAME_INITIAL),
        Trigger((ANY_SPACE, *literal_steps(_CALL), NAME_INITIAL), where=None),
    )

    def read_block(self, scanner: Scanner, spec: ReplySpec) -> Wait[None]:
        is_marked = yield from scanner.accept(OPEN)
        yield from scanner.space()
        name = (yield from scanner.collect(BARE_NAME)) if (yield from scanner.accept(_CALL)) else ""
        is_callable = name and (is_marked or any(tool.name == name for tool in spec.tools))
        if is_callable and (yield from scanner.sees("{")):
            scanner.call(name)
            yield from read_object(scanner)
            yield from scanner.close(CLOSE)

    def block_rule(self, rules: Rules, spec: ReplySpec) -> str:
        return f"{literal(_CALL)} {self.triggered_rule(rules, spec)}"

    def triggered_rule(self, rules: Rules, spec: ReplySpec) -> str:
        calls = (f"{literal(bare_name(tool))} {arguments_rule(rules, tool, spec)}" for tool in spec.tools)
        return f"{rules.rule(' | '.join(calls))} {rules.marker(CLOSE)}"
