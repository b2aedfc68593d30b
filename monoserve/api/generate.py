"""POST /inference/v1/generate, which takes token ids and returns token ids, as trainers want."""

import msgspec
from aiohttp import web

from monoserve.api import bodies
from monoserve.api.caller import Caller
from monoserve.api.choices import ChoicesReply
from monoserve.api.encoding import GAP, Json, LazyList, encode
from monoserve.api.job import Job
from monoserve.api.neutral import NeutralRequest, Prompts, options_of
from monoserve.api.reply import TokenEncoder
from monoserve.api.respond import respond
from monoserve.api.wire import GenerateBody, SamplingBody
from monoserve.core.sampling import SamplingParams

# A trainer assumes the model's own distribution, so generation_config.json must not narrow it.
_SHAPING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
_PLAIN_SAMPLING = {name: getattr(SamplingParams, name) for name in _SHAPING}


async def create(http: web.Request) -> web.StreamResponse:
    return await respond(http, GenerateBody, GenerateReply)


def _neutral(body: GenerateBody) -> NeutralRequest:
    if body.features:
        raise bodies.unsupported("features")
    nested = {name: value for name, value in body.sampling_params.items() if value is not None}
    given = bodies.read(_PLAIN_SAMPLING | msgspec.to_builtins(options_of(body)) | nested, SamplingBody)
    peer = given.extra_args.kv_transfer_params or given.kv_transfer_params
    options = options_of(given, kv_transfer_params=peer, return_token_ids=False, return_tokens_as_token_ids=True)
    return NeutralRequest(Prompts([body.token_ids]), options, {"logprobs": given.logprobs}, {"prompt": "token_ids"})


class GenerateReply(ChoicesReply):
    id_prefix = "generate-tokens"
    whole_object = chunk_object = "generation"

    def __init__(self, caller: Caller, body: GenerateBody) -> None:
        super().__init__(Job(caller, _neutral(body)))
        self.envelope["request_id"] = self.envelope["id"]

    def chunks(self, index: int) -> list[Json]:
        return [{"choices": [self._choice(index)]}]

    def token_encoder(self) -> TokenEncoder | None:
        if not self.has_only_text:
            return None
        transcript, (head, tail) = self.job.transcripts[0], self.around_gap({"token_ids": GAP})

        def encode_ids(tokens: list[int]) -> bytes:
            transcript.pass_through(tokens)
            return head + encode(tokens) + tail

        return encode_ids

    def choices(self) -> Json:
        return {"choices": LazyList(range(len(self.job.transcripts)), self._choice, batch=1), **self.about_prompt(0)}

    def _choice(self, index: int) -> Json:
        segment, count = self.job.transcripts[index].take(), self.job.params.logprobs
        logprobs = None if count is None else self.logprobs.for_chat(segment, count)
        return self.choice(index, segment, {"token_ids": segment.ids}, logprobs)
