"""Lets a message's text say where its images are, so that whatever reshapes a history needs to know only texts.

The marks become a list of parts just before a template runs. No client can guess a mark. Its first character is not
ASCII, so searching an ASCII text for it takes no time.
"""

import itertools
import secrets
from collections.abc import Callable, Iterable
from typing import Any

from monoserve.text.history import Message, Messages

_MARK = "\ufffc" + secrets.token_hex(8)


def marked(parts: Iterable[str | int]) -> str:
    """Joins texts and the numbers of images. Texts that are neighbours stay separate parts."""
    pieces, follows_text = [], False
    for part in parts:
        pieces.append(f"{_MARK}{part}{_MARK}" if isinstance(part, int) else 2 * _MARK * follows_text + part)
        follows_text = isinstance(part, str)
    return "".join(pieces)


def has_images(messages: Messages) -> bool:
    return any(_MARK in message["content"] for message in messages)


def numbers_in(messages: Messages) -> list[int]:
    return [part for message in messages for part in _parts(message["content"]) if isinstance(part, int)]


def map_texts(content: str, change: Callable[[str], str]) -> str:
    if _MARK not in content:
        return change(content)
    return marked(change(part) if isinstance(part, str) else part for part in _parts(content))


def with_parts(message: Message, always: bool) -> Message:
    """Returns the message as transformers' processors take it, if it has images or if `always` is set."""
    if not always and _MARK not in message["content"]:
        return message
    parts: list[dict[str, Any]] = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in _parts(message["content"]) or [""]  # templates read the first part without looking
    ]
    return message | {"content": parts}


def give_tool_images_to_user(messages: Messages) -> Messages:
    """Moves the images of each run of results into a user message after it, since nothing may lie within the run."""
    moved: Messages = []
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if is_result and (numbers := numbers_in(run)):
            for result in run:
                texts = (part for part in _parts(result["content"]) if isinstance(part, str))
                moved.append(result | {"content": "\n".join(texts)})
            moved.append({"role": "user", "content": marked(numbers)})
        else:
            moved += run
    return moved


def _parts(content: str) -> list[str | int]:
    return [int(piece) if place % 2 else piece for place, piece in enumerate(content.split(_MARK)) if piece]
