"""What Responses and Messages share: a reply that is a list of blocks, each of which is opened, added to and closed.

A block is a run of reasoning, a run of content, or one call. Responses calls it an output item.
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import ClassVar

import msgspec

from monoserve.api.encoding import GAP, Json, encode, in_event, named_event
from monoserve.api.job import Job
from monoserve.api.reply import Reply, TokenEncoder
from monoserve.text.choice_parser import ChoiceParser
from monoserve.text.replies.parts import Arguments, Break, Call, Content, Part, Reasoning


class Block(ABC):
    """One API's spelling of the block that is being written. Its methods append their events to `events`."""

    def __init__(self, index: int, events: list[Json]) -> None:
        self.index, self.events = index, events
        self.pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def delta(self, text: str | msgspec.Raw) -> Json | None:
        """Returns the event for more text, unless this kind of block has none."""

    @abstractmethod
    def close(self, is_cut: bool) -> Json:
        """Returns the finished block."""


class BlocksReply(Reply):
    names_events = True
    numbers_events: ClassVar[bool] = False

    def __init__(self, job: Job, envelope: Json) -> None:
        super().__init__(job, envelope)
        self.blocks: list[Json] = []  # the finished ones
        self.events: list[Json] = []  # not taken yet
        self._open: Block | None = None
        self._open_kind: type[Part] | None = None  # of the parts that continue the open block
        self._pieces: list[str] = []  # the open block's, so that a chunk reads one object fewer
        self._frame = b""
        self._num_events = 0

    @abstractmethod
    def make_block(self, first: Reasoning | Content | Call) -> Block: ...

    @property
    def is_empty(self) -> bool:
        return not self.blocks and not self._open

    def add(self, part: Part) -> None:
        if type(part) is not self._open_kind:
            self.close_block()
            if isinstance(part, Break):
                return
            assert not isinstance(part, Arguments)
            self._open, self._open_kind = self.make_block(part), Arguments if isinstance(part, Call) else type(part)
            self._pieces, self._frame = self._open.pieces, b""
            self._open.open()
        if self._open and not isinstance(part, Call | Break):
            self._pieces.append(part.text)
            if event := self._open.delta(part.text):
                self.events.append(event)

    def close_block(self, is_cut: bool = False) -> None:
        if self._open:
            self.blocks.append(self._open.close(is_cut))
        self._open = self._open_kind = None

    def take_events(self) -> list[Json]:
        events = self.events.copy()
        self.events.clear()
        if self.numbers_events:
            for number, event in enumerate(events, self._num_events):
                event["sequence_number"] = number
            self._num_events += len(events)
        return events

    def token_encoder(self) -> TokenEncoder:
        return partial(self._encode_tokens, self.job.parsers[0])

    def _encode_tokens(self, parser: ChoiceParser, tokens: list[int]) -> bytes:
        """Nearly every chunk only adds text to the open block, and its event is then filled in instead of encoded."""
        parts = parser.pass_through(tokens)
        if len(parts) == 1 and type(parts[0]) is self._open_kind and (frame := self._frame or self._make_frame()):
            text: str = parts[0].text  # type: ignore[union-attr]
            self._pieces.append(text)
            if not self.numbers_events:
                return frame % in_event(text)
            self._num_events += 1
            return frame % (in_event(text), self._num_events - 1)
        for part in parts:
            self.add(part)
        return b"".join(map(named_event, self.take_events()))

    def _make_frame(self) -> bytes:
        """Returns the open block's event as a format for the text and the number, or nothing if it shows no text."""
        assert self._open
        event = self._open.delta(GAP)
        if event and bytes(GAP) in encode(event):
            numbered = named_event(event | {"sequence_number": GAP} if self.numbers_events else event)
            self._frame = numbered.replace(b"%", b"%%").replace(bytes(GAP), b"%b", 1).replace(bytes(GAP), b"%d")
        return self._frame
