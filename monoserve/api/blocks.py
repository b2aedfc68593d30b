"""What Responses and Messages share: a reply that is a list of blocks, each of which is opened, added to and closed.

A block is a run of reasoning, a run of content, or one call. Responses calls it an output item.
"""

from abc import ABC, abstractmethod

from monoserve.api.encoding import Json, named_event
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
    def add(self, text: str) -> None:
        """`pieces` has the text already."""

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
            self._open.add(part.text)

    def close_block(self, is_cut: bool = False) -> None:
        if self._open:
            self.blocks.append(self._open.close(is_cut))
        self._open = self._open_kind = None

    def take_events(self) -> list[Json]:
        events = self.events.copy()
        self.events.clear()
        return events

    def token_encoder(self) -> TokenEncoder:
        return self._encode_tokens

    def _encode_tokens(self, tokens: list[int]) -> bytes:
        for part in self.job.parsers[0].pass_through(tokens):
            self.add(part)
        return b"".join(map(named_event, self.take_events()))
