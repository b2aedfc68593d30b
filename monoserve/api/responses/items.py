"""The output items of a response, and their stream events."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

import msgspec

from monoserve.api.blocks import Block
from monoserve.api.encoding import Json
from monoserve.api.response_store import item_id
from monoserve.api.responses.tools import ToolName
from monoserve.text.replies.json_text import is_json_object


class _Item(Block):
    id_prefix: ClassVar[str]
    text_event: ClassVar[str]

    def __init__(self, index: int, events: list[Json], response_id: str) -> None:
        super().__init__(index, events)
        self._id = item_id(response_id, self.id_prefix, index)
        self._place: Json = {"item_id": self._id, "output_index": index}  # the fields that locate an event's text

    @abstractmethod
    def item(self, part: Json | None) -> Json:
        """Returns the item's JSON, without its id and status."""

    def part(self) -> Json | None:
        """Returns the item's only content part, or None if its type has no parts."""
        return None

    def is_whole(self) -> bool:
        """Returns whether the item's text is valid enough for the status `completed`."""
        return True

    def done(self) -> Json:
        """Returns the fields of the `.done` event, which holds the whole text."""
        return {"text": self.text}

    def open(self) -> None:
        item = {"id": self._id, **self.item(None), "status": "in_progress"}
        self.events.append({"type": "response.output_item.added", "output_index": self.index, "item": item})
        if part := self.part():
            self._place["content_index"] = 0
            self.events.append({"type": "response.content_part.added", **self._place, "part": part})

    def delta(self, text: str | msgspec.Raw) -> Json | None:
        return self.delta_event(text)

    def delta_event(self, text: str | msgspec.Raw) -> Json:
        return {"type": f"{self.text_event}.delta", **self._place, "delta": text}

    def close(self, is_cut: bool) -> Json:
        self.end_text()
        if part := self.part():
            self.events.append({"type": "response.content_part.done", **self._place, "part": part})
        status = "completed" if self.is_whole() and not is_cut else "incomplete"
        item = {"id": self._id, **self.item(part), "status": status}
        self.events.append({"type": "response.output_item.done", "output_index": self.index, "item": item})
        return item

    def end_text(self) -> None:
        self.events.append({"type": f"{self.text_event}.done", **self._place, **self.done()})


class ReasoningItem(_Item):
    id_prefix = "rs"
    text_event = "response.reasoning_text"

    def item(self, part: Json | None) -> Json:
        return {"type": "reasoning", "summary": [], "content": [part] if part else []}

    def part(self) -> Json:
        return {"type": "reasoning_text", **self.done()}


class MessageItem(_Item):
    id_prefix = "msg"
    text_event = "response.output_text"

    def __init__(
        self, index: int, events: list[Json], response_id: str, take_logprobs: Callable[[], list[Json]] | None
    ) -> None:
        """`take_logprobs` returns the logprobs that have not been added to a message yet."""
        super().__init__(index, events, response_id)
        self._take_logprobs = take_logprobs
        self._logprobs: list[Json] = []

    def item(self, part: Json | None) -> Json:
        return {"type": "message", "role": "assistant", "content": [part] if part else []}

    def part(self) -> Json:
        return {"type": "output_text", "annotations": [], **self.done()}

    def delta(self, text: str | msgspec.Raw) -> Json:
        logprobs = self._take_logprobs() if self._take_logprobs else []
        self._logprobs += logprobs
        return self.delta_event(text) | {"logprobs": logprobs}

    def done(self) -> Json:
        return {"text": self.text, "logprobs": [*self._logprobs]}


class FunctionCallItem(_Item):
    id_prefix = "fc"
    text_event = "response.function_call_arguments"

    def __init__(self, index: int, events: list[Json], response_id: str, tool: ToolName, call_id: str) -> None:
        super().__init__(index, events, response_id)
        self._call_id, self._name = call_id, tool.name
        self._namespace = {"namespace": tool.namespace} if tool.namespace else {}

    def item(self, part: Json | None) -> Json:
        return {"type": "function_call", "call_id": self._call_id, **self._namespace, **self.done()}

    def is_whole(self) -> bool:
        return is_json_object(self.text)

    def done(self) -> Json:
        return {"name": self._name, "arguments": self.text}


class _CustomArguments(msgspec.Struct):
    input: str


class CustomCallItem(FunctionCallItem):
    """The model writes the input as a function's argument, so it is sent in one piece, once it can be decoded."""

    id_prefix = "ctc"
    text_event = "response.custom_tool_call_input"
    _input: str | None = None

    def item(self, part: Json | None) -> Json:
        return {
            "type": "custom_tool_call",
            "call_id": self._call_id,
            **self._namespace,
            "name": self._name,
        } | self.done()

    def is_whole(self) -> bool:
        return self._input is not None

    def done(self) -> Json:
        return {"input": self.text if self._input is None else self._input}

    def delta(self, text: str | msgspec.Raw) -> None:
        return None

    def end_text(self) -> None:
        with suppress(msgspec.MsgspecError, RecursionError):
            self._input = msgspec.json.decode(self.text, type=_CustomArguments).input
        self.events.append(self.delta_event(self.done()["input"]))
        super().end_text()


class ToolSearchItem(FunctionCallItem):
    """Its arguments are an object, and have no events of their own."""

    id_prefix = "tsc"

    def item(self, part: Json | None) -> Json:
        arguments: Json = {}
        with suppress(msgspec.MsgspecError, RecursionError):
            arguments = msgspec.json.decode(self.text, type=dict)
        return {"type": "tool_search_call", "call_id": self._call_id, "execution": "client", "arguments": arguments}

    def delta(self, text: str | msgspec.Raw) -> None:
        return None

    def end_text(self) -> None:
        pass


CALL_ITEMS = {"function": FunctionCallItem, "custom": CustomCallItem, "tool_search": ToolSearchItem}
