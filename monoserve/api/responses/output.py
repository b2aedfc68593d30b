"""Builds a response's output items, and their stream events, from the parts of a reply."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from monoserve.api.encoding import Json
from monoserve.api.response_store import item_id
from monoserve.text.replies.json_text import is_json_object
from monoserve.text.replies.parts import Break, Call, Content, Part, Reasoning


class _OpenItem(ABC):
    """The output item that is being written. Each item type has a subclass."""

    id_prefix: ClassVar[str]
    text_event: ClassVar[str]

    def __init__(self) -> None:
        self.pieces: list[str] = []

    @abstractmethod
    def item(self, part: Json | None) -> Json:
        """Returns the item's JSON, without its id and status."""

    def part(self) -> Json | None:
        """Returns the item's only content part, or None if its type has no parts."""
        return None

    def is_whole(self) -> bool:
        """Returns whether the item's text is valid enough for the status `completed`."""
        return True

    def add(self, text: str) -> Json:
        """Appends text, and returns the fields of the delta event."""
        self.pieces.append(text)
        return {"delta": text}

    def done(self) -> Json:
        """Returns the fields of the `.done` event, which holds the whole text."""
        return {"text": "".join(self.pieces)}


class _Reasoning(_OpenItem):
    id_prefix = "rs"
    text_event = "response.reasoning_text"

    def item(self, part: Json | None) -> Json:
        return {"type": "reasoning", "summary": [], "content": [part] if part else []}

    def part(self) -> Json:
        return {"type": "reasoning_text", **self.done()}


class _Message(_OpenItem):
    id_prefix = "msg"
    text_event = "response.output_text"

    def __init__(self, take_logprobs: Callable[[], list[Json]]) -> None:
        super().__init__()
        self._take_logprobs = take_logprobs
        self._logprobs: list[Json] = []

    def item(self, part: Json | None) -> Json:
        return {"type": "message", "role": "assistant", "content": [part] if part else []}

    def part(self) -> Json:
        return {"type": "output_text", "annotations": [], **self.done()}

    def add(self, text: str) -> Json:
        logprobs = self._take_logprobs()
        self._logprobs += logprobs
        return super().add(text) | {"logprobs": logprobs}

    def done(self) -> Json:
        return super().done() | {"logprobs": [*self._logprobs]}


class _FunctionCall(_OpenItem):
    id_prefix = "fc"
    text_event = "response.function_call_arguments"

    def __init__(self, name: str, call_id: str) -> None:
        super().__init__()
        self._name = name
        self._call_id = call_id

    def item(self, part: Json | None) -> Json:
        return {"type": "function_call", "call_id": self._call_id, **self.done()}

    def is_whole(self) -> bool:
        return is_json_object("".join(self.pieces))

    def done(self) -> Json:
        return {"name": self._name, "arguments": "".join(self.pieces)}


class Output:
    def __init__(
        self, response_id: str, make_call_id: Callable[[], str], take_logprobs: Callable[[], list[Json]]
    ) -> None:
        """`take_logprobs` returns the logprobs that have not been added to a message yet."""
        self.items: list[Json] = []  # finished items only
        self._response_id = response_id
        self._make_call_id = make_call_id
        self._take_logprobs = take_logprobs
        self._current: _OpenItem | None = None
        self._place: Json = {}  # the event fields that locate the current item's text
        self._events: list[Json] = []
        self._num_events = 0

    def add(self, part: Part) -> None:
        if isinstance(part, Break):
            self.close("completed")
            return
        if isinstance(part, Call):
            self._open(_FunctionCall(part.name, self._make_call_id()))
            return
        if isinstance(part, Reasoning) and not isinstance(self._current, _Reasoning):
            self._open(_Reasoning())
        elif isinstance(part, Content) and not isinstance(self._current, _Message):
            self._open(_Message(self._take_logprobs))
        assert self._current
        self.emit(f"{self._current.text_event}.delta", self._place | self._current.add(part.text))

    @property
    def is_empty(self) -> bool:
        return not self.items and not self._current

    def close(self, status: str) -> None:
        """Finishes the item being written, if there is one."""
        if not (current := self._current):
            return
        self.emit(f"{current.text_event}.done", self._place | current.done())
        if part := current.part():
            self.emit("response.content_part.done", self._place | {"part": part})
        status = status if current.is_whole() else "incomplete"
        item = {"id": self._place["item_id"], **current.item(part), "status": status}
        self.emit("response.output_item.done", {"output_index": len(self.items), "item": item})
        self.items.append(item)
        self._current = None

    def emit(self, kind: str, fields: Json) -> None:
        self._events.append({"type": kind, "sequence_number": self._num_events, **fields})
        self._num_events += 1

    def take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def _open(self, current: _OpenItem) -> None:
        self.close("completed")
        index = len(self.items)
        self._current = current
        self._place = {"item_id": item_id(self._response_id, current.id_prefix, index), "output_index": index}
        item = {"id": self._place["item_id"], **current.item(None), "status": "in_progress"}
        self.emit("response.output_item.added", {"output_index": index, "item": item})
        if part := current.part():
            self._place["content_index"] = 0
            self.emit("response.content_part.added", self._place | {"part": part})
