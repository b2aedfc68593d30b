"""Harmony, the reply format of gpt-oss. A reply is a list of messages, each with a header that names its channel.

| Channel    | Without a recipient               | With one |
|------------|-----------------------------------|----------|
| analysis   | Reasoning                         | A call   |
| commentary | A preamble, which the user reads  | A call   |
| final      | The answer                        | A call   |

The model stops after the answer or a call, so a grammar allows one call at most.
"""

from collections.abc import Callable

from monoserve.core.errors import StartupError
from monoserve.text.grammars.sources import Source, literal
from monoserve.text.replies.calls import is_enforced, json_arguments_rule, new_call_id
from monoserve.text.replies.harmony_header import (
    ANALYSIS,
    CALL,
    CHANNEL,
    COMMENTARY,
    CONSTRAIN,
    END,
    FINAL,
    FUNCTIONS,
    MARKERS,
    MESSAGE,
    RETURN,
    START,
)
from monoserve.text.replies.harmony_parser import HarmonyParser
from monoserve.text.replies.rules import Rules, either
from monoserve.text.replies.spec import ReplySpec, Thinking


class HarmonyFormat:
    name = "openai"
    reasons = True
    markers = frozenset(MARKERS)
    ends = (RETURN, CALL)
    never_ends = (END,)

    def __init__(self, special: Callable[[str], int | None]) -> None:
        if missing := [marker for marker in MARKERS if special(marker) is None]:
            message = f"replies cannot be parsed as Harmony, because the tokenizer has no special token {missing[0]}"
            raise StartupError(f"{message}; choose another --tool-call-parser and --reasoning-parser, or neither")
        self._markers = {token: marker for marker in MARKERS if (token := special(marker)) is not None}
        self.header_end = special(MESSAGE)

    def thinking(self, prompt_text: str, continued: str | None) -> Thinking:
        """Returns where the reply begins: `may` in a header, `open` in reasoning, and `closed` in other text."""
        if continued is None and prompt_text.endswith(f"{CHANNEL}{ANALYSIS}{MESSAGE}"):
            return "open"
        return "may" if continued is None and not prompt_text.endswith(MESSAGE) else "closed"

    def call_id(self) -> str:
        return new_call_id()

    def reader(self, spec: ReplySpec) -> HarmonyParser:
        return HarmonyParser(self._markers, spec)

    def grammar(self, spec: ReplySpec, special: Callable[[str], int | None]) -> list[Source] | None:
        """Returns llguidance's grammars, root first, or None if nothing is enforced.

        A call that must not be made is prevented, because the model would stop after it without an answer.
        """
        if not is_enforced(spec) and not spec.forbids_calls:
            return None
        rules = Rules(special)
        start, channel, message = map(rules.marker, (START, CHANNEL, MESSAGE))
        text, role = f"{rules.lexeme('/(?s:.+)/')}?", f'{start} "assistant"'
        to_next = f"{rules.marker(END)} {role}"
        # The lexer takes the longest match, so " json" and " " must be alternatives at the same place.
        to_json = rules.rule(f'(" json" | " "? {rules.marker(CONSTRAIN)} "json")? {message}')
        answer = rules.embed(spec.content) if spec.content and spec.constrained else text
        last = [] if spec.must_call else [f"{channel} {literal(FINAL)} {to_json} {answer}"]
        last += _call_rules(rules, spec, to_json)
        if spec.tools and not spec.must_call and not spec.constrained:
            earlier = f"({channel} {either(literal(ANALYSIS), literal(COMMENTARY))} {message} {text} {to_next})*"
        else:  # a preamble would join the content, and a model that is denied its way might start to reason forever
            earlier = f"({channel} {literal(ANALYSIS)} {message} {text} {to_next})?"
        messages = f"{earlier} {either(*last)}"
        if spec.thinking == "may":  # the role is missing only from a prompt without add_generation_prompt
            return rules.finish(f"({role})? {messages}")
        if spec.thinking == "open":
            return rules.finish(f"{text} {to_next} {messages}")
        if spec.must_call or (spec.constrained and spec.tools):
            calls = f"{to_next} {either(*last[not spec.must_call :])}"
            return rules.finish(calls if spec.must_call else either(answer, calls))
        return rules.finish(answer if spec.constrained else f"{text} ({to_next} {messages})?")


def _call_rules(rules: Rules, spec: ReplySpec, to_json: str) -> list[str]:
    """Returns the rules for a call with its recipient before the channel, and for one with it after."""
    if not spec.tools:
        return []
    channel = f"{rules.marker(CHANNEL)} {either(literal(COMMENTARY), literal(ANALYSIS))}"
    before, after = [], []
    for tool in spec.tools:
        recipient = literal(f" to={FUNCTIONS}{tool.name}")
        arguments = f"{to_json} {json_arguments_rule(rules, tool, spec)}"
        before.append(f"{recipient} {rules.rule(channel)} {arguments}")
        after.append(f"{recipient} {arguments}")
    return [rules.rule(" | ".join(before)), f"{channel} {rules.rule(' | '.join(after))}"]
