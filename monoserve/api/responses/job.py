"""The /v1/responses routes, which run a chat and format its output as a response.

The non-streaming reply is the same response that a stream's last event holds.
"""

import time
from collections.abc import Iterator
from typing import Any

import msgspec
from aiohttp import web

from monoserve.api.caller import CALLER, Caller
from monoserve.api.chat import ChatJob
from monoserve.api.encoding import Json, encode, json_response
from monoserve.api.large_json import parsed_size
from monoserve.api.logprobs import LogprobsWriter
from monoserve.api.respond import respond
from monoserve.api.response_store import new_response_id
from monoserve.api.responses.as_chat import as_chat, check_supported
from monoserve.api.responses.conversation import Conversation, referenced_bytes
from monoserve.api.responses.output import Output
from monoserve.api.responses_wire import ResponsesBody
from monoserve.core.errors import InvalidRequest
from monoserve.core.outputs import Delta, Logprobs
from monoserve.text.replies.parts import Break, Content
from monoserve.text.transcript import TokenRun

_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "tool_choice",
    "tools",
    "top_logprobs",
    "truncation",
)


async def create(http: web.Request) -> web.StreamResponse:
    store = http[CALLER].responses
    return await respond(http, ResponsesBody, ResponsesJob, lambda body: referenced_bytes(body, store))


async def retrieve(http: web.Request) -> web.StreamResponse:
    if http.query.get("stream", "false").lower() != "false":
        raise InvalidRequest("a stored response cannot be streamed again; drop `stream`", "stream")
    caller = http[CALLER]
    reply, _ = caller.responses.get(http.match_info["id"])
    return await caller.send(reply, iter(()))


async def delete(http: web.Request) -> web.Response:
    http[CALLER].responses.delete(http.match_info["id"])
    return json_response({"id": http.match_info["id"], "object": "response", "deleted": True})


class _Logprobs:
    """The tokens whose logprobs have not been added to a message yet.

    This is separate from the job so that the job and its output form no reference cycle.
    """

    def __init__(self, writer: LogprobsWriter, count: int) -> None:
        self._writer, self._count = writer, count
        self._ids: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._is_trimmed = False  # said of the first token
        self._num_taken = 0
        self.of_message = range(0)  # the indices of the tokens of the message that is being written

    @property
    def has_pending(self) -> bool:
        return max(self._num_taken, self.of_message.start) < self.of_message.stop

    def add(self, run: TokenRun) -> None:
        self._ids += run.ids
        self._logprobs += run.logprobs
        self._is_trimmed |= run.is_trimmed

    def take(self) -> list[Any]:
        """Returns the pending logprobs, already encoded: the output keeps them all, and objects take four times the
        memory.
        """
        if not self.has_pending:
            return []
        start, end = max(self._num_taken, self.of_message.start), self.of_message.stop
        self._num_taken = end
        pending = TokenRun(self._ids[start:end], (), 0, self._logprobs[start:end], self._is_trimmed and not start)
        return [msgspec.Raw(encode(entry)) for entry in self._writer.chat_entries(pending, self._count)]


class ResponsesJob(ChatJob):
    names_events = True
    last_line = b""
    reply_copies = 6  # the output's entries, the stored response, and an event that is being encoded

    def __init__(self, caller: Caller, body: ResponsesBody) -> None:
        check_supported(body)
        self._store = caller.responses
        self._conversation = Conversation(body, self._store, caller.claim)
        field_names = {"messages": "input", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}
        if body.max_output_tokens is not None:
            field_names |= {"max_tokens": "max_output_tokens"}
        super().__init__(caller, as_chat(body, self._conversation.messages(body.instructions)), field_names)
        self.envelope = {
            "id": new_response_id(),
            "object": "response",
            "created_at": self.envelope["created"],
            "model": self.envelope["model"],
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "store": body.store and self._store.is_on,
            "temperature": self.params.temperature,
            "top_p": self.params.top_p,
            "reasoning": {"effort": body.reasoning.effort},
            "text": msgspec.Raw(encode({"format": body.text.format or {"type": "text"}})),
            **{name: msgspec.Raw(encode(getattr(body, name))) for name in _ECHOED},
        }
        self._envelope_bytes = 0  # `drop_input` measures it, which happens only for a large request
        self._logprobs = _Logprobs(self.logprobs, self.body.top_logprobs)
        self._num_breaks = 0  # between messages of content
        self._output = Output(self.envelope["id"], self.model.reply_format.call_id, self._logprobs.take)

    def drop_input(self) -> int:
        """Also counts the input, which is stored with the output later, and the fields that the reply echoes."""
        turn, envelope = self._conversation.turn([]), encode(self.envelope)
        self._envelope_bytes = len(envelope)
        return super().drop_input() + parsed_size(turn.items) + turn.total_size + 4 * len(envelope)

    def reply(self, extra: Json) -> Json:
        self._read_output()
        return self._finish() | extra

    def reply_bytes(self) -> int:
        return super().reply_bytes() + self._envelope_bytes

    def event_bytes(self, deltas: list[tuple[int, Delta]]) -> int:
        """Counts the whole reply once generation has finished, because the last events repeat the whole output."""
        return self.reply_bytes() if self.transcripts[0].finish_reason else super().event_bytes(deltas)

    def stream_start(self) -> list[Json]:
        self._output.emit("response.created", {"response": self.envelope})
        self._output.emit("response.in_progress", {"response": self.envelope})
        return self._output.take_events()

    def stream_events(self, changed: list[int], extra: Json) -> Iterator[Json]:
        self._read_output()
        if self.parsers[0].finish_reason:
            self._emit_end(self._finish() | extra)
        yield from self._output.take_events()

    def stream_end(self) -> list[Json]:
        return []

    def stream_failure(self, error_body: Json) -> Iterator[Json]:
        error = {"code": "server_error", "message": error_body["error"]["message"]}
        self._emit_end(self._close("failed", {"error": error}))
        yield from self._output.take_events()

    def usage(self) -> Json:
        usage = super().usage()
        return {
            "input_tokens": usage["prompt_tokens"],
            # OpenAI's client requires cache_write_tokens. It counts billed cache writes, and there are none here.
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self.parsers[0].num_reasoning_tokens},
            "total_tokens": usage["total_tokens"],
        }

    def _read_output(self) -> None:
        segment, parts = self.parsers[0].take()
        if self.body.logprobs:
            self._logprobs.add(segment)
        self._find_logprobs()
        for part in parts:
            self._output.add(part)
            if isinstance(part, Break) and part.kind is Content:
                self._num_breaks += 1
                self._find_logprobs()

    def _find_logprobs(self) -> None:
        if self.body.logprobs:
            self._logprobs.of_message = self.parsers[0].answer_tokens(self._num_breaks)

    def _finish(self) -> Json:
        # An empty reply still needs a message, and a last token without text still needs its logprob.
        if self._output.is_empty or self._logprobs.has_pending:
            self._output.add(Content(""))
        reason = self.parsers[0].finish_reason
        if reason in ("stop", "tool_calls"):
            return self._close("completed", {"completed_at": int(time.time())})
        details = {"reason": "max_output_tokens" if reason == "length" else None}  # OpenAI has no reason for an abort
        return self._close("incomplete", {"incomplete_details": details})

    def _close(self, status: str, details: Json) -> Json:
        """Builds the final response, and stores it before it is sent, so that a follow-up request always finds it."""
        self._output.close("completed" if status == "completed" else "incomplete")
        output = self._output.items
        response = self.envelope | {"status": status, "output": output, "usage": self.usage()} | details
        if response["store"]:
            turn = self._conversation.turn(output)
            response["store"] = self._store.put(self.envelope["id"], msgspec.json.encode(response), turn)
        return response

    def _emit_end(self, response: Json) -> None:
        self._output.emit(f"response.{response['status']}", {"response": response})
