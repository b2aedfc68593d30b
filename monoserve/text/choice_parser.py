"""Parses one choice of a chat into reasoning, content and tool calls."""

from collections.abc import Sequence

from monoserve.text.replies.json_text import is_json_object
from monoserve.text.replies.parts import Arguments, Call, Part
from monoserve.text.replies.reply_format import ReplyFormat
from monoserve.text.replies.spec import ReplySpec
from monoserve.text.transcript import Segment, Transcript


class ChoiceParser:
    def __init__(self, transcript: Transcript, reply_format: ReplyFormat, spec: ReplySpec) -> None:
        self.has_called = False  # the reply has ended by itself, with calls that the client can run
        self._transcript = transcript
        self._reader = reply_format.reader(spec)
        self._arguments: list[list[str]] = []  # the pieces of each call

    @property
    def num_reasoning_tokens(self) -> int:
        return self._reader.num_reasoning_tokens

    def answer_tokens(self, number: int) -> range:
        """Returns the indices of the tokens so far that belong to a message of content. The first has number 0."""
        return self._reader.answer_tokens(number)

    def take(self) -> tuple[Segment, list[Part]]:
        segment = self._transcript.take()
        parts = self._reader.read(segment)
        self._note_calls(parts)
        self.has_called = segment.finish_reason == "stop" and self._are_calls_whole()
        return segment, parts

    def pass_through(self, tokens: Sequence[int]) -> list[Part]:
        """Returns the parts that `take` would give after these tokens, at a fraction of the cost.

        The conditions of `Transcript.pass_through` apply. Most tokens give one part, but any number may come.
        """
        shares, text = self._transcript.pass_shares(tokens)
        parts = self._reader.add(tokens, shares, text)
        self._note_calls(parts)
        return parts

    def _note_calls(self, parts: list[Part]) -> None:
        for part in parts:
            if type(part) is Arguments:
                self._arguments[-1].append(part.text)
            elif type(part) is Call:
                self._arguments.append([])

    def _are_calls_whole(self) -> bool:
        """Returns whether there are calls and all have valid arguments.

        Clients decode the arguments without checking when they see `tool_calls`, so one broken call rules out that
        finish reason.
        """
        return bool(self._arguments) and all(is_json_object("".join(pieces)) for pieces in self._arguments)
