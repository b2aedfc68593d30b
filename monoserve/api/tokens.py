"""The routes that convert between text and tokens without generating: /tokenize, /detokenize and the /render routes."""

import functools
from collections.abc import Sequence

from aiohttp import web

from monoserve.api.caller import CALLER
from monoserve.api.encoding import TOKEN_ID_BYTES, LazyList
from monoserve.api.messages import chat_prompt
from monoserve.api.wire import DetokenizeBody, TokenizeBody
from monoserve.core.errors import InvalidRequest
from monoserve.text.encoder import Room

# Memory that decoding takes: bytes for each token, and bytes for each byte of text.
_DECODING_BYTES, _TEXT_COPIES = 160, 12


async def tokenize(http: web.Request) -> web.StreamResponse:
    caller = http[CALLER]
    model = caller.service.model

    def encode(body: TokenizeBody) -> tuple[Sequence[int], bool]:
        if body.prompt is not None and body.messages is None:
            tokens = model.tokenizer.encode(body.prompt, body.add_special_tokens is not False, Room(claim=caller.claim))
        elif body.messages is not None and body.prompt is None:
            tokens = chat_prompt(model, body, Room(claim=caller.claim, field="messages")).tokens
        else:
            raise InvalidRequest("send either `prompt` or `messages`", "prompt")
        return tokens, body.return_token_strs

    tokens, is_spelled = await caller.read(TokenizeBody, encode)
    spellings = LazyList(tokens, functools.cache(model.tokenizer.spelling)) if is_spelled else None
    reply = {"count": len(tokens), "max_model_len": model.max_model_len}
    size = TOKEN_ID_BYTES * len(tokens) * (8 if is_spelled else 1)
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
