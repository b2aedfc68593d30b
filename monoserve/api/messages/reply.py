"""POST /v1/messages and /v1/messages/count_tokens: the reply, its stream events, and the shape of errors."""

from collections.abc import Iterator

import msgspec
from aiohttp import web

from monoserve.api.blocks import Block, BlocksReply
from monoserve.api.caller import Caller
from monoserve.api.encoding import Json, json_response
from monoserve.api.job import Job
from monoserve.api.messages.conversation import signature_of
from monoserve.api.messages.request import neutral
from monoserve.api.messages.wire import MessagesBody
from monoserve.api.respond import count_prompt, respond
from monoserve.core.errors import BadImage, InvalidRequest, PromptTooLong
from monoserve.text.replies.json_text import is_json_object
from monoserve.text.replies.parts import Call, Content, Reasoning
from monoserve.text.transcript import Segment

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


async def create(http: web.Request) -> web.StreamResponse:
    return await respond(http, MessagesBody, MessagesReply)


async def count_tokens(http: web.Request) -> web.Response:
    count = await count_prompt(http, MessagesBody, MessagesReply)
    return json_response({"input_tokens": count, "context_management": {"original_input_tokens": count}})


def anthropic_error(error: Exception, status: int, message: str) -> Json:
    if isinstance(error, PromptTooLong):  # Claude Code compacts its conversation when it sees these words
        message = f"prompt is too long: {error.length} tokens > {error.limit - 1} maximum"
        message += "" if error.is_exact else " (the count stopped there)"
    elif isinstance(error, BadImage):
        # When Claude Code sees these words, it takes the image out of its conversation. After any other refusal it
        # keeps the image, so every later turn would be refused too.
        message = f"{error.name}: Could not process image, because it{message.removeprefix(error.name)}"
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    described: Json = {"type": kind, "message": message}
    if isinstance(error, InvalidRequest) and error.field == "thread":
        # The SDK's tool runner asks for a thread by default. After this code, it sends whole conversations instead.
        described["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": described}


class _ContentBlock(Block):
    def start(self, block: Json) -> None:
        self.events.append({"type": "content_block_start", "index": self.index, "content_block": block})

    def delta_event(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self.index, "delta": delta}

    def stop(self, block: Json) -> Json:
        self.events.append({"type": "content_block_stop", "index": self.index})
        return block


class _Text(_ContentBlock):
    def open(self) -> None:
        self.start({"type": "text", "text": ""})

    def delta(self, text: str | msgspec.Raw) -> Json:
        return self.delta_event({"type": "text_delta", "text": text})

    def close(self, is_cut: bool) -> Json:
        return self.stop({"type": "text", "text": self.text})


class _Thinking(_ContentBlock):
    def __init__(self, index: int, events: list[Json], is_omitted: bool) -> None:
        super().__init__(index, events)
        self._is_omitted = is_omitted

    def open(self) -> None:
        self.start({"type": "thinking", "thinking": "", "signature": ""})

    def delta(self, text: str | msgspec.Raw) -> Json:
        # An empty delta still tells the client that the stream is alive.
        return self.delta_event({"type": "thinking_delta", "thinking": "" if self._is_omitted else text})

    def close(self, is_cut: bool) -> Json:
        shown, omitted = ("", self.text) if self._is_omitted else (self.text, "")
        signature = signature_of(omitted)
        self.events.append(self.delta_event({"type": "signature_delta", "signature": signature}))
        return self.stop({"type": "thinking", "thinking": shown, "signature": signature})


class _ToolUse(_ContentBlock):
    def __init__(self, index: int, events: list[Json], name: str, call_id: str) -> None:
        super().__init__(index, events)
        self._use = {"type": "tool_use", "id": call_id, "name": name}

    def open(self) -> None:
        self.start(self._use | {"input": {}})

    def delta(self, text: str | msgspec.Raw) -> Json:
        return self.delta_event({"type": "input_json_delta", "partial_json": text})

    def close(self, is_cut: bool) -> Json:
        """The input must be an object, so the text of a broken call is wrapped in one."""
        text = self.text
        return self.stop(self._use | {"input": msgspec.Raw(text) if is_json_object(text) else {"INVALID_JSON": text}})


class MessagesReply(BlocksReply):
    copies = 4  # a block's pieces, the finished block, its signature, and an event that is being encoded
    error_shape = staticmethod(anthropic_error)

    def __init__(self, caller: Caller, body: MessagesBody) -> None:
        job = Job(caller, neutral(body, caller.service.model.max_model_len))
        envelope = {"id": f"msg_{job.request_id}", "type": "message", "role": "assistant", "model": job.model_name}
        super().__init__(job, envelope)
        # The other values ask for titles or notes in place of the reasoning, and an open model writes none.
        self._omits_thinking = body.thinking is not None and body.thinking.display not in (None, "summarized")
        self._max_tokens = body.max_tokens

    def make_block(self, first: Reasoning | Content | Call) -> Block:
        index = len(self.blocks)
        if isinstance(first, Call):
            return _ToolUse(index, self.events, first.name, self.job.model.reply_format.call_id())
        if isinstance(first, Reasoning):
            return _Thinking(index, self.events, self._omits_thinking)
        return _Text(index, self.events)

    def whole(self, extra: Json) -> Json:
        ending = self._ending(self._read())
        return self.envelope | {"content": self.blocks, **ending, "usage": self._usage()} | extra

    def stream_events(self, changed: list[int], extra: Json) -> list[Json]:
        """The message starts with its first token, since only then is it known how much of the prompt was cached."""
        segment = self._read()
        if segment.is_first:
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            message = self.envelope | empty | {"usage": self._usage(has_output=False)}
            self.events.insert(0, {"type": "message_start", "message": message})
        if segment.finish_reason:
            versions = {name: value for name, value in self.envelope.items() if name.startswith("weight_version")}
            last = {"type": "message_delta", "delta": self._ending(segment), "usage": self._usage()}
            self.events += [last | versions | extra, {"type": "message_stop"}]
        return self.take_events()

    def stream_failure(self, error_body: Json) -> Iterator[Json]:
        """The open block stays open, because a client may run a call as soon as its block has stopped."""
        yield from self.take_events()
        yield error_body

    def _read(self) -> Segment:
        segment, parts = self.job.parsers[0].take()
        for part in parts:
            self.add(part)
        if segment.finish_reason:
            self.close_block()
        return segment

    def _ending(self, last: Segment) -> Json:
        job, sequence = self.job, None
        if last.finish_reason == "length":
            is_full = len(job.requests[0].prompt) + job.transcripts[0].num_tokens >= job.model.max_model_len
            is_asked = job.transcripts[0].num_tokens == self._max_tokens
            reason = "model_context_window_exceeded" if is_full and not is_asked else "max_tokens"
        elif last.finish_reason != "stop":
            reason = "pause_turn"  # an operator aborted it, and this is the word for a turn that can be taken up again
        elif job.parsers[0].has_called:
            reason = "tool_use"
        elif isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self, has_output: bool = True) -> Json:
        prompt, cached, output, reasoning = self.job.usage()
        usage: Json = {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,  # it counts billed writes, and there are none here
            "output_tokens": output * has_output,
        }
        return usage | ({"output_tokens_details": {"thinking_tokens": reasoning}} if has_output else {})
