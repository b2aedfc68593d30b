"""The routes that convert between text and tokens without generating: /tokenize, /detokenize and the /render routes."""

import functools
from collections.abc import Sequence

from aiohttp import web

from monoserve.api.caller import CALLER
from monoserve.api.chat import ChatReply
from monoserve.api.chat_prompt import chat_prompt
from monoserve.api.completions import CompletionReply
from monoserve.api.encoding import TOKEN_ID_BYTES, Json, LazyList, encode
from monoserve.api.neutral import chat_of
from monoserve.api.reply import Reply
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
            tokens = chat_prompt(model, chat_of(body), PromptLimits(claim=caller.claim, field="messages")).tokens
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
    rendered, size = await caller.read(CompletionBody, lambda body: _render(CompletionReply(caller, body)))
    return await caller.reply(lambda: LazyList(rendered, dict, batch=1), size)


async def render_chat(http: web.Request) -> web.StreamResponse:
    caller = http[CALLER]
    rendered, size = await caller.read(ChatBody, lambda body: _render(ChatReply(caller, body)))
    return await caller.reply(lambda: rendered[0], size)


def _render(reply: Reply) -> tuple[list[Json], int]:
    """Returns the rendered prompts and the reply's size."""
    prompts = (job := reply.job).render()
    shared = {"request_id": reply.envelope["id"], "model": job.model_name, "priority": job.priority}
    shared["cache_salt"] = job.options.cache_salt or None
    size = len(prompts) * len(encode(shared)) + TOKEN_ID_BYTES * sum(map(len, prompts))
    return [shared | {"token_ids": LazyList(prompt)} for prompt in prompts], size
