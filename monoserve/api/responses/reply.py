"""The /v1/responses routes. The reply that is not streamed is the response that a stream's last event holds."""

import time
from collections.abc import Iterator
from typing import Any

import msgspec
from aiohttp import web

from monoserve.api.blocks import Block, BlocksReply
from monoserve.api.caller import CALLER, Caller
from monoserve.api.encoding import Json, encode, json_response
from monoserve.api.job import Job
from monoserve.api.large_json import parsed_size
from monoserve.api.logprobs import LogprobsWriter
from monoserve.api.respond import count_prompt, respond
from monoserve.api.response_store import new_response_id
from monoserve.api.responses.conversation import Conversation, referenced_bytes
from monoserve.api.responses.items import CALL_ITEMS, MessageItem, ReasoningItem
from monoserve.api.responses.request import neutral
from monoserve.api.responses.tools import ToolName, Tools, is_hosted
from monoserve.api.responses.wire import ResponsesBody
from monoserve.core.errors import InvalidRequest
from monoserve.core.outputs import Delta, Logprobs
from monoserve.text.replies.parts import Break, Call, Content, Reasoning
from monoserve.text.transcript import TokenRun

_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "tool_choice",
    "top_logprobs",
    "truncation",
)


async def create(http: web.Request) -> web.StreamResponse:
    store = http[CALLER].responses
    return await respond(http, ResponsesBody, ResponsesReply, lambda body: referenced_bytes(body, store))


async def count_tokens(http: web.Request) -> web.Response:
    store = http[CALLER].responses
    count = await count_prompt(http, ResponsesBody, ResponsesReply, lambda body: referenced_bytes(body, store))
    return json_response({"object": "response.input_tokens", "input_tokens": count})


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

    This is separate from the reply so that the reply and its open item form no reference cycle.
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


class ResponsesReply(BlocksReply):
    numbers_events = True
    copies = 6  # the output's entries, the stored response, and an event that is being encoded

    def __init__(self, caller: Caller, body: ResponsesBody) -> None:
        self._store = caller.responses
        self._conversation, tools = Conversation(body, self._store, caller.claim), Tools(body.tools)
        job = Job(caller, neutral(body, self._conversation, tools))
        text = {"format": body.text.format or {"type": "text"}, "verbosity": body.text.verbosity or "medium"}
        envelope: Json = {
            "id": new_response_id(),
            "object": "response",
            "created_at": int(time.time()),
            "model": job.model_name,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "store": body.store and self._store.is_on,
            "temperature": job.params.temperature,
            "top_p": job.params.top_p,
            "reasoning": {"effort": body.reasoning.effort},
            "text": msgspec.Raw(encode(text)),
            "tools": msgspec.Raw(encode([tool for tool in body.tools if not is_hosted(tool)])),
            **{name: msgspec.Raw(encode(getattr(body, name))) for name in _ECHOED},
        }
        super().__init__(job, envelope)
        self._tool_names = tools.names
        self._envelope_bytes = 0  # `kept_bytes` measures it, which happens only for a large request
        self._logprobs = None
        if (count := job.params.logprobs) is not None:
            self._logprobs = _Logprobs(LogprobsWriter(job.model.tokenizer, body.return_tokens_as_token_ids), count)
        self._num_breaks = 0  # between messages of content

    def kept_bytes(self) -> int:
        """Counts the input, which is stored with the output later, and the fields that the reply echoes."""
        turn, envelope = self._conversation.turn([]), encode(self.envelope)
        self._envelope_bytes = len(envelope)
        return parsed_size(turn.items) + turn.total_text_bytes + 4 * len(envelope)  # the job counts the files

    def make_block(self, first: Reasoning | Content | Call) -> Block:
        place = len(self.blocks), self.events, self.envelope["id"]
        if isinstance(first, Call):
            tool = self._tool_names.get(first.name) or ToolName("function", first.name)
            return CALL_ITEMS[tool.type](*place, tool, self.job.model.reply_format.call_id())
        if isinstance(first, Reasoning):
            return ReasoningItem(*place)
        return MessageItem(*place, self._logprobs.take if self._logprobs else None)

    def whole(self, extra: Json) -> Json:
        self._read()
        return self._finish() | extra

    def whole_bytes(self) -> int:
        return super().whole_bytes() + self._envelope_bytes

    def event_bytes(self, deltas: list[tuple[int, Delta]]) -> int:
        """Counts the whole reply once generation has finished, because the last events repeat the whole output."""
        return self.whole_bytes() if self.job.transcripts[0].finish_reason else super().event_bytes(deltas)

    def stream_start(self) -> list[Json]:
        self.events += [{"type": f"response.{step}", "response": self.envelope} for step in ("created", "in_progress")]
        return self.take_events()

    def stream_events(self, changed: list[int], extra: Json) -> Iterator[Json]:
        self._read()
        if self.job.transcripts[0].finish_reason:
            self._emit_end(self._finish() | extra)
        yield from self.take_events()

    def stream_failure(self, error_body: Json) -> Iterator[Json]:
        error = {"code": "server_error", "message": error_body["error"]["message"]}
        self._emit_end(self._close("failed", {"error": error}))
        yield from self.take_events()

    def _read(self) -> None:
        segment, parts = self.job.parsers[0].take()
        if self._logprobs:
            self._logprobs.add(segment)
        self._find_logprobs()
        for part in parts:
            self.add(part)
            if isinstance(part, Break) and part.kind is Content:
                self._num_breaks += 1
                self._find_logprobs()

    def _find_logprobs(self) -> None:
        if self._logprobs:
            self._logprobs.of_message = self.job.parsers[0].answer_tokens(self._num_breaks)

    def _finish(self) -> Json:
        # An empty reply still needs a message, and a last token without text still needs its logprob.
        if self.is_empty or (self._logprobs and self._logprobs.has_pending):
            self.add(Content(""))
        reason = self.job.transcripts[0].finish_reason
        if reason == "stop":
            return self._close("completed", {"completed_at": int(time.time())})
        details = {"reason": "max_output_tokens" if reason == "length" else None}  # OpenAI has no reason for an abort
        return self._close("incomplete", {"incomplete_details": details})

    def _close(self, status: str, details: Json) -> Json:
        """Builds the final response, and stores it before it is sent, so that a follow-up request always finds it."""
        self.close_block(is_cut=status != "completed")
        response = self.envelope | {"status": status, "output": self.blocks, "usage": self._usage()} | details
        if response["store"]:
            turn = self._conversation.turn(self.blocks)
            response["store"] = self._store.put(self.envelope["id"], msgspec.json.encode(response), turn)
        return response

    def _usage(self) -> Json:
        prompt, cached, output, reasoning = self.job.usage()
        return {
            "input_tokens": prompt,
            # OpenAI's client requires cache_write_tokens. It counts billed cache writes, and there are none here.
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + output,
        }

    def _emit_end(self, response: Json) -> None:
        self.events.append({"type": f"response.{response['status']}", "response": response})
