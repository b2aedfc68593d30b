"""The parts that a parsed reply consists of. No part has empty text."""

from collections.abc import Iterable
from itertools import groupby

import msgspec


class Reasoning(msgspec.Struct, frozen=True):
    text: str


class Content(msgspec.Struct, frozen=True):
    text: str


class Call(msgspec.Struct, frozen=True):
    """A new call begins."""

    name: str


class Arguments(msgspec.Struct, frozen=True):
    """A piece of the latest call's JSON arguments."""

    text: str


class Break(msgspec.Struct, frozen=True):
    """The next text is a new message, and the reply has had a message of that kind before."""

    kind: type[Reasoning] | type[Content]


Part = Reasoning | Content | Call | Arguments | Break


def join_parts(parts: Iterable[Part]) -> list[Part]:
    """Merges adjacent text parts of the same type."""
    joined: list[Part] = []
    for kind, group in groupby(parts, type):
        run = list(group)
        texts = [part.text for part in run if not isinstance(part, Call | Break)]
        joined += [kind("".join(texts))] if texts else run
    return joined
