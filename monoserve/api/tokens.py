"""The routes that convert between text and tokens without generating: /tokenize, /detokenize and the /render routes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from aiohttp import web

from monoserve.api.caller import CALLER
from monoserve.api.chat import ChatReply
from monoserve.api.chat_prompt import chat_prompt
from monoserve.api.completions import CompletionReply
from monoserve.api.encoding import TOKEN_ID_BYTES, Json, LazyList, encode
from monoserve.api.images import Images
from monoserve.api.neutral import Chat, chat_of
from monoserve.api.reply import Reply
from monoserve.api.wire import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from monoserve.core.errors import BadImage, InvalidRequest
from monoserve.text.encoder import PromptLimits

# Memory that decoding takes: bytes for each token, and bytes for each byte of text.
_DECODING_BYTES, _TEXT_COPIES = 160, 12


@dataclass
class _Unopened:
    chat: Chat
    images: Images


async def tokenize(http: web.Request) -> web.StreamResponse:
    caller = http[CALLER]
    model = caller.service.model

    def of_chat(chat: Chat) -> Sequence[int]:
        return chat_prompt(model, chat, PromptLimits(claim=caller.claim, field="messages")).tokens

    def to_tokens(body: TokenizeBody) -> tuple[Sequence[int] | _Unopened, bool]:
        tokens: Sequence[int] | _Unopened
        if (body.prompt is None) == (body.messages is None):
            raise InvalidRequest("send either `prompt` or `messages`", "prompt")
        if body.prompt is not None:
            adds = body.add_special_tokens is not False
            tokens = model.tokenizer.encode(body.prompt, adds, PromptLimits(claim=caller.claim))
        elif parts := (chat := chat_of(body)).images():
            salt = caller.salted("")
            tokens = _Unopened(chat, Images(model, parts, "messages", body.mm_processor_kwargs, salt, caller.claim))
        else:
            tokens = of_chat(chat)
        return tokens, body.return_token_strs

    found, wants_strings = await caller.read(TokenizeBody, to_tokens)
    if isinstance(found, _Unopened):
        tokens = await caller.prepare_with(found.images, functools.partial(of_chat, found.chat))
    else:
        tokens = found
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
    if (job := reply.job).images:
        problem = "is an image, which token ids alone would lose; send the chat to /v1/chat/completions or /tokenize"
        raise BadImage(job.images.parts[0].name, problem, "messages")
    prompts = job.render()
    shared = {"request_id": reply.envelope["id"], "model": job.model_name, "priority": job.priority}
    shared["cache_salt"] = job.options.cache_salt or None
    size = len(prompts) * len(encode(shared)) + TOKEN_ID_BYTES * sum(map(len, prompts))
    return [shared | {"token_ids": LazyList(prompt)} for prompt in prompts], size
