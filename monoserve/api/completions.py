"""POST /v1/completions."""

from array import array
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from monoserve.api.caller import Caller
from monoserve.api.choices import ChoicesReply
from monoserve.api.encoding import GAP, Json, LazyList
from monoserve.api.job import Job
from monoserve.api.neutral import NeutralRequest, Prompts, options_of
from monoserve.api.reply import TokenEncoder
from monoserve.api.respond import respond
from monoserve.api.wire import CompletionBody
from monoserve.core.errors import InvalidRequest
from monoserve.text.transcript import TokenRun, decode_prompt

_ECHO_COPIES = 16  # bytes for each echoed character, which is held as text, in a choice, and as JSON


async def create(http: web.Request) -> web.StreamResponse:
    return await respond(http, CompletionBody, CompletionReply)


def _neutral(body: CompletionBody) -> NeutralRequest:
    sampling = {"logprobs": body.logprobs}
    if body.echo and body.logprobs is not None and (body.prompt_logprobs or 0) >= 0:
        sampling["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
    prompts = Prompts(_list_prompts(body.prompt), body.add_special_tokens)
    return NeutralRequest(prompts, options_of(body), sampling, default_max_tokens=16)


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


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, caller: Caller, body: CompletionBody) -> None:
        super().__init__(Job(caller, _neutral(body)), body.echo)
        self._is_echoing = body.echo

    def prepare(self) -> None:
        prompts = self.job.input
        assert isinstance(prompts, Prompts)
        # For each prompt: the echoed text that its choices begin with, and that text split by token.
        self._echoes = [self._echo(prompts, i) if self._is_echoing else ("", []) for i in range(len(prompts.each))]

    def chunks(self, index: int) -> list[Json]:
        return [{"choices": [self._choice(index)]}]

    def token_encoder(self) -> TokenEncoder | None:
        return self.text_encoder({"text": GAP}) if self.has_only_text else None

    def choices(self) -> Json:
        return {"choices": LazyList(range(len(self.job.transcripts)), self._choice, batch=1)}

    def _choice(self, index: int) -> Json:
        segment, params = self.job.transcripts[index].take(), self.job.params
        echoed, pieces = self._echoes[index // params.n]
        logprobs = None
        if params.logprobs is not None:
            runs = [*self._echoed_runs(index), segment] if pieces and segment.is_first else [segment]
            logprobs = self.logprobs.for_completion(runs, len(echoed), params.logprobs)
        if not segment.is_first:
            return self.choice(index, segment, {"text": segment.text}, logprobs)
        return self.choice(index, segment, {"text": echoed + segment.text}, logprobs) | self.about_prompt(index)

    def _echoed_runs(self, index: int) -> list[TokenRun]:
        """Returns the prompt's first token, which has no logprob, and the others. Their text ends at offset 0."""
        job = self.job
        (echoed, pieces), prompt = self._echoes[index // job.params.n], job.requests[index].prompt
        scores = job.transcripts[index].prompt_logprobs
        return [
            TokenRun(prompt[:1], pieces[:1], -len(echoed), (), is_trimmed=False),
            TokenRun(prompt[1:], pieces[1:], len(pieces[0]) - len(echoed), scores, is_trimmed=False),
        ]

    def _echo(self, prompts: Prompts, number: int) -> tuple[str, Sequence[str]]:
        job, sent = self.job, prompts.each[number]
        if isinstance(sent, str):
            pieces = job.model.tokenizer.split(sent, prompts.add_special_tokens, job.limits())
        else:
            pieces = decode_prompt(job.model.tokenizer, job.requests[number * job.params.n].prompt)
        length = sum(map(len, pieces))
        job.caller.claim.grow(_ECHO_COPIES * length, "echo")
        job.footprint.prompt_reply_bytes += length * job.params.n
        return "".join(pieces), pieces
