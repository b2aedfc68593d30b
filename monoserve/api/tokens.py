"""The routes that convert between text and tokens without generating: /tokenize, /detokenize and the /render routes."""

import functools
from collections.abc import Sequence

from aiohttp import web

from monoserve.api.caller import CALLER
from monoserve.api.chat import ChatJob
from monoserve.api.completions import CompletionJob
from monoserve.api.encoding import TOKEN_ID_BYTES, Json, LazyList, encode
from monoserve.api.job import Job, renaming_fields
from monoserve.api.messages import chat_prompt
from monoserve.api.wire import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from monoserve.core.errors import InvalidRequest
from monoserve.text.encoder import PromptLimits

# Memory that decoding takes: bytes for each token, and bytes for each byte of text.
_DECODING_BYTES, _TEXT_COPIES = 160, 12


async def tokenize(http: web.Request) -> web.StreamResponse:
    caller = http[CALLER]
    model = caller.service.model

    def to_tokens(body: TokenizeBody) -> tuple[Sequence[int], bool]:
        if body.prompt is not None and body.messages is None:
            tokens: Sequence[int] = model.tokenizer.encode(
                body.prompt, body.add_special_tokens is not False, PromptLimits(claim=caller.claim)
            )
        elif body.messages is not None and body.prompt is None:
            tokens = chat_prompt(model, body, PromptLimits(claim=caller.claim, field="messages")).tokens
        else:
            raise InvalidRequest("send either `prompt` or `messages`", "prompt")
        return tokens, body.return_token_strs

    tokens, wants_strings = await caller.read(TokenizeBody, to_tokens)
    spellings = LazyList(tokens, functools.cache(model.tokenizer.spelling)) if wants_strings else None
    reply = {"count": len(tokens), "max_model_len": model.max_model_len}
    size = TOKEN_ID_BYTES * len(tokens) * (8 if wants_strings else 1)
    return await caller.reply(lambda: reply | {"tokens": LazyList(tokens), "token_strs": spellings}, size)


async def detokenize(http: web.Request) -> web.StreamResponse:
    caller = http[CALLER]
    model = caller.service.model

    def decode(body: DetokenizeBody) -> str:
        model.engine.admission.check_tokens(body.tokens, "tokens")
        num_bytes = sum(len(model.tokenizer.token_bytes(token)) for token in body.tokens)
        caller.claim.grow(_DECODING_BYTES * len(body.tokens) + _TEXT_COPIES * num_bytes, "tokens")
        return model.tokenizer.decode(body.tokens)

    text = await caller.read(DetokenizeBody, decode)
    return await caller.reply(lambda: {"prompt": text}, len(text))


async def render_completions(http: web.Request) -> web.StreamResponse:
    caller = http[CALLER]
    rendered, size = await caller.read(CompletionBody, lambda body: _render(CompletionJob(caller, body)))
    return await caller.reply(lambda: LazyList(rendered, dict, batch=1), size)


async def render_chat(http: web.Request) -> web.StreamResponse:
    caller = http[CALLER]
    rendered, size = await caller.read(ChatBody, lambda body: _render(ChatJob(caller, body)))
    return await caller.reply(lambda: rendered[0], size)


def _render(job: Job) -> tuple[list[Json], int]:
    """Returns the rendered prompts and the reply's size.

    A prompt need not fit the context, because another server may run it.
    """
    with renaming_fields(job.field_names):
        prompts = job.tokenize(job.limits(must_fit=False))
    for prompt in prompts:
        job.model.engine.admission.check_prompt(prompt, job.prompt_field)
    shared = {"request_id": job.envelope["id"], "model": job.envelope["model"], "priority": job.priority}
    shared["cache_salt"] = job.body.cache_salt or None
    size = len(prompts) * len(encode(shared)) + TOKEN_ID_BYTES * sum(map(len, prompts))
    return [shared | {"token_ids": LazyList(prompt)} for prompt in prompts], size
