"""POST /v1/chat/completions."""

from collections.abc import Mapping, Sequence
from typing import Any

from aiohttp import web

from monoserve.api.caller import Caller
from monoserve.api.encoding import Json, LazyList, encode
from monoserve.api.job import Job
from monoserve.api.large_json import parsed_size
from monoserve.api.messages import chat_prompt
from monoserve.api.reply_spec import callable_tools, content_source, names_a_tool
from monoserve.api.respond import respond
from monoserve.api.wire import ChatBody
from monoserve.core.errors import InvalidRequest
from monoserve.text.choice_parser import ChoiceParser
from monoserve.text.encoder import PromptLimits
from monoserve.text.grammars.compiler import GrammarText
from monoserve.text.replies.parts import Arguments, Break, Call, Content, Part, Reasoning
from monoserve.text.replies.reply_format import markers_of
from monoserve.text.replies.spec import ReplySpec
from monoserve.text.transcript import Segment


async def create(http: web.Request) -> web.StreamResponse:
    return await respond(http, ChatBody, ChatJob)


class ChatJob(Job):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_field = "messages"
    default_max_tokens = None
    body: ChatBody

    def __init__(self, caller: Caller, body: ChatBody, field_names: Mapping[str, str] | None = None) -> None:
        if body.echo:
            raise InvalidRequest("a chat cannot echo; use prompt_logprobs here, or echo on /v1/completions", "echo")
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs: true", "top_logprobs")
        given = {"max_tokens": body.max_completion_tokens, "logprobs": body.top_logprobs if body.logprobs else None}
        names = {"logprobs": "top_logprobs", "max_tokens": "max_completion_tokens"}
        sent = {field: name for field, name in names.items() if given[field] is not None}
        super().__init__(caller, body, given, {**sent, **(field_names or {})})

    def tokenize(self, limits: PromptLimits) -> list[Sequence[int]]:
        model, body = self.model, self.body
        tools, must_call = callable_tools(body)
        content, content_field = content_source(body, model.compact_json)
        _, tokens, thinking = chat_prompt(model, body, limits, self.pieces)
        parallel = body.parallel_tool_calls and not names_a_tool(body)
        self._spec = ReplySpec(tools, must_call, parallel, content, thinking, bool(body.tools) and not tools)
        self._grammar_field = content_field if content and not must_call else "tools"
        # Under a grammar the first token's leading space is part of the match, so it must stay in the text.
        self.starts_text = not body.continue_final_message and not self._spec.constrained
        self._is_text_only = not tools and thinking == "closed" and model.reply_format.header_end is None
        if not self._is_text_only:
            self.markers = markers_of(model.reply_format, model.tokenizer.special_token)
        return [tokens]

    def make_grammar(self) -> GrammarText | None:
        sources = self.model.reply_format.grammar(self._spec, self.model.tokenizer.special_token)
        return GrammarText.of(sources, self._grammar_field) if sources else None

    def prepare_reply(self) -> None:
        self._spec = self._spec.for_reading()
        self._is_named = names_a_tool(self.body)
        self._num_calls = [0] * len(self.requests)
        self._num_opened = 0

    def start(self) -> None:
        super().start()
        self.parsers = [
            ChoiceParser(transcript, self.model.reply_format, self._spec, self._is_named)
            for transcript in self.transcripts
        ]

    def drop_input(self) -> int:
        body, tool_bytes = self.body, parsed_size(encode(self.body.tools)) if self._spec.tools else 0
        body.messages, body.tools, body.tool_choice, body.chat_template_kwargs = [], [], "auto", {}
        return super().drop_input() + tool_bytes

    def chunks(self, index: int) -> list[Json]:
        """Returns one chunk for each part, because many clients read only one field of a delta.

        The last chunk carries the logprobs and token ids.
        """
        segment, deltas = self._take(index)
        # Clients written for vLLM concatenate a plain chat's `content` without checking for null. Other clients take
        # any `content` as the end of the reasoning.
        *earlier, last = deltas or [{"content": ""} if self._is_text_only else {}]
        chunks = self._open_up_to(index) if segment.is_first else []
        chunks += [_chunk(index, delta) for delta in earlier]
        chunks.append({"choices": [self._choice(index, segment, {"delta": last})]})
        return chunks

    @property
    def is_plain(self) -> bool:
        return self._is_text_only and not self.names_events and super().is_plain  # named events are numbered

    def place_of_text(self, event: Json) -> tuple[Json, str]:
        return event["choices"][0]["delta"], "content"

    def choices(self) -> Json:
        # Not lazy, because the usage needs the reasoning token counts.
        taken = [self._take(index) for index in range(len(self.parsers))]

        def make_choice(index: int) -> Json:
            segment, deltas = taken[index]
            return self._choice(index, segment, {"message": _collect(deltas)})

        return {"choices": LazyList(range(len(taken)), make_choice, batch=1), **self.about_prompt(0)}

    def usage(self) -> Json:
        if not self.model.reply_format.reasons:
            return super().usage()
        count = sum(parser.num_reasoning_tokens for parser in self.parsers)
        return super().usage() | {"completion_tokens_details": {"reasoning_tokens": count}}

    def _open_up_to(self, index: int) -> list[Json]:
        """Returns the opening chunks of all unopened choices up to `index`.

        OpenAI's client orders choices by the arrival of their first chunks, and ignores their index.
        """
        unopened, self._num_opened = range(self._num_opened, index + 1), max(self._num_opened, index + 1)
        return [_chunk(each, {"role": "assistant", "content": ""}) | self.about_prompt(each) for each in unopened]

    def _take(self, index: int) -> tuple[Segment, list[Json]]:
        segment, parts = self.parsers[index].take()
        if not self.body.include_reasoning:
            parts = [part for part in parts if not isinstance(part, Reasoning) and part != Break(Reasoning)]
        return segment, [self._delta(index, part) for part in parts]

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
                call: Json = {"id": self.model.reply_format.call_id(), "type": "function", "function": function}
            case Arguments():
                call = {"function": {"arguments": part.text}}
        return {"tool_calls": [{"index": self._num_calls[index] - 1, **call}]}

    def _choice(self, index: int, segment: Segment, content: Json) -> Json:
        logprobs = self.logprobs.for_chat(segment, self.body.top_logprobs) if self.body.logprobs else None
        return self.choice(index, segment, content, logprobs) | {"finish_reason": self.parsers[index].finish_reason}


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
