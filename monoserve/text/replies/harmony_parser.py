"""Parses a Harmony reply into parts. It reads tokens one by one, so text that spells a marker stays text.

No sequence of tokens is an error. Text in a header's place that is no header becomes a message of its own.
"""

from collections.abc import Mapping, Sequence

from monoserve.text.replies.harmony_header import ANALYSIS, CALL, CHANNEL, CONSTRAIN, MESSAGE, START, Header
from monoserve.text.replies.parts import Arguments, Break, Call, Content, Part, Reasoning, join_parts
from monoserve.text.replies.spec import ReplySpec
from monoserve.text.transcript import Segment

_MAX_SECTION = 320  # characters; enough for the longest name of a tool. A longer section is streamed as text
_Kind = type[Reasoning] | type[Content] | type[Arguments]


class HarmonyParser:
    def __init__(self, markers: Mapping[int, str], spec: ReplySpec) -> None:
        self._markers, self._spec = markers, spec
        self._marker_ids = frozenset(markers)
        self._parts: list[Part] = []
        self._position = 0  # the index of the token that is being read
        self._num_calls = 0
        self._num_reasoning_tokens = 0  # in the messages that have ended
        self._kinds_with_text: set[_Kind] = set()
        self._answers: list[range] = []  # the tokens of the text of each message of content that has ended

        self._header: Header | None = None  # None once its message's text has begun
        self._opener = ""
        self._section: str | None = None  # None outside a header

        self._kind: _Kind | None = None  # None between messages
        self._has_text = False
        self._message_start = self._text_start = 0  # indices of tokens
        if spec.thinking == "may":
            self._header, self._section = Header(), ""
        else:
            self._kind = Reasoning if spec.thinking == "open" else Content

    @property
    def num_reasoning_tokens(self) -> int:
        """The number of tokens in the messages of reasoning, with their headers and ends."""
        return self._num_reasoning_tokens + (self._position - self._message_start if self._kind is Reasoning else 0)

    def answer_tokens(self, number: int) -> range:
        """Returns the indices of the tokens so far that spell a message of content. The first message has number 0."""
        if number < len(self._answers):
            return self._answers[number]
        return range(self._text_start, self._position) if self._kind is Content and self._has_text else range(0)

    def read(self, segment: Segment) -> list[Part]:
        parts = self.add(segment.ids, segment.shares, segment.text)
        if not segment.finish_reason:
            return parts
        self._end_section(is_cut=segment.finish_reason != "stop" or segment.stop_reason is not None)
        return join_parts(parts + self._take_parts())

    def add(self, ids: Sequence[int], shares: Sequence[str], text: str) -> list[Part]:
        """Reads the fields of a segment that is not the last."""
        if self._section is None and self._has_text and self._kind and self._marker_ids.isdisjoint(ids):  # most tokens
            self._position += len(ids)
            said = "".join(shares)  # `text` may run ahead of the tokens
            return [self._kind(said)] if said and self._is_reported else []
        for token, share in zip(ids, shares, strict=True):
            if marker := self._markers.get(token):
                self._add("\ufffd" * share.count("\ufffd"))  # for a character that the marker left unfinished
                self._follow(marker)
            else:
                self._add(share)
            self._position += 1
        return self._take_parts()

    def _take_parts(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return join_parts(parts) if len(parts) > 1 else parts

    def _add(self, text: str) -> None:
        if self._section is None:
            self._write(text)
            return
        self._section += text
        if len(self._section) > _MAX_SECTION:
            self._end_section()

    def _follow(self, marker: str) -> None:
        self._end_section(goes_on=marker in (CHANNEL, CONSTRAIN, MESSAGE))
        if marker in (CONSTRAIN, MESSAGE) and not self._header:
            return
        if marker == CALL and self._header and self._header.tool and self._spec.tools:
            self._begin_message(self._header)
        ends_message = marker not in (START, CHANNEL, CONSTRAIN, MESSAGE)
        self._end_message(self._position + ends_message)
        self._text_start = self._position + 1
        if ends_message or marker == START or not self._header:
            self._header, self._message_start = Header(), self._position + ends_message
        if marker == MESSAGE:
            self._begin_message(self._header)
        else:
            self._opener, self._section = "" if ends_message else marker, ""

    def _end_section(self, goes_on: bool = False, is_cut: bool = False) -> None:
        header, section, self._section = self._header, self._section, None
        if not header or section is None or not (text := header.read(self._opener, section, goes_on, is_cut)):
            return
        if header.tool and text.lstrip().startswith("{"):  # the model left out MESSAGE
            self._begin_message(header)
        else:
            self._kind = _kind_of_text(header)
        self._write(text)

    def _begin_message(self, header: Header) -> None:
        self._end_message(self._position)
        self._header, self._kind = None, _kind_of_text(header)
        if header.tool and self._spec.tools:
            self._kind, self._num_calls = Arguments, self._num_calls + 1
            self._emit(Call(header.tool))

    def _write(self, text: str) -> None:
        if not text:
            return
        kind = self._kind = self._kind or (_kind_of_text(self._header) if self._header else Content)
        if not self._has_text:
            if kind in self._kinds_with_text and not issubclass(kind, Arguments):
                self._emit(Break(kind))
            self._has_text = True
            self._kinds_with_text.add(kind)
        self._emit(kind(text))

    def _end_message(self, end: int) -> None:
        """Ends the open message, if there is one. `end` is the index after its last token."""
        if self._kind is None:
            return
        if self._kind is Reasoning:
            self._num_reasoning_tokens += end - self._message_start
        elif self._kind is Content and self._has_text:
            self._answers.append(range(self._text_start, self._position))
        elif self._kind is Arguments and not self._has_text:
            self._emit(Arguments("{}"))
        self._kind, self._has_text, self._message_start = None, False, end

    @property
    def _is_reported(self) -> bool:
        return self._kind is not Arguments or self._spec.parallel or self._num_calls == 1

    def _emit(self, part: Part) -> None:
        if self._is_reported:
            self._parts.append(part)


def _kind_of_text(header: Header) -> _Kind:
    return Reasoning if header.channel == ANALYSIS else Content
