"""One choice of a chat, read as reasoning, content and tool calls."""

from monoserve.text.replies.dialect import Dialect
from monoserve.text.replies.form import Form
from monoserve.text.replies.parts import Call, Part, Reasoning, join_parts
from monoserve.text.transcript import Segment, Transcript


class Reader:
    def __init__(self, transcript: Transcript, dialect: Dialect, form: Form, is_named: bool) -> None:
        """`is_named`: the client chose the tool, and then OpenAI's finish reason is `stop`."""
        self.num_reasoning_tokens = 0
        self.finish_reason: str | None = None
        self._transcript = transcript
        self._parser = dialect.parser(form)
        self._is_named = is_named
        self._has_called = False
        self._is_counting = form.thinking != "closed"
        self._num_undecided = 0  # tokens that have yet to show whether they are reasoning
        self._length = 0  # of the text so far

    def take(self) -> tuple[Segment, list[Part]]:
        segment, parts, start = self._transcript.take(), list[Part](), 0
        # Token by token, so that the count does not depend on where segments end.
        for token in segment.tokens if self._is_counting else ():
            end = max(token.offset + len(token.text) - self._length, start)
            parts += self._count(segment.text[start:end])
            start = end
            if not self._is_counting:
                break
        parts += self._parser.add(segment.text[start:])
        self._length += len(segment.text)
        if segment.finish_reason:
            parts += self._parser.finish()
        self._has_called = self._has_called or any(isinstance(part, Call) for part in parts)
        has_called = segment.finish_reason == "stop" and self._has_called and not self._is_named
        self.finish_reason = "tool_calls" if has_called else segment.finish_reason
        return segment, join_parts(parts)

    def _count(self, text: str) -> list[Part]:
        """Reasoning runs from the first token to the one that ends the think block."""
        parts, has_begun = self._parser.add(text), self.num_reasoning_tokens > 0
        self._num_undecided += 1
        if has_begun or self._parser.is_reasoning or any(isinstance(part, Reasoning) for part in parts):
            self.num_reasoning_tokens += self._num_undecided
            self._num_undecided = 0
        if not self._parser.is_reasoning and (has_begun or parts):
            self._is_counting = False
        return parts
