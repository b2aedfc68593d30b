"""What Responses and Messages share: a reply that is a list of blocks, each of which is opened, added to and closed.

A block is a run of reasoning, a run of content, or one call. Responses calls it an output item.
"""

from abc import ABC, abstractmethod

import msgspec

from monoserve.api.encoding import GAP, Json, in_event, named_event
from monoserve.api.job import Job
from monoserve.api.reply import Reply, TokenEncoder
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

    def __init__(self, job: Job, envelope: Json) -> None:
        super().__init__(job, envelope)
        self.blocks: list[Json] = []  # the finished ones
        self.events: list[Json] = []  # not taken yet
        self._open: Block | None = None
        self._open_kind: type[Part] | None = None  # of the parts that continue the open block
        self._frame: list[bytes] | None = None  # the encoded event for the open block's text, split at that text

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
            self._open.open()
        if self._open and not isinstance(part, Call | Break):
            self._open.pieces.append(part.text)
            if event := self._open.delta(part.text):
                self.events.append(event)

    def close_block(self, is_cut: bool = False) -> None:
        if self._open:
            self.blocks.append(self._open.close(is_cut))
        self._open = self._open_kind = self._frame = None

    def take_events(self) -> list[Json]:
        events = self.events.copy()
        self.events.clear()
        return events

    def token_encoder(self) -> TokenEncoder:
        return self._encode_tokens

    def take_encoded(self, event: bytes) -> bytes:
        """Does for an encoded event what `take_events` does for the others."""
        return event

    def _encode_tokens(self, tokens: list[int]) -> bytes:
        parts, block = self.job.parsers[0].pass_through(tokens), self._open
        if block and len(parts) == 1 and type(part := parts[0]) is self._open_kind:  # as for nearly every token
            assert not isinstance(part, Call | Break)
            if self._frame is None:
                self._frame = named_event(delta).split(bytes(GAP)) if (delta := block.delta(GAP)) else []
            block.pieces.append(part.text)
            return self.take_encoded(in_event(part.text).join(self._frame)) if self._frame else b""
        for part in parts:
            self.add(part)
        return b"".join(map(named_event, self.take_events()))
