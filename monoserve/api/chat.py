"""POST /v1/chat/completions."""

from typing import Any

import msgspec
from aiohttp import web

from monoserve.api.caller import Caller
from monoserve.api.choices import ChoicesReply
from monoserve.api.encoding import GAP, Json, LazyList, event, in_event
from monoserve.api.job import Job
from monoserve.api.neutral import Calls, NeutralRequest, chat_of, options_of
from monoserve.api.reply import TokenEncoder
from monoserve.api.respond import respond
from monoserve.api.wire import ChatBody
from monoserve.core.errors import InvalidRequest
from monoserve.text.replies.parts import Arguments, Break, Call, Content, Part, Reasoning
from monoserve.text.transcript import Segment


async def create(http: web.Request) -> web.StreamResponse:
    return await respond(http, ChatBody, ChatReply)


def _neutral(body: ChatBody) -> NeutralRequest:
    if body.echo:
        raise InvalidRequest("a chat cannot echo; use prompt_logprobs here, or echo on /v1/completions", "echo")
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs: true", "top_logprobs")
    sampling = {"max_tokens": body.max_completion_tokens, "logprobs": body.top_logprobs if body.logprobs else None}
    names = {"logprobs": "top_logprobs", "max_tokens": "max_completion_tokens"}
    sent = {field: name for field, name in names.items() if sampling[field] is not None}
    return NeutralRequest(msgspec.structs.replace(chat_of(body), calls=_calls(body)), options_of(body), sampling, sent)


def _calls(body: ChatBody) -> Calls:
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, str):
        return Calls(choice, None, parallel)
    if choice.type == "function" and choice.function:
        return Calls("required", [choice.function.name], is_named=True)
    if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        return Calls(allowed.mode, [tool.function.name for tool in allowed.tools], parallel)
    raise InvalidRequest(f"a tool_choice of type {choice.type} needs `{choice.type}`", "tool_choice")


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, caller: Caller, body: ChatBody) -> None:
        super().__init__(Job(caller, _neutral(body)))
        self._shows_reasoning = body.include_reasoning
        self._is_named = _calls(body).is_named  # OpenAI's finish reason is then `stop`
        self._num_opened = 0

    def prepare(self) -> None:
        self._num_calls = [0] * len(self.job.requests)

    def chunks(self, index: int) -> list[Json]:
        """Returns one chunk for each part, because many clients read only one field of a delta.

        The last chunk carries the logprobs and token ids.
        """
        segment, parts = self.job.parsers[index].take()
        chunks = self._open_up_to(index) if segment.is_first else []
        *earlier, last = self._deltas(index, parts) or [self._empty_delta()]
        chunks += [_chunk(index, delta) for delta in earlier]
        chunks.append({"choices": [self._choice(index, segment, {"delta": last})]})
        return chunks

    def _empty_delta(self) -> Json:
        # Clients written for vLLM concatenate a plain chat's `content` without checking for null. Other clients take
        # any `content` as the end of the reasoning.
        return {"content": ""} if self.job.is_text_only else {}

    def token_encoder(self) -> TokenEncoder | None:
        if not self.has_only_text:
            return None
        if self.job.is_text_only:
            return self.text_encoder({"delta": {"content": GAP}})
        parser, (head, tail) = self.job.parsers[0], self.around_gap({"delta": GAP})

        def encode_parsed(tokens: list[int]) -> bytes:
            *earlier, last = self._deltas(0, parser.pass_through(tokens)) or [{}]
            data = head + in_event(last) + tail
            if earlier:
                return b"".join(event(self.envelope | _chunk(0, delta) | self.no_usage) for delta in earlier) + data
            return data

        return encode_parsed

    def choices(self) -> Json:
        # Not lazy, because the usage needs the reasoning token counts.
        taken = [parser.take() for parser in self.job.parsers]

        def make_choice(index: int) -> Json:
            segment, parts = taken[index]
            return self._choice(index, segment, {"message": _collect(self._deltas(index, parts))})

        return {"choices": LazyList(range(len(taken)), make_choice, batch=1), **self.about_prompt(0)}

    def _open_up_to(self, index: int) -> list[Json]:
        """Returns the opening chunks of all unopened choices up to `index`.

        OpenAI's client orders choices by the arrival of their first chunks, and ignores their index.
        """
        unopened, self._num_opened = range(self._num_opened, index + 1), max(self._num_opened, index + 1)
        return [_chunk(each, {"role": "assistant", "content": ""}) | self.about_prompt(each) for each in unopened]

    def _deltas(self, index: int, parts: list[Part]) -> list[Json]:
        if not self._shows_reasoning:
            parts = [part for part in parts if not isinstance(part, Reasoning) and part != Break(Reasoning)]
        return [self._delta(index, part) for part in parts]

    def _delta(self, index: int, part: Part) -> Json:
        match part:
            case Content():
                return {"content": part.text}
            case Reasoning():
                return {"reasoning": part.text}
            case Break():
                return self._delta(index, part.kind("\n"))
            case Call():
                self._num_calls[index] += 1
                function = {"name": part.name, "arguments": ""}
                call: Json = {"id": self.job.model.reply_format.call_id(), "type": "function", "function": function}
            case Arguments():
                call = {"function": {"arguments": part.text}}
        return {"tool_calls": [{"index": self._num_calls[index] - 1, **call}]}

    def _choice(self, index: int, segment: Segment, content: Json) -> Json:
        count = self.job.params.logprobs
        choice = self.choice(index, segment, content, None if count is None else self.logprobs.for_chat(segment, count))
        if self.job.parsers[index].has_called and not self._is_named:
            choice["finish_reason"] = "tool_calls"
        return choice


def _chunk(index: int, delta: Json) -> Json:
    return {"choices": [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}]}


def _collect(deltas: list[Json]) -> Json:
    """Merges deltas into one message, as a streaming client would."""
    message: dict[str, Any] = {"role": "assistant", "content": None if deltas else ""}
    for field, value in (item for delta in deltas for item in delta.items()):
        if field != "tool_calls":
            message[field] = (message.get(field) or "") + value
        elif "id" in (call := value[0]):
            del call["index"]
            message.setdefault(field, []).append(call)
        else:
            message[field][-1]["function"]["arguments"] += call["function"]["arguments"]
    return message
