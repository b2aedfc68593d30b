"""Drops a chat's oldest messages until it fits the context.

The cut moves in large steps, at places that depend only on the chat's start. So as the chat grows, most turns still
find their prompt in the prefix cache.
"""

from bisect import bisect_left
from dataclasses import replace
from itertools import takewhile

import msgspec

from monoserve.api.chat_prompt import ChatPrompt, chat_prompt
from monoserve.api.neutral import Chat
from monoserve.api.wire import Message
from monoserve.core.errors import PromptTooLong
from monoserve.core.piece_cache import PieceCache
from monoserve.engine.build import LoadedModel
from monoserve.text.encoder import PromptLimits


def latest_that_fit(
    model: LoadedModel, chat: Chat, max_tokens: int | None, limits: PromptLimits, cache: PieceCache
) -> ChatPrompt:
    """Keeps the opening instructions, the last user message, and the last message with the call that it answers."""
    context, messages = model.max_model_len, chat.messages
    room = context - (context // 8 if max_tokens is None else min(max_tokens, context // 2))
    start = len(list(takewhile(lambda message: message.role in ("system", "developer"), messages)))
    asked = max((place for place, message in enumerate(messages) if message.role == "user"), default=-1)

    def prompt_from(cut: int, its_limits: PromptLimits) -> ChatPrompt:
        kept = messages[:start] + messages[asked : asked + 1] * (asked < cut) + messages[cut:]
        return chat_prompt(model, msgspec.structs.replace(chat, messages=kept), its_limits, cache)

    def fits(cut: int) -> bool:
        claimed = limits.claim.size if limits.claim else 0
        try:
            return len(prompt_from(cut, replace(limits, max_tokens=room, keep=None)).tokens) <= room
        except PromptTooLong:
            return False
        finally:
            if limits.claim:
                limits.claim.resize(claimed)

    if fits(start):
        return prompt_from(start, limits)
    cuts = _cuts(messages, start, asked, step=context // 2)  # in bytes, so about an eighth of the context
    return prompt_from(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)], limits)


def _cuts(messages: list[Message], start: int, asked: int, step: int) -> list[int]:
    """Returns places at least `step` bytes apart at which the rest of a chat may begin, and then the last such place.

    The rest begins with a user's message if it can, and never with a result whose call is gone.
    """
    cuts, last, size = [], start, 0
    for place, message in enumerate(messages[start:], start):
        if message.role == "user" or (place > asked and message.role == "assistant"):
            last = place
            if size >= step:
                cuts.append(place)
                size = 0
        size += len(msgspec.json.encode(message))
    return [*cuts, last]
