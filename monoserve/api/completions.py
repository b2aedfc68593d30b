"""POST /v1/completions."""

from array import array
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from monoserve.api.caller import Caller
from monoserve.api.encoding import Json, LazyList
from monoserve.api.job import Job
from monoserve.api.respond import respond
from monoserve.api.wire import CompletionBody
from monoserve.core.errors import InvalidRequest
from monoserve.text.encoder import PromptLimits
from monoserve.text.transcript import TokenRun, decode_prompt

_ECHO_COPIES = 16  # bytes for each echoed character, which is held as text, in a choice, and as JSON


async def create(http: web.Request) -> web.StreamResponse:
    return await respond(http, CompletionBody, CompletionJob)


class CompletionJob(Job):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"
    prompt_field = "prompt"
    default_max_tokens = 16
    body: CompletionBody

    def __init__(self, caller: Caller, body: CompletionBody) -> None:
        given = {"logprobs": body.logprobs}
        if body.echo and body.logprobs is not None and (body.prompt_logprobs or 0) >= 0:
            given["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        self._sent = _list_prompts(body.prompt)
        super().__init__(caller, body, given, {})

    @property
    def is_echoing(self) -> bool:
        return self.body.echo

    def tokenize(self, limits: PromptLimits) -> Sequence[Sequence[int]]:
        prompts = self._sent
        self.model.engine.admission.check_choices(len(prompts), self.params.n)
        if not isinstance(prompts[0], str):
            return [ids[limits.kept(len(ids))] for ids in prompts]
        if not all(prompts):  # if the tokenizer adds a BOS token, an empty text would pass as a prompt
            raise InvalidRequest("prompt is empty; send some text", "prompt")
        packed, cache = [], self.pieces
        for text in prompts:
            packed.append(self.model.tokenizer.encode_prompt(text, self.body.add_special_tokens, limits, cache))
            if limits.max_tokens is not None and len(packed[-1]) > limits.max_tokens:
                break  # admission will refuse this prompt, so the rest need not be tokenised
        return packed

    def prepare_reply(self) -> None:
        # For each prompt: the echoed text that its choices begin with, and that text split by token.
        self._echoes = [self._echo(i) if self.body.echo else ("", []) for i in range(len(self._sent))]

    def drop_input(self) -> int:
        self.body.prompt = self._sent = ()
        return super().drop_input()

    def chunks(self, index: int) -> list[Json]:
        return [{"choices": [self._choice(index)]}]

    def place_of_text(self, event: Json) -> tuple[Json, str]:
        return event["choices"][0], "text"

    def choices(self) -> Json:
        return {"choices": LazyList(range(len(self.transcripts)), self._choice, batch=1)}

    def _choice(self, index: int) -> Json:
        segment = self.transcripts[index].take()
        echoed, pieces = self._echoes[index // self.params.n]
        logprobs = None
        if (count := self.body.logprobs) is not None:
            runs = [*self._echoed_runs(index), segment] if pieces and segment.is_first else [segment]
            logprobs = self.logprobs.for_completion(runs, len(echoed), count)
        if not segment.is_first:
            return self.choice(index, segment, {"text": segment.text}, logprobs)
        return self.choice(index, segment, {"text": echoed + segment.text}, logprobs) | self.about_prompt(index)

    def _echoed_runs(self, index: int) -> list[TokenRun]:
        """Returns the prompt's first token, which has no logprob, and the others. Their text ends at offset 0."""
        (echoed, pieces), prompt = self._echoes[index // self.params.n], self.requests[index].prompt
        scores = self.transcripts[index].prompt_logprobs
        return [
            TokenRun(prompt[:1], pieces[:1], -len(echoed), (), is_trimmed=False),
            TokenRun(prompt[1:], pieces[1:], len(pieces[0]) - len(echoed), scores, is_trimmed=False),
        ]

    def _echo(self, number: int) -> tuple[str, Sequence[str]]:
        sent, tokenizer = self._sent[number], self.model.tokenizer
        if isinstance(sent, str):
            pieces = tokenizer.split(sent, self.body.add_special_tokens, self.limits())
        else:
            pieces = decode_prompt(tokenizer, self.requests[number * self.params.n].prompt)
        length = sum(map(len, pieces))
        self.caller.claim.grow(_ECHO_COPIES * length, "echo")
        self.footprint.prompt_reply_bytes += length * self.params.n
        return "".join(pieces), pieces


def _list_prompts(prompt: str | Sequence[Any]) -> Sequence[Any]:
    """Returns the `prompt` field as a list of prompts, each a text or a list of token ids."""
    if isinstance(prompt, str | array):
        return [prompt]
    kinds = set(map(type, prompt))
    if len(kinds) > 1:
        raise InvalidRequest(
            "prompt must be a text, a list of token ids, or a list of either, without mixing", "prompt"
        )
    return [prompt] if kinds <= {int} else prompt
