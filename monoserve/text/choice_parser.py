"""Parses one choice of a chat into reasoning, content and tool calls."""

from array import array
from bisect import bisect_left

from monoserve.text.replies.json_text import is_json_object
from monoserve.text.replies.parts import Arguments, Call, Part, join_parts
from monoserve.text.replies.reply_format import ReplyFormat
from monoserve.text.replies.spec import ReplySpec
from monoserve.text.transcript import Segment, Transcript


class ChoiceParser:
    def __init__(self, transcript: Transcript, reply_format: ReplyFormat, spec: ReplySpec, is_named: bool) -> None:
        """`is_named` is True if the client named the tool to call, in which case OpenAI's finish reason is `stop`."""
        self.num_reasoning_tokens = 0
        self.finish_reason: str | None = None
        self._transcript = transcript
        self._parser = reply_format.parser(spec)
        self._is_named = is_named
        self._arguments: list[list[str]] = []  # the pieces of each call
        self._is_counting = spec.thinking != "closed"
        self._offsets = array("Q")  # the text offset of each token that may be reasoning

    def take(self) -> tuple[Segment, list[Part]]:
        segment = self._transcript.take()
        parts = self._parser.add(segment.text)
        if segment.finish_reason:
            parts = join_parts(parts + self._parser.finish(is_cut=segment.finish_reason != "stop"))
        if self._is_counting:
            self._count_reasoning(segment)
        for part in parts:
            if isinstance(part, Call):
                self._arguments.append([])
            elif isinstance(part, Arguments):
                self._arguments[-1].append(part.text)
        has_called = segment.finish_reason == "stop" and not self._is_named and self._are_calls_whole()
        self.finish_reason = "tool_calls" if has_called else segment.finish_reason
        return segment, parts

    def _are_calls_whole(self) -> bool:
        """Returns whether there are calls and all have valid arguments.

        Clients decode the arguments without checking when they see `tool_calls`, so one broken call rules out that
        finish reason.
        """
        return bool(self._arguments) and all(is_json_object("".join(pieces)) for pieces in self._arguments)

    def _count_reasoning(self, segment: Segment) -> None:
        """Counts the reasoning tokens, from the first token through the one that ends the think block."""
        self._offsets.extend(segment.offsets())
        if (end := self._parser.reasoning_end) is None:
            self.num_reasoning_tokens = len(self._offsets) if self._parser.is_reasoning else 0
            return
        self.num_reasoning_tokens = bisect_left(self._offsets, end)
        # A stop string can delay a token until after its text, so the count is final only once an answer token arrives.
        if self.num_reasoning_tokens < len(self._offsets):
            self._is_counting = False
            del self._offsets[:]
