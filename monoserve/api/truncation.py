"""Drops a chat's oldest messages until it fits the context.

The cut moves in large steps, at places that depend only on the messages before them. So as the chat grows, most turns
still find their prompt in the prefix cache.
"""

from bisect import bisect_left
from dataclasses import replace
from itertools import takewhile

import msgspec

from monoserve.api.chat_prompt import ChatPrompt, chat_prompt
from monoserve.api.images import ImagePart, truncated
from monoserve.api.neutral import Chat
from monoserve.api.wire import Message
from monoserve.core.errors import PromptTooLong
from monoserve.core.piece_cache import PieceCache
from monoserve.engine.build import LoadedModel
from monoserve.media.prompt import ImagePrompt
from monoserve.text.encoder import PromptLimits

_BYTES_PER_TOKEN = 4


def latest_that_fit(
    model: LoadedModel, chat: Chat, max_tokens: int | None, limits: PromptLimits, cache: PieceCache
) -> ChatPrompt:
    """Returns the prompt of the opening instructions and the latest messages that leave room for a reply.

    If no cut leaves that room, it returns the shortest prompt, which admission may still refuse.
    """
    context, messages = model.max_model_len, chat.messages
    room = context - (context // 8 if max_tokens is None else min(max_tokens, context // 2))
    start = len(list(takewhile(lambda message: message.role in ("system", "developer"), messages)))
    tight, claimed = replace(limits, max_tokens=room, keep=None), limits.claim.size if limits.claim else 0

    def prompt_from(cut: int, its_limits: PromptLimits) -> ChatPrompt:
        if limits.claim:  # earlier attempts have been freed
            limits.claim.resize(claimed)
        # A cut within a turn keeps the user's message that began the turn, which says what the rest is for.
        asked = [message for message in messages[start : cut + 1] if message.role == "user"][-1:]
        kept = messages[:start] + (asked if cut > start and messages[cut].role != "user" else []) + messages[cut:]
        return chat_prompt(model, msgspec.structs.replace(chat, messages=kept), its_limits, cache)

    def if_it_fits(cut: int) -> ChatPrompt | None:
        try:
            prompt = prompt_from(cut, tight)
        except PromptTooLong:
            return None
        return prompt if len(prompt.tokens) <= room else None

    if whole := if_it_fits(start):
        tokens, images = truncated(ImagePrompt(whole.tokens, whole.images), limits)
        return whole._replace(tokens=tokens, images=images)
    cuts = _cuts(messages, start, step=context // 2)  # in bytes, so about an eighth of the context
    first = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: if_it_fits(cut) is not None)
    return prompt_from(cuts[first], limits)


def _cuts(messages: list[Message], start: int, step: int) -> list[int]:
    """Returns places at which the rest of a chat may begin, each of which drops at least `step` bytes more than the one
    before it, and then the last possible place. No place lies between a call and its result.
    """
    cuts, last, is_open = [], start, _between_call_and_result(messages)
    dropped = asked = 0  # the bytes since the last cut, and those of the user's message that a cut here would keep
    for place, message in enumerate(messages[start:], start):
        size = _size(message)
        if message.role == "user":
            dropped, asked = dropped + asked, size
        if message.role in ("user", "assistant") and not is_open[place]:
            last = place
            if dropped >= step:
                cuts.append(place)
                dropped = 0
        if message.role != "user":
            dropped += size
    return [*cuts, last]


def _size(message: Message) -> int:
    """Returns a message's bytes as JSON. An image counts as a text with as many tokens."""
    if not isinstance(parts := message.content, list):
        return len(msgspec.json.encode(message))
    rest = msgspec.structs.replace(message, content=[part for part in parts if not isinstance(part, ImagePart)])
    num_tokens = sum(part.image.shape.num_tokens for part in parts if isinstance(part, ImagePart))
    return len(msgspec.json.encode(rest)) + _BYTES_PER_TOKEN * num_tokens


def _between_call_and_result(messages: list[Message]) -> list[bool]:
    """Returns, for each place, whether a result there or later answers a call before it."""
    answered, is_open = set[str | None](), []
    for message in reversed(messages):
        if message.role == "tool":
            answered.add(message.tool_call_id)
        answered.difference_update(call.id for call in message.tool_calls or ())
        is_open.append(bool(answered))
    return is_open[::-1]
