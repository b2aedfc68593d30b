"""Builds regexes that find any of many texts, in a time that does not depend on how many there are."""

import itertools
import re
from collections.abc import Iterator


def trie_pattern(texts: set[str]) -> str:
    """Returns a regex that matches the longest possible one of the texts."""
    if len(texts) == 1:
        return re.escape(next(iter(texts)))
    branches = "|".join(re.escape(first) + trie_pattern(rests) for first, rests in by_first(texts))
    return f"(?:{branches})" + ("?" if "" in texts else "")


def by_first(texts: set[str]) -> Iterator[tuple[str, set[str]]]:
    """Yields each first character, with the rest of the texts that begin with it."""
    for first, group in itertools.groupby(sorted(texts - {""}), lambda text: text[0]):
        yield first, {text[1:] for text in group}
