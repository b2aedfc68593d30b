"""A scanner for streamed text, which lets a parser read as if the whole text were there.

A parser is a generator that yields when it needs more text. No method here returns before its result is certain, so a
parser's behaviour cannot depend on how the text was split into pieces.

Text is first taken, and then settled once the parser has understood it. To look ahead, a parser takes text and then
rewinds. It checks `can_look_ahead` before it goes far, which keeps parsing time linear in the reply's length.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from monoserve.text.replies.parts import Arguments, Call, Content, Part, Reasoning
from monoserve.text.replies.schemas import Budget

T = TypeVar("T")
Wait = Generator[None, None, T]
Sink = Callable[[str], object]
_Finder = Callable[[str, int], re.Match[str] | None]

SPACE = " \t\r\n"
_SPACES = re.compile(f"[{SPACE}]*")
_MAX_REREADS = 8  # how often the average character may be read again


class Scanner:
    def __init__(self, parallel: bool) -> None:
        self.parts: list[Part] = []
        self.calls = 0
        self.position = 0  # in characters from the start of the reply
        self.is_cut = False  # whether a limit or an abort ended the reply; False until the end
        self.is_reasoning = False
        self.reasoning_end: int | None = None  # the position after the think block, once the answer has begun
        self.schema_budget = Budget()
        self._parallel = parallel
        self._text = ""
        self._at = 0
        self._ended = False
        self._taken: list[str] = []
        self._num_settled = 0  # settled pieces at the start of `_taken`; only a dry run keeps them
        self._dry_run: list[Part] | None = None
        self._furthest = 0
        self._num_reread = 0
        self._passing: tuple[_Finder, Sink] | None = None  # set while the parser waits in `_pass_up_to`

    def pass_on(self, text: str) -> bool:
        """Does what the waiting parser would do, if it would only pass all of the text to a sink and wait again.

        Returns False, and takes nothing, otherwise. Most text goes this way, which saves resuming the generators.
        """
        if not (passing := self._passing) or not text or passing[0](text, 0):
            return False
        self.position += len(text)
        self._taken.append(text)
        self._text, self._at = "", 0  # `rewind` must not take the old text for the text that it gives back
        passing[1](text)
        return True

    def push(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def emit(self, *parts: Part) -> None:
        if self._dry_run is not None:
            self._dry_run += parts
            return
        for part in parts:
            self.calls += isinstance(part, Call)
            if self._parallel or self.calls == 1 or not isinstance(part, Call | Arguments):
                self.parts.append(part)

    def reasoning(self, text: str) -> None:
        if text:
            (self.parts if self._dry_run is None else self._dry_run).append(Reasoning(text))

    def content(self, text: str) -> None:
        if text:
            (self.parts if self._dry_run is None else self._dry_run).append(Content(text))

    def call(self, name: str) -> None:
        self.emit(Call(name))

    def arguments(self, text: str) -> None:
        if text and self._dry_run is None and self._parallel:
            self.parts.append(Arguments(text))
        elif text:
            self.emit(Arguments(text))

    @property
    def is_dry_run(self) -> bool:
        return self._dry_run is not None

    def dry_run(self, parser: Wait[None]) -> Wait[list[Part]]:
        """Runs a parser, and returns its parts instead of emitting them. Earlier marks stay valid.

        Afterwards, the text that the parser understood is taken but unsettled, and the rest of what it took is unread
        again.
        """
        parts = self._dry_run = []
        self._num_settled = self.mark()
        yield from parser
        self.rewind(self._num_settled)
        self._dry_run, self._num_settled = None, 0
        return parts

    def settle(self) -> str:
        """Returns the text taken since the last call, and marks it as understood.

        Unsettled text later becomes content.
        """
        taken = self.since(self._num_settled)
        if self._dry_run is None:
            self._taken.clear()
        self._num_settled = self.mark()
        return taken

    def rest(self) -> str:
        """Settles and returns all text that is unsettled or unread."""
        self.take(len(self._text))
        return self.settle()

    def mark(self) -> int:
        """Returns the current position, for `since` and `rewind`. It is valid until the text is settled."""
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        text = self.since(mark)
        del self._taken[mark:]
        self._furthest = max(self._furthest, self.position)
        self._num_reread += len(text)
        self.position -= len(text)
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    @property
    def can_look_ahead(self) -> bool:
        return self._num_reread <= _MAX_REREADS * max(self._furthest, self.position)

    def take(self, count: int) -> str:
        piece = self._text[self._at : self._at + count]
        if piece:
            self._at += len(piece)
            self.position += len(piece)
            self._taken.append(piece)
        return piece

    def peek(self, count: int = 1) -> Wait[str]:
        """Returns the next `count` characters without taking them, or fewer at the end of the reply."""
        while len(self._text) - self._at < count and not self._ended:
            yield
        return self._text[self._at : self._at + count]

    def sees(self, *markers: str) -> Wait[str]:
        """Returns the marker that comes next, or "", without taking it. No marker may be a prefix of another."""
        while True:
            undecided = False
            for marker in markers:
                ahead = self._text[self._at : self._at + len(marker)]
                if ahead == marker:
                    return marker
                undecided = undecided or marker.startswith(ahead)
            if self._ended or not undecided:
                return ""
            yield

    def accept(self, *markers: str) -> Wait[str]:
        return self.take(len((yield from self.sees(*markers))))

    def stream(self, run: re.Pattern[str], sink: Sink) -> Wait[None]:
        """Takes a run of characters, and passes it to `sink` as it arrives.

        The pattern must have the shape `[...]*`.
        """
        return self._pass_up_to(_end_finder(run.pattern), sink)

    def collect(self, run: re.Pattern[str]) -> Wait[str]:
        pieces: list[str] = []
        yield from self.stream(run, pieces.append)
        return "".join(pieces)

    def space(self) -> Wait[str]:
        return self.collect(_SPACES)

    def ends_here(self) -> Wait[bool]:
        """Returns whether the model ends its reply here, apart from whitespace. Nothing is taken."""
        mark = self.mark()
        yield from self.space()
        is_last = not (yield from self.peek()) and not self.is_cut
        self.rewind(mark)
        return is_last

    def close(self, marker: str) -> Wait[bool]:
        """Takes whitespace, and then the marker if it comes next. Unsettled text before the marker becomes content."""
        yield from self.space()
        if not (yield from self.sees(marker)):
            return False
        self.content(self.settle().strip(SPACE))
        self.take(len(marker))
        self.settle()
        return True

    def until(self, markers: tuple[str, ...], sink: Sink) -> Wait[str]:
        """Passes the text before the first marker to `sink`, and returns that marker without taking it.

        Only text that may begin a marker is held back.
        """
        find_marker = _marker_finder(markers)
        while True:
            yield from self._pass_up_to(find_marker, sink)
            if (marker := (yield from self.sees(*markers))) or self._at == len(self._text):
                return marker
            sink(self.take(1))

    def _pass_up_to(self, find_end: _Finder, sink: Sink) -> Wait[None]:
        while True:
            found = find_end(self._text, self._at)
            if piece := self.take((found.start() if found else len(self._text)) - self._at):
                sink(piece)
            if found or self._ended:
                return
            self._passing = find_end, sink
            yield
            self._passing = None


@cache
def _marker_finder(markers: tuple[str, ...]) -> _Finder:
    """Returns a search for the first place at which a marker begins, or may begin once more text has come."""
    rests = ["".join(rf"(?:\Z|{re.escape(sign)}" for sign in marker[1:]) + ")" * len(marker[1:]) for marker in markers]
    return re.compile("|".join(re.escape(marker[0]) + rest for marker, rest in zip(markers, rests, strict=True))).search


@cache
def _end_finder(run: str) -> _Finder:
    """Returns a search for the first character that is not in a run's class."""
    return re.compile(f"[{run[2:-1]}" if run.startswith("[^") else f"[^{run[1:-1]}").search
