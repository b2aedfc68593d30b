"""POST /v1/chat/completions."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Self

from aiohttp import web

from monoserve.api.job import Job, Json
from monoserve.api.messages import chat_prompt
from monoserve.api.respond import respond
from monoserve.api.service import SERVICE, Service
from monoserve.api.wire import ChatBody
from monoserve.core.errors import InvalidRequest
from monoserve.text.transcript import Segment


async def chat_completions(http: web.Request) -> web.StreamResponse:
    return await respond(http, ChatBody, lambda body: ChatJob(http.app[SERVICE], body, http.headers))


class ChatJob(Job):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_field = "messages"
    default_max_tokens = None
    body: ChatBody

    def __init__(self, service: Service, body: ChatBody, headers: Mapping[str, str]) -> None:
        if body.echo:
            raise InvalidRequest("a chat cannot echo; use prompt_logprobs here, or echo on /v1/completions", "echo")
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs: true", "top_logprobs")
        given = {"max_tokens": body.max_completion_tokens, "logprobs": body.top_logprobs if body.logprobs else None}
        self._given = given
        with self._in_own_words():
            super().__init__(service, body, headers, given)

    def admit(self) -> Self:
        with self._in_own_words():
            return super().admit()

    def tokenize(self) -> list[list[int]]:
        body, effort = self.body, self.body.reasoning_effort
        thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        prompt = chat_prompt(
            self.model,
            body.messages,
            add_generation_prompt=body.add_generation_prompt,
            add_special_tokens=body.add_special_tokens,
            variables=thinking | body.chat_template_kwargs,
        )
        return [prompt]

    def chunks(self, index: int, segment: Segment) -> list[Json]:
        chunk = {"choices": [self._choice(index, segment, {"delta": {"content": segment.text}})]}
        if not segment.is_first:
            return [chunk]
        # The role has a chunk of its own, as clients expect.
        role = {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"choices": [role], **self.about_prompt(index)}, chunk]

    def reply(self, segments: list[Segment]) -> Json:
        choices = [
            self._choice(index, segment, {"message": {"role": "assistant", "content": segment.text}})
            for index, segment in enumerate(segments)
        ]
        return {"choices": choices, **self.about_prompt(0)}

    @contextmanager
    def _in_own_words(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequest as error:
            spelled = {"logprobs": "top_logprobs", "max_tokens": "max_completion_tokens"}
            if (field := error.field) not in spelled or self._given[field] is None:
                raise
            raise InvalidRequest(str(error).replace(field, spelled[field], 1), spelled[field]) from None

    def _choice(self, index: int, segment: Segment, content: Json) -> Json:
        return self.choice(
            index, segment, content, self.logprobs.for_chat(segment.tokens) if self.body.logprobs else None
        )
