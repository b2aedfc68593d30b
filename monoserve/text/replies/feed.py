"""Text that arrives in pieces, read as if it were all there.

A reader is a generator, which yields when it needs more text. No method here answers before the answer is certain, so
what a reader does cannot depend on how the text was cut.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from monoserve.text.replies.parts import Arguments, Call, Content, Part, Reasoning

T = TypeVar("T")
Wait = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = " \t\r\n"
_SPACES = re.compile(f"[{SPACE}]*")


class Feed:
    def __init__(self, parallel: bool) -> None:
        self.parts: list[Part] = []
        self.calls = 0
        self.is_reasoning = False
        self._parallel = parallel
        self._text = ""
        self._at = 0
        self._ended = False
        self._taken: list[str] = []

    def push(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def reasoning(self, text: str) -> None:
        if text:
            self.parts.append(Reasoning(text))

    def content(self, text: str) -> None:
        if text:
            self.parts.append(Content(text))

    def call(self, name: str) -> None:
        self.calls += 1
        if self._parallel or self.calls == 1:
            self.parts.append(Call(name))

    def arguments(self, text: str) -> None:
        if text and (self._parallel or self.calls == 1):
            self.parts.append(Arguments(text))

    def settle(self) -> str:
        """The text taken since the last time. A reader settles what it has understood; the rest becomes content."""
        taken = "".join(self._taken)
        self._taken.clear()
        return taken

    def rest(self) -> str:
        """All that is unsettled or unread."""
        self.take(len(self._text))
        return self.settle()

    def take(self, count: int) -> str:
        piece = self._text[self._at : self._at + count]
        self._at += len(piece)
        self._taken.append(piece)
        return piece

    def peek(self, count: int = 1) -> Wait[str]:
        """The next characters; fewer only at the end."""
        while len(self._text) - self._at < count and not self._ended:
            yield
        return self._text[self._at : self._at + count]

    def sees(self, *markers: str) -> Wait[str]:
        """Which of the markers comes next, or "". None may be the beginning of another."""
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
        """Hands on a run of characters as it comes. The pattern has the shape `[...]*`."""
        while True:
            match = run.match(self._text, self._at)
            if match and match.end() > self._at:
                sink(self.take(match.end() - self._at))
            if self._at < len(self._text) or self._ended:
                return
            yield

    def collect(self, run: re.Pattern[str]) -> Wait[str]:
        pieces: list[str] = []
        yield from self.stream(run, pieces.append)
        return "".join(pieces)

    def space(self) -> Wait[str]:
        return self.collect(_SPACES)

    def close(self, marker: str) -> Wait[bool]:
        """Takes whitespace and then the marker, if it is there. Text that nobody understood before it is content."""
        yield from self.space()
        if not (yield from self.sees(marker)):
            return False
        self.content(self.settle().strip(SPACE))
        self.take(len(marker))
        self.settle()
        return True

    def until(self, markers: tuple[str, ...], sink: Sink) -> Wait[str]:
        """Hands on the text before the first marker, holding back only what may be one. The marker is not taken."""
        plain = _without_initials(markers)
        while True:
            yield from self.stream(plain, sink)
            if (marker := (yield from self.sees(*markers))) or self._at == len(self._text):
                return marker
            sink(self.take(1))

    def prose(self, markers: tuple[str, ...], sink: Sink) -> Wait[str]:
        """Like `until`, but the whitespace just before the marker is returned instead of handed on."""
        held: list[str] = []

        def hold(piece: str) -> None:
            if words := piece.rstrip(SPACE):
                sink("".join(held) + words)
                held.clear()
            held.append(piece[len(words) :])

        if (yield from self.until(markers, hold)):
            return "".join(held)
        sink("".join(held))
        return ""


@cache
def _without_initials(markers: tuple[str, ...]) -> re.Pattern[str]:
    initials = "".join(re.escape(initial) for initial in {marker[0] for marker in markers})
    return re.compile(f"[^{initials}]*" if markers else "(?s:.*)")
