"""Finds where a value ends in the XML tool call format. Values are not escaped, so they may contain its tags.

A value ends at `</parameter>`, with a line break before or after it, and then one of these:

- `<parameter=KEY>`. If the value has a `<parameter=` of its own open, the key must be a listed one that the call lacks;
- `</function>` and `</tool_call>`, followed by the end of the reply or by another call.

Neither counts inside an example, which runs from a `<function=NAME>` with a parameter to its own `</function>`.

Some other places may be the end: those tags inside an example that is never closed, the end of a call that text
follows, and an end with a tag missing. From the first such place on, the text is held back. It belongs to the value if
a sure end follows, and otherwise the reader goes back to the likeliest of those places.

Under a grammar, and in a dry run, there is no backtracking: the first end with all its tags is the end. A grammar
also requires the line break after `</parameter>`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from monoserve.text.grammars.sources import literal
from monoserve.text.replies.calls import BARE_NAME, is_enforced
from monoserve.text.replies.hermes import CLOSE, OPEN
from monoserve.text.replies.rules import ANYTHING, SPACES, Rules, either
from monoserve.text.replies.scanner import Scanner, Sink, Wait
from monoserve.text.replies.schemas import KeyStatus
from monoserve.text.replies.spec import ReplySpec

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
KEY = re.compile(r"[^<>\n]*")
_MARKERS = (FUNCTION, PARAMETER, END_PARAMETER, *(f"\n{tag}" for tag in (PARAMETER, END_PARAMETER, END_FUNCTION)))
_LINE_BREAK = rf'/[ \t\r]*/ "\n" {SPACES}'


class _Fit(IntEnum):
    """How likely a place is to be the value's end."""

    NONE = 0
    TAG_MISSING = 1
    IN_EXAMPLE = 2
    BEFORE_TEXT = 3
    LAST_WITH_TAG_MISSING = 4  # nothing but another call follows, so there is no reason to read on
    SURE = 5


@dataclass(frozen=True)
class _End:
    mark: int
    fit: _Fit
    key: str | None = None  # of the parameter that follows


class ValueReader:
    """Reads one value, from just after its opening tag."""

    def __init__(
        self, scanner: Scanner, spec: ReplySpec, key_status: Callable[[str], KeyStatus], is_free_text: bool
    ) -> None:
        """`key_status` rates how a key would fit the call. `is_free_text` is True if the value may be any string."""
        self._scanner = scanner
        self._spec = spec
        self._key_status = key_status
        self._is_free_text = is_free_text
        self._is_enforced = is_enforced(spec)
        self._is_exact = self._is_enforced or scanner.is_dry_run
        self._is_inline = False  # whether the value began on its tag's line; it then needs no line breaks to end
        self._start = 0  # the position of the value's first character
        self._in_example = False
        self._in_parameter = False  # whether the value itself has an open `<parameter=`
        self._best: _End | None = None
        self._held_from = 0  # the mark from which text is held back, once there is a `_best`
        self._judged = -1  # the position of a tag that has been judged together with the tag before it

    def read(self, sink: Sink) -> Wait[bool]:
        """Passes the value to `sink`, takes its closing tag, and returns whether the value ended before the
        reply did.
        """
        scanner = self._scanner
        self._is_inline = not (yield from scanner.accept("\n"))
        self._start = scanner.position
        end = yield from self._find_end(lambda piece: None if self._best else sink(piece))
        if end:
            scanner.rewind(end.mark)
        if self._best:
            sink(scanner.since(self._held_from))
        yield from scanner.accept("\n")
        yield from scanner.accept(END_PARAMETER)
        return end is not None

    def _find_end(self, sink: Sink) -> Wait[_End | None]:
        scanner = self._scanner
        while marker := (yield from scanner.until(_MARKERS, sink)):
            mark = scanner.mark()
            if marker == FUNCTION:
                if (yield from self._look_at_function()):
                    return self._best
            elif marker != PARAMETER and (end := self._choose((yield from self._look_at_tags(mark)))):
                return end
            scanner.rewind(mark)
            if marker.endswith((PARAMETER, END_PARAMETER)):
                self._in_parameter = marker.endswith(PARAMETER)
            sink(scanner.take(len(marker)))
        # In a truncated reply, the certain end may simply not have come yet.
        return self._best if self._best and (self._best.fit == _Fit.BEFORE_TEXT or not scanner.is_cut) else None

    def _choose(self, end: _End) -> _End | None:
        """Returns the value's end if it is now certain, and otherwise records the likeliest end so far."""
        best = self._best
        unclosed_before = best.key if best and best.fit == _Fit.TAG_MISSING and end.key is None else None
        if end.fit == _Fit.SURE:
            # A missing closing tag is likelier than a missing required parameter.
            return best if unclosed_before and self._key_status(unclosed_before) == KeyStatus.REQUIRED else end
        if end.fit == _Fit.NONE or self._is_exact:
            return None
        if end.fit == _Fit.LAST_WITH_TAG_MISSING:
            return best if unclosed_before or (best and best.fit == _Fit.BEFORE_TEXT) else end
        if not self._scanner.can_look_ahead:
            return best or end
        if not best:
            self._held_from = end.mark
        if not best or end.fit > best.fit or end.fit == _Fit.BEFORE_TEXT:
            self._best = end
        return None

    def _look_at_function(self) -> Wait[bool]:
        """Records the start of an example.

        Returns True if the tag instead begins the next call, after this call's end.
        """
        scanner, best = self._scanner, self._best
        name = yield from read_function_name(scanner)
        if best and best.key is None and best.fit != _Fit.IN_EXAMPLE and self._is_listed(name):
            return not self._in_example
        if name and "\n" in (yield from scanner.space()):
            self._judged = scanner.position  # a `</function>` here closes this function
            self._in_example = self._in_example or bool((yield from scanner.sees(PARAMETER)))
        return False

    def _look_at_tags(self, mark: int) -> Wait[_End]:
        scanner = self._scanner
        begins_line = scanner.position == self._start
        begins_line = bool((yield from scanner.accept("\n"))) or begins_line
        is_closed = bool((yield from scanner.accept(END_PARAMETER)))
        if not is_closed and scanner.position == self._judged:
            return _End(mark, _Fit.NONE)
        is_spaced = "\n" in (yield from scanner.space()) or self._is_inline or not is_closed
        is_set_off = is_spaced or (begins_line and not self._is_enforced)
        self._judged = scanner.position
        if (key := (yield from read_key(scanner))) is not None:
            return _End(mark, self._fit_before_key(key, is_closed, is_set_off), key)
        if is_closed and not (yield from scanner.peek()):
            return _End(mark, _Fit.SURE if self._is_exact else _Fit.LAST_WITH_TAG_MISSING)
        return _End(mark, (yield from self._fit_at_end_of_call(is_closed, is_spaced, is_set_off)))

    def _fit_before_key(self, key: str, is_closed: bool, is_set_off: bool) -> _Fit:
        is_well_formed = is_closed and is_set_off
        if self._is_enforced:
            return _Fit.SURE if is_well_formed and not self._in_example else _Fit.NONE
        if not self._is_free_text and not self._is_inline and is_set_off:
            return _Fit.SURE  # these tags have a line break, which no JSON string has
        # Models invent and repeat keys. Left inside the previous value, such a key would pass the client's validation.
        takes_any_key = is_well_formed and not self._in_parameter
        if self._is_free_text and not takes_any_key and self._key_status(key) < KeyStatus.LISTED:
            return _Fit.NONE
        if self._in_example:
            return _Fit.IN_EXAMPLE if is_well_formed else _Fit.NONE
        return _Fit.SURE if is_well_formed else _Fit.TAG_MISSING

    def _fit_at_end_of_call(self, is_closed: bool, is_spaced: bool, is_set_off: bool) -> Wait[_Fit]:
        scanner = self._scanner
        ends_function = bool((yield from scanner.accept(END_FUNCTION)))
        gap = yield from scanner.space()
        ends_call = bool((yield from scanner.accept(CLOSE)))
        is_well_formed = is_closed and ends_function and (is_spaced or (is_set_off and ends_call))
        is_whole = is_well_formed and (ends_call or not (yield from scanner.peek()))
        if self._in_example:
            self._in_example = not is_well_formed
            return _Fit.IN_EXAMPLE if is_whole else _Fit.NONE
        if is_whole and (self._is_exact or not (self._is_free_text or self._is_inline)):
            return _Fit.SURE
        if self._is_exact or not (ends_function or ends_call):
            return _Fit.NONE
        gap = (yield from scanner.space()) if ends_call else gap
        is_last = not (yield from scanner.peek())
        if not is_last and (is_whole or (is_spaced and ("\n" in gap or self._is_inline))):
            yield from scanner.accept(OPEN)
            yield from scanner.space()
            is_last = self._is_listed((yield from read_function_name(scanner)))
        elif scanner.is_cut and not is_closed:
            return _Fit.NONE
        if is_whole:
            return _Fit.SURE if is_last else _Fit.BEFORE_TEXT
        has_two_tags = is_closed + ends_function + ends_call > 1
        if is_last and (has_two_tags or not (yield from scanner.peek())):
            return _Fit.LAST_WITH_TAG_MISSING
        return _Fit.TAG_MISSING if has_two_tags and is_spaced else _Fit.NONE

    def _is_listed(self, name: str) -> bool:
        return any(tool.name == name for tool in self._spec.tools)


def read_function_name(scanner: Scanner) -> Wait[str]:
    """Takes the `<function=NAME>` that comes next, and returns the name, or ""."""
    name = (yield from scanner.collect(BARE_NAME)) if (yield from scanner.accept(FUNCTION)) else ""
    return name if name and (yield from scanner.accept(">")) else ""


def read_key(scanner: Scanner) -> Wait[str | None]:
    """Takes the `<parameter=KEY>` that comes next, and returns the key. Otherwise takes nothing, and returns None."""
    mark = scanner.mark()
    if (yield from scanner.accept(PARAMETER)):
        key = yield from scanner.collect(KEY)
        if (yield from scanner.accept(">")):
            return key
    scanner.rewind(mark)
    return None


def text_before_parameter(rules: Rules) -> str:
    """Returns a lexeme for any value with its closing tag, and the `<parameter=` after it."""
    return rules.lexeme(f"{_value(rules)} {_then(PARAMETER)}")


def text_before_end(rules: Rules) -> str:
    """Returns a rule for any value, with the three tags that close the call."""
    rest = f"{_value(rules)} {_then(END_FUNCTION)} {SPACES}"
    as_text = rules.lexeme(f"{rest} {literal(CLOSE)}")
    is_special = rules.marker(CLOSE) != literal(CLOSE)
    return either(as_text, f"{rules.lexeme(rest)} {rules.marker(CLOSE)}") if is_special else as_text


def _value(rules: Rules) -> str:
    """Returns a lexeme for text in which `ValueReader` finds no end."""
    head = rf'{literal(FUNCTION)} /[^\s\x1c-\x1f<>\[\]{{}}`~]+/ ">" {_LINE_BREAK} {literal(PARAMETER)}'
    example = f"{head} {_without(_then(END_FUNCTION))} {_then(END_FUNCTION)}"
    plain = rules.lexeme(_without(head, _then(PARAMETER), f"{_then(END_FUNCTION)} {SPACES} {literal(CLOSE)}"))
    return rules.lexeme(f"({plain} {example})* {plain}")


def _then(tag: str) -> str:
    return f"{literal(END_PARAMETER)} {_LINE_BREAK} {literal(tag)}"


def _without(*patterns: str) -> str:
    return f"({ANYTHING} & ~({ANYTHING} {either(*patterns)} {ANYTHING}))"
