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
from monoserve.text.replies.feed import SPACE, Feed, Sink, Wait
from monoserve.text.replies.json_text import is_json_object
from monoserve.text.replies.markdown import QUOTES, Indentation, Markdown
from monoserve.text.replies.parts import Arguments, Call, Part, join_parts
from monoserve.text.replies.spec import ReplySpec

_BLANKS = re.compile(r"[ \t\r]*")
_QUOTE_CATEGORIES = ("Ps", "Pi", "Pf")  # opening brackets, and quotation marks, which languages use either way round


class Prose:
    """Passes free text to a sink, holding whitespace back until it is known not to be padding around a call."""

    def __init__(self, sink: Sink, has_fences: bool = True) -> None:
        self.markdown = Markdown(has_fences)
        self._indentation = Indentation()
        self._sink = sink
        self._last = ""  # the last non-whitespace character since the start or the last call
        self._space: list[str] = []
        self._has_spoken = self._is_after_call = False

    @property
    def is_fresh(self) -> bool:
        """Whether only whitespace has come since the start, or since a call."""
        return self._is_after_call or not self._has_spoken

    @property
    def in_code(self) -> bool:
        return self.markdown.in_code or self._indentation.in_code

    @property
    def is_after_quote(self) -> bool:
        last = "" if self._space else self._last
        return bool(last) and (last in QUOTES or unicodedata.category(last) in _QUOTE_CATEGORIES)

    @property
    def is_after_colon(self) -> bool:
        return self._last == ":"

    def add(self, text: str) -> None:
        self.markdown.add(text)
        self._indentation.add(text)
        self._hand_on(text)

    def add_quoted(self, text: str) -> None:
        """Adds a call that is only quoted as an example. Backticks in its arguments neither begin nor end code."""
        self.markdown.add(text[:1])
        self._indentation.add(text[:1])
        self._hand_on(text)

    def note_call(self) -> None:
        """Resets the Markdown state, because the text after a call starts afresh."""
        self.markdown, self._indentation, self._last = Markdown(), Indentation(), ""
        self._space, self._is_after_call = [], True

    def finish(self) -> None:
        if not self._is_after_call:
            self._sink("".join(self._space))

    def _hand_on(self, text: str) -> None:
        if words := text.rstrip(SPACE):
            said = "".join(self._space) + words
            # Between two runs of free text, the whitespace after a call is kept to separate their words.
            self._sink(said.lstrip(SPACE) if self._is_after_call and not self._has_spoken else said)
            self._space, self._has_spoken, self._is_after_call = [], True, False
            self._last = words[-1]
        if len(words) < len(text):
            self._space.append(text[len(words) :])


def read_answer(feed: Feed, syntax: CallSyntax, spec: ReplySpec) -> Wait[None]:
    """Parses the answer, unless it is constrained content. Whitespace that is still unsettled is part of the answer."""
    if spec.constrained and not (yield from feed.sees(syntax.opener)):
        return
    prose = Prose(feed.content)
    prose.add(feed.settle())
    while marker := (yield from feed.until(syntax.openers, prose.add)):
        feed.settle()
        may_call = (
            marker == syntax.opener or prose.is_fresh or (syntax.is_bare_after_prose and prose.markdown.begins_line)
        )
        is_doubtful = prose.markdown.in_code if is_enforced(spec) else prose.in_code or prose.is_after_quote
        is_doubtful = is_doubtful or (prose.markdown.in_sentence and not (yield from feed.sees(f"{marker}\n")))
        if not may_call or (is_doubtful and is_enforced(spec)):
            feed.take(len(marker))
        elif is_doubtful:
            yield from _read_doubtful(feed, syntax, spec, prose, marker)
        else:
            calls, mark = feed.calls, feed.mark()
            yield from syntax.read_block(feed, spec)
            if feed.calls > calls:
                prose.note_call()
            elif feed.can_look_ahead:  # a real opener may be among what was taken
                feed.rewind(mark)
                feed.take(len(marker))
        prose.add(feed.settle())
    prose.finish()
    feed.settle()


def try_calls(feed: Feed, syntax: CallSyntax, spec: ReplySpec) -> Wait[list[Part]]:
    """Takes the complete calls of listed tools that come next, and returns their parts without emitting them."""
    calls: list[Part] = []
    while feed.can_look_ahead:
        mark, parts = feed.mark(), list[Part]()
        yield from feed.space()
        if (yield from feed.sees(*syntax.openers)):
            parts = join_parts((yield from feed.trial(syntax.read_block(feed, spec))))
        if not _are_whole(parts, spec):
            feed.rewind(mark)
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


def _read_doubtful(feed: Feed, syntax: CallSyntax, spec: ReplySpec, prose: Prose, marker: str) -> Wait[None]:
    """Parses from an opener that is mid-sentence or in code, and so may be only an example."""
    if not (calls := (yield from try_calls(feed, syntax, spec))):
        feed.take(len(marker))
    elif (yield from _is_meant(feed, prose)):
        feed.settle()
        feed.emit(*calls)
        prose.note_call()
    else:
        prose.add_quoted(feed.settle())


def _is_meant(feed: Feed, prose: Prose) -> Wait[bool]:
    """Returns whether the complete calls that were just taken are real calls, and not an example."""
    if prose.in_code:
        return (yield from feed.ends_here())
    return prose.is_after_colon or (yield from _ends_line(feed))


def _ends_line(feed: Feed) -> Wait[bool]:
    mark = feed.mark()
    yield from feed.collect(_BLANKS)
    following = yield from feed.peek()
    feed.rewind(mark)
    return following == "\n" or (not following and not feed.is_cut)
