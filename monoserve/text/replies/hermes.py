"""The tool call format of Hermes and Qwen: <tool_call>{"name": ..., "arguments": ...}</tool_call>"""

from monoserve.text.replies.calls import CallSyntax, json_call_rule
from monoserve.text.replies.feed import Feed, Wait
from monoserve.text.replies.json_text import read_call
from monoserve.text.replies.prose_rules import spaced_signs
from monoserve.text.replies.rules import GAP, Rules
from monoserve.text.replies.spec import ReplySpec

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(CallSyntax):
    name = "hermes"
    opener = OPEN
    markers = (OPEN, CLOSE)
    signs = spaced_signs(OPEN, "[{]")

    def read_block(self, feed: Feed, spec: ReplySpec) -> Wait[None]:
        yield from feed.accept(OPEN)
        yield from feed.space()
        if (yield from read_call(feed)):
            yield from feed.close(CLOSE)

    def block_rule(self, rules: Rules, spec: ReplySpec) -> str:
        return f"{GAP} {json_call_rule(rules, spec)} {GAP} {rules.marker(CLOSE)}"
