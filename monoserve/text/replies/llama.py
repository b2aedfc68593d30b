"""The calls of Llama 3: {"name": ..., "parameters": ...}, perhaps after <|python_tag|>, and several parted by `;`.

Without the tag, a call is an object that begins the answer or follows a call, and that names a tool of the request.
Beside constrained content, which may be just such an object, only the tag makes a call.
"""

from monoserve.text.grammars.sources import literal
from monoserve.text.replies.calls import CallSyntax, json_call_rule
from monoserve.text.replies.feed import Feed, Wait
from monoserve.text.replies.form import Form
from monoserve.text.replies.json_text import quote, read_call
from monoserve.text.replies.prose_rules import ANY_SPACE, Sign, spaced_signs
from monoserve.text.replies.rules import ANYTHING, GAP, SPACES, Rules, either

TAG = "<|python_tag|>"
_TYPE = literal('"type": "function", ')


class Llama(CallSyntax):
    name = "llama3_json"
    opener = TAG
    bare_opener = "{"
    markers = (TAG,)
    signs = (*spaced_signs(TAG, "[{]"), Sign((ANY_SPACE, "[{]"), where=None, begins_call=False))

    def read_block(self, feed: Feed, form: Form) -> Wait[None]:
        yield from feed.accept(TAG)
        yield from feed.space()
        if (yield from read_call(feed, {quote(tool.name) for tool in form.tools})):
            yield from feed.close(";")

    def block_rule(self, rules: Rules, form: Form) -> str:
        # The gap is in the call's first lexeme, or free text that begins with whitespace would outrun it.
        call = rules.rule(json_call_rule(rules, form, "parameters", opening=f'{GAP} "{{" {GAP} {_TYPE}?'))
        return f'{call} (";" {call})*' if form.parallel else call

    def calls_rule(self, rules: Rules, form: Form) -> str:
        tag = rules.contested(TAG) if form.verbatim else rules.marker(TAG)
        return f"{tag}{'' if form.constrained else '?'} {self.block_rule(rules, form)}"

    def prose_rule(self, rules: Rules, form: Form) -> str:
        names = either(*(literal(quote(tool.name)) for tool in form.tools))
        key = literal('"name"')
        call = f'{SPACES} "{{" {ANYTHING} {key} {SPACES} ":" {SPACES} {names} {ANYTHING}'
        other_object = rules.lexeme(f'{rules.text(TAG)} & ({SPACES} "{{" {ANYTHING}) & ~({call})')
        text, tagged = self.prose_and_call(rules, form)
        return either(f"{text}?", other_object, tagged, self.block_rule(rules, form))
