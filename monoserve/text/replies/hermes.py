"""The tool call format of Hermes and Qwen: <tool_call>{"name": ..., "arguments": ...}</tool_call>"""

from monoserve.text.replies.calls import CallSyntax, json_call_rule
from monoserve.text.replies.free_text_rules import spaced_triggers
from monoserve.text.replies.json_text import read_call
from monoserve.text.replies.rules import GAP, Rules
from monoserve.text.replies.scanner import Scanner, Wait
from monoserve.text.replies.spec import ReplySpec

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(CallSyntax):
    name = "hermes"
    opener = OPEN
    markers = (OPEN, CLOSE)
    triggers = spaced_triggers(OPEN, "[{]")

    def read_block(self, scanner: Scanner, spec: ReplySpec) -> Wait[None]:
        yield from scanner.accept(OPEN)
        yield from scanner.space()
        if (yield from read_call(scanner)):
            yield from scanner.close(CLOSE)

    def block_rule(self, rules: Rules, spec: ReplySpec) -> str:
        return f"{GAP} {json_call_rule(rules, spec)} {GAP} {rules.marker(CLOSE)}"
