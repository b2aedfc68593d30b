"""Turns the text of one reply into parts, as it comes."""

from monoserve.text.replies.calls import CallSyntax
from monoserve.text.replies.feed import Feed, Wait
from monoserve.text.replies.parts import Content, Part, join_parts
from monoserve.text.replies.prose import read_answer
from monoserve.text.replies.reasoning import read_thinking
from monoserve.text.replies.spec import ReplySpec


class ReplyParser:
    """Parses the streamed text of one reply into parts. The joined parts do not depend on how the text was split."""

    def __init__(self, syntax: CallSyntax, spec: ReplySpec) -> None:
        self._feed = Feed(spec.parallel)
        self._reader: Wait[None] | None = None  # None once all remaining text is content
        if spec.tools or spec.thinking != "closed":
            self._reader = _read(self._feed, syntax, spec)
            next(self._reader)

    @property
    def is_reasoning(self) -> bool:
        return self._feed.is_reasoning

    @property
    def reasoning_end(self) -> int | None:
        """The number of characters before the answer: 0 without a think block, and None until the answer has begun."""
        return self._feed.reasoning_end

    def add(self, text: str) -> list[Part]:
        return self._advance(text, last=False)

    def finish(self, is_cut: bool = False) -> list[Part]:
        """Returns the parts that were held back.

        `is_cut` means that the model had not finished, so it might still have closed what it left open.
        """
        self._feed.is_cut = is_cut
        return self._advance("", last=True)

    def _advance(self, text: str, last: bool) -> list[Part]:
        if self._reader is None:
            return [Content(text)] if text else []
        feed = self._feed
        feed.push(text, last)
        try:
            next(self._reader)
        except StopIteration:
            self._reader = None
            feed.content(feed.rest())
        parts, feed.parts = feed.parts, []
        return join_parts(parts) if len(parts) > 1 else parts


def _read(feed: Feed, syntax: CallSyntax, spec: ReplySpec) -> Wait[None]:
    if spec.thinking != "closed":
        yield from read_thinking(feed, syntax, spec)
    if spec.tools:
        yield from read_answer(feed, syntax, spec)
