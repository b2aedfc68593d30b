"""Parses free text that contains tool calls. The text around an opener decides whether it begins a call.

| The opener stands                      | It begins a call                                                     |
|----------------------------------------|----------------------------------------------------------------------|
| At the start of a line or a sentence   | As soon as the syntax has a name and the start of the arguments      |
| Inside a sentence, before a line break | The same                                                             |
| Inside a sentence, after a colon       | If the call is whole and names a listed tool                         |
| Elsewhere in a sentence, or in quotes  | If that holds and the call ends the line                             |
| In code                                | If that holds and the reply ends there, so the code never closes     |

Only the first two kinds can be streamed. A grammar cannot look ahead, so under one there are only those. It knows no
more than `Markdown` does, so a line break after the opener outweighs quotes, and an indent makes no code.
"""

import re
import unicodedata

from monoserve.text.replies.calls import CallSyntax, is_enforced
from monoserve.text.replies.json_text import is_json_object
from monoserve.text.replies.markdown import QUOTES, Indentation, Markdown
from monoserve.text.replies.parts import Arguments, Call, Part, join_parts
from monoserve.text.replies.scanner import SPACE, Scanner, Sink, Wait
from monoserve.text.replies.spec import ReplySpec

_BLANKS = re.compile(r"[ \t\r]*")
_MAX_UNTRACKED = 1024  # pieces; tracking a long reply at once would hold up the event loop
_QUOTE_CATEGORIES = ("Ps", "Pi", "Pf")  # opening brackets, and quotation marks, which languages use either way round


class FreeText:
    """Passes free text to a sink, holding whitespace back until it is known not to be padding around a call."""

    def __init__(self, sink: Sink, has_fences: bool = True) -> None:
        self._markdown = Markdown(has_fences)
        self._indentation = Indentation()
        self._untracked: list[
            str
        ] = []  # text that those two have not seen, since only a marker makes their state matter
        self._sink = sink
        self._last = ""  # the last non-whitespace character since the start or the last call
        self._space: list[str] = []
        self._has_text = self._is_after_call = False

    @property
    def markdown(self) -> Markdown:
        self._track()
        return self._markdown

    @property
    def is_fresh(self) -> bool:
        """Whether only whitespace has come since the start, or since a call."""
        return self._is_after_call or not self._has_text

    @property
    def in_code(self) -> bool:
        return self.markdown.in_code or self._indentation.in_code  # the first brings the second up to date

    @property
    def is_after_quote(self) -> bool:
        last = "" if self._space else self._last
        return bool(last) and (last in QUOTES or unicodedata.category(last) in _QUOTE_CATEGORIES)

    @property
    def is_after_colon(self) -> bool:
        return self._last == ":"

    def add(self, text: str) -> None:
        self._untracked.append(text)
        if len(self._untracked) > _MAX_UNTRACKED:
            self._track()
        if text and text[-1] not in SPACE and not self._space and not self._is_after_call:  # most tokens
            self._has_text, self._last = True, text[-1]
            self._sink(text)
        else:
            self._emit(text)

    def add_quoted(self, text: str) -> None:
        """Adds a call that is only quoted as an example. Backticks in its arguments neither begin nor end code."""
        self._untracked.append(text[:1])
        self._emit(text)

    def note_call(self) -> None:
        """Resets the Markdown state, because the text after a call starts afresh."""
        self._markdown, self._indentation, self._untracked, self._last = Markdown(), Indentation(), [], ""
        self._space, self._is_after_call = [], True

    def finish(self) -> None:
        if not self._is_after_call:
            self._sink("".join(self._space))

    def _track(self) -> None:
        if self._untracked:
            text, self._untracked = "".join(self._untracked), []
            self._markdown.add(text)
            self._indentation.add(text)

    def _emit(self, text: str) -> None:
        if words := text.rstrip(SPACE):
            said = "".join(self._space) + words
            # Between two runs of free text, the whitespace after a call is kept to separate their words.
            self._sink(said.lstrip(SPACE) if self._is_after_call and not self._has_text else said)
            self._space, self._has_text, self._is_after_call = [], True, False
            self._last = words[-1]
        if len(words) < len(text):
            self._space.append(text[len(words) :])


def read_answer(scanner: Scanner, syntax: CallSyntax, spec: ReplySpec) -> Wait[None]:
    """Parses the answer, unless it is constrained content. Whitespace that is still unsettled is part of the answer."""
    if spec.constrained and not (yield from scanner.sees(syntax.opener)):
        return
    free_text = FreeText(scanner.content)
    free_text.add(scanner.settle())
    while marker := (yield from scanner.until(syntax.openers, free_text.add)):
        scanner.settle()
        may_call = (
            marker == syntax.opener
            or free_text.is_fresh
            or (syntax.is_bare_after_text and free_text.markdown.begins_line)
        )
        is_ambiguous = (
            free_text.markdown.in_code if is_enforced(spec) else free_text.in_code or free_text.is_after_quote
        )
        is_ambiguous = is_ambiguous or (free_text.markdown.in_sentence and not (yield from scanner.sees(f"{marker}\n")))
        if not may_call or (is_ambiguous and is_enforced(spec)):
            scanner.take(len(marker))
        elif is_ambiguous:
            yield from _read_ambiguous(scanner, syntax, spec, free_text, marker)
        else:
            calls, mark = scanner.calls, scanner.mark()
            yield from syntax.read_block(scanner, spec)
            if scanner.calls > calls:
                free_text.note_call()
            elif scanner.can_look_ahead:  # a real opener may be among what was taken
                scanner.rewind(mark)
                scanner.take(len(marker))
        free_text.add(scanner.settle())
    free_text.finish()
    scanner.settle()


def try_calls(scanner: Scanner, syntax: CallSyntax, spec: ReplySpec) -> Wait[list[Part]]:
    """Takes the complete calls of listed tools that come next, and returns their parts without emitting them."""
    calls: list[Part] = []
    while scanner.can_look_ahead:
        mark, parts = scanner.mark(), list[Part]()
        yield from scanner.space()
        if (yield from scanner.sees(*syntax.openers)):
            parts = join_parts((yield from scanner.dry_run(syntax.read_block(scanner, spec))))
        if not _are_whole(parts, spec):
            scanner.rewind(mark)
            break
        calls += parts
    return calls


def _are_whole(parts: list[Part], spec: ReplySpec) -> bool:
    names = [part.name for part in parts if isinstance(part, Call)]
    arguments = [part.text for part in parts if isinstance(part, Arguments)]
    return (
        0 < len(parts) == 2 * len(names) == 2 * len(arguments)
        and all(any(tool.name == name for tool in spec.tools) for name in names)
        and all(map(is_json_object, arguments))
    )


def _read_ambiguous(
    scanner: Scanner, syntax: CallSyntax, spec: ReplySpec, free_text: FreeText, marker: str
) -> Wait[None]:
    """Parses from an opener that is mid-sentence or in code, and so may be only an example."""
    if not (calls := (yield from try_calls(scanner, syntax, spec))):
        scanner.take(len(marker))
    elif (yield from _is_real_call(scanner, free_text)):
        scanner.settle()
        scanner.emit(*calls)
        free_text.note_call()
    else:
        free_text.add_quoted(scanner.settle())


def _is_real_call(scanner: Scanner, free_text: FreeText) -> Wait[bool]:
    """Returns whether the complete calls that were just taken are real calls, and not an example."""
    if free_text.in_code:
        return (yield from scanner.ends_here())
    return free_text.is_after_colon or (yield from _ends_line(scanner))


def _ends_line(scanner: Scanner) -> Wait[bool]:
    mark = scanner.mark()
    yield from scanner.collect(_BLANKS)
    following = yield from scanner.peek()
    scanner.rewind(mark)
    return following == "\n" or (not following and not scanner.is_cut)
