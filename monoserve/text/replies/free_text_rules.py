"""Builds lexemes for free text in which a marker counts only outside Markdown code.

The lexemes are derived from the parser's own `Markdown` class, so the grammar and the parser agree on where code is.
"""

import re
from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from monoserve.text.grammars.matchers import MARKER_INITIALS
from monoserve.text.replies.automaton import Lexemes, lexemes
from monoserve.text.replies.markdown import Markdown, kind_of
from monoserve.text.replies.rules import Rules

ANY_SPACE = r"[ \t\r\n]*"
_IS_LITERAL = re.compile(r"\\?\S").fullmatch


def outside_code(markdown: Markdown) -> bool:
    return not markdown.in_code


def between_sentences(markdown: Markdown) -> bool:
    return not markdown.in_code and not markdown.in_sentence


def at_line_start(markdown: Markdown) -> bool:
    return markdown.begins_line and not markdown.in_code


def literal_steps(marker: str) -> tuple[str, ...]:
    """Returns the steps of a `Trigger` that match the marker."""
    return tuple(map(re.escape, marker))


@dataclass(frozen=True)
class Trigger:
    """Text that free text cannot contain. Triggers must cover all that the parser reads as a call, or a call could go
    unenforced.

    The lexer stays in free text for as long as it can, and leaves at a trigger's last character. If the trigger begins
    a call, that character must be the first of the call's rule.
    """

    steps: tuple[str, ...]  # each a regex for one character, or for any number of them if it ends with `]*`
    where: Callable[[Markdown], bool] | None = outside_code  # None for the start of the text only
    begins_call: bool = True


def spaced_triggers(opener: str, *steps: str, begins_call: bool = True) -> tuple[Trigger, Trigger]:
    """Returns triggers for the opener, any whitespace, and the steps.

    Mid-sentence, the whitespace must begin with a line break.
    """
    return (
        Trigger((*literal_steps(opener), ANY_SPACE, *steps), between_sentences, begins_call),
        Trigger((*literal_steps(f"{opener}\n"), ANY_SPACE, *steps), outside_code, begins_call),
    )


class FreeTextLexemes(NamedTuple):
    text: str  # any non-empty free text
    before_marker: str  # free text that ends where the first trigger would count
    before_call: str  # free text that ends with all but the last character of a trigger that begins a call
    plain_lines: str  # some of `text`; as an alternative to another lexeme, it makes that one's masks faster


class _State(NamedTuple):
    markdown: Markdown
    matches: frozenset[tuple[int, int]]  # a trigger's index, and how many of its steps the end of the text matches


def free_text_lexemes(rules: Rules, *triggers: Trigger, has_fences: bool = True) -> FreeTextLexemes:
    derived = _derive(triggers, has_fences)
    rules.include(derived.definitions)
    text, before_marker, *before_call = derived.results
    return FreeTextLexemes(text, before_marker, "".join(before_call), _plain_lines(rules, triggers))


def _plain_lines(rules: Rules, triggers: tuple[Trigger, ...]) -> str:
    """Returns a lexeme for whole lines that have none of the triggers' markers, not even in code.

    Its shape, unlike that of the exact lexemes, shows llguidance that every token in PLAIN_TOKENS is allowed, so that a
    mask need not try them one by one.
    """
    at_start = "".join(trigger.steps[1] for trigger in triggers if trigger.where is None)
    markers = {"".join(takewhile(_IS_LITERAL, trigger.steps)) for trigger in triggers if trigger.where}
    assert all(re.match(f"\\\\?[{MARKER_INITIALS}]", marker) for marker in markers)
    found = "|".join(sorted(markers)).replace("/", r"\/")
    word = rf"(/[{MARKER_INITIALS}][^ \n]*/ & ~/.*({found}).*/) /[ \n]/"
    first = rf"/{ANY_SPACE}[^ \t\r\n{MARKER_INITIALS}{at_start}]/"
    return rules.lexeme(f'{first} (/[^{MARKER_INITIALS}]/ | {word})* "\\n"')


@cache
def _derive(triggers: tuple[Trigger, ...], has_fences: bool) -> Lexemes:
    patterns = sorted({step for trigger in triggers for step in trigger.steps})

    def counts(trigger: Trigger, markdown: Markdown) -> bool:
        # A query ends the current run of backticks, hence the copy.
        return trigger.where is not None and trigger.where(copy(markdown))

    @cache
    def beginning(markdown: Markdown) -> frozenset[tuple[int, int]]:
        return frozenset((index, 0) for index, trigger in enumerate(triggers) if counts(trigger, markdown))

    @cache
    def advance(matches: frozenset[tuple[int, int]], character: str) -> frozenset[tuple[int, int]] | None:
        advanced = frozenset(
            (index, at if pattern.endswith("]*") else at + 1)
            for index, done in matches
            for at, pattern in _next_steps(triggers[index], done)
            if re.fullmatch(pattern, character)
        )
        return None if any(done == len(triggers[index].steps) for index, done in advanced) else advanced

    def step(state: _State, character: str) -> _State | None:
        if (matches := advance(state.matches | beginning(state.markdown), character)) is None:
            return None
        markdown = Markdown(**vars(state.markdown))
        markdown.add(character)
        return _State(markdown, matches)

    def kind(character: str) -> Hashable:
        return kind_of(character), *(bool(re.fullmatch(pattern, character)) for pattern in patterns)

    def awaits_call(state: _State) -> bool:
        begun = ((triggers[index], done) for index, done in state.matches if triggers[index].begins_call)
        return any(_next_steps(trigger, done)[-1][0] == len(trigger.steps) - 1 for trigger, done in begun)

    start = _State(
        Markdown(has_fences), frozenset((index, 0) for index, trigger in enumerate(triggers) if trigger.where is None)
    )
    accepts: list[Callable[[_State], bool]] = [lambda _: True, lambda state: counts(triggers[0], state.markdown)]
    accepts += [awaits_call] * any(trigger.begins_call for trigger in triggers)
    return lexemes("ANSWER_" if has_fences else "THOUGHT_", start, step, kind, accepts)


def _next_steps(trigger: Trigger, done: int) -> list[tuple[int, str]]:
    """Returns the steps that may match the next character.

    There can be several, because a repeated step may be skipped.
    """
    last = next(at for at in range(done, len(trigger.steps)) if not trigger.steps[at].endswith("]*"))
    return list(enumerate(trigger.steps))[done : last + 1]
