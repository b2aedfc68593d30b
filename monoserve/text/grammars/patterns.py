"""Builds regexes for llguidance, which has no look-around, and can constrain an object's keys only by a regex.

Like a schema's `pattern`, each regex may match anywhere unless it is anchored. A client's regex is never run here.
"""

import re
from collections.abc import Iterator

ANY = r"[\s\S]"
_MAX_SEQUENCE = 64  # the most atoms in a negative lookahead; the regex for its complement nests this deep
TOKEN = re.compile(
    r"\\[pPxu]\{[^{}]*\}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\[pP]\w|\\.|\(\?[=!]|\{[\d, ]*\}"
    r"|\[\^\](?![^\[\]]*\])|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*+\]?|.",
    re.DOTALL,
)
_IN_RUST = {"[^]": ANY, "{": r"\{", r"\<": "<", r"\>": ">", r"\0": r"\x00"}  # JavaScript's spellings that Rust lacks
ONE_CHARACTER = re.compile(r"\[.+\]|\\[^bBAzZk1-9].*|[^\\^$.|?*+()\[\]{}]", re.DOTALL)

_HEX, _OCTET = "[0-9a-fA-F]", "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LEAP_YEAR = "[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00"
_DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE, _CLOCK = f"(?:[0-9]{{4}}-(?:{_DAY})|(?:{_LEAP_YEAR})-02-29)", "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_CLOCK})"
_LABEL = "[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*"
_IN_URI = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_PATH = f"{_IN_URI}{{0,450}}"  # with the query
_HOST = rf"(?:[a-zA-Z0-9][a-zA-Z0-9-]{{0,62}}\.){{0,5}}[a-zA-Z][a-zA-Z0-9-]{{0,62}}|{_OCTET}(?:\.{_OCTET}){{3}}"
# The shortest and longest text that each format's pattern matches. pydantic asks for 1 to 2083 characters in a URL.
KEY_LENGTHS = {"uuid": (36, 36), "date": (10, 10), "ipv4": (7, 15), "uri": (3, 2083)}
KEY_FORMATS = {
    "uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "ipv4": rf"^{_OCTET}(?:\.{_OCTET}){{3}}$",
    "email": rf"^[a-zA-Z0-9_%+-]+(?:\.[a-zA-Z0-9_%+-]+)*@{_LABEL}(?:\.{_LABEL})+$",
    "uri": (
        f"^[a-z][a-z0-9+.-]{{0,31}}:(?://(?:(?:{_HOST})(?::[0-9]{{1,5}})?(?:[/?]{_PATH})?|/{_PATH})"
        f"|[a-zA-Z0-9+]{_PATH})(?:#{_IN_URI}{{0,90}})?$"
    ),
}


def split_lookaheads(pattern: str) -> list[str]:
    """Returns patterns whose intersection equals `pattern`. A lookahead that cannot be replaced is left in place."""
    tokens = [_IN_RUST.get(token, token) for token in TOKEN.findall(pattern)]
    if tokens[:1] != ["^"] or _has_alternatives(tokens):
        return ["".join(tokens)]
    patterns, start = [], 1
    while tokens[start : start + 1] in (["(?="], ["(?!"]) and (end := _end_of_group(tokens, start)):
        inner = tokens[start + 1 : end]
        if not (replacement := f"^(?:{''.join(inner)})" if tokens[start] == "(?=" else _not_starting_with(inner)):
            break
        patterns.append(replacement)
        start = end + 1
    return [*patterns, "^" + "".join(tokens[start:])]


def other_than(text: str) -> str | None:
    """Returns a pattern that matches every text but `text`, or None if `text` is too long."""
    return _not_starting_with([*(rf"\x{{{ord(character):x}}}" for character in text[: _MAX_SEQUENCE + 1]), "$"])


def with_length(pattern: str, least: int, most: int | None) -> str | None:
    """Returns the pattern restricted to lengths from `least` to `most`.

    Returns None unless the pattern is a sequence of single characters of which the last repeats.
    """
    tokens = TOKEN.findall(pattern)
    if len(tokens) < 4 or tokens[0] != "^" or tokens[-2:] not in (["*", "$"], ["+", "$"]):
        return None
    if not all(token == "." or ONE_CHARACTER.fullmatch(token) for token in tokens[1:-2]):
        return None
    fixed = len(tokens) - 4
    least, upper = max(least - fixed, int(tokens[-2] == "+")), "" if most is None else most - fixed
    return f"{''.join(tokens[:-2])}{{{least},{upper}}}$"


def _not_starting_with(tokens: list[str]) -> str | None:
    """Returns a regex equivalent to a negative lookahead, or None.

    The comments give an example of each supported kind.
    """
    tokens = tokens[1:] if tokens[:1] == ["^"] else tokens
    if tokens[:1] in (["."], [ANY]) and tokens[1:2] == ["*"] and _are_characters(rest := tokens[2:]):
        if len(rest) == 1:  # (?!.*/)
            return f"^{_but(rest[0])}*$"
        if len(rest) == 2 and rest[0] == rest[1]:  # (?!.*\.\.)
            return f"^(?:{rest[0]}?{_but(rest[0])})*{rest[0]}?$"
    if tokens[1:] in (["*", "$"], ["+", "$"]) and _are_characters(tokens[:1]):  # (?!\s*$)
        return _but(tokens[0]) + ("|^$" if tokens[1] == "+" else "")
    is_whole = tokens[-1:] == ["$"]
    characters = tokens[:-1] if is_whole else tokens
    if not tokens or len(characters) > _MAX_SEQUENCE or not _are_characters(characters):
        return None
    rest_differs = ANY if is_whole else ""  # (?!admin$) and (?!www\.)
    for character in reversed(characters):
        rest_differs = f"(?:$|{_but(character)}{f'|{character}{rest_differs}' if rest_differs else ''})"
    return f"^{rest_differs}"


def _are_characters(tokens: list[str]) -> bool:
    return all(map(ONE_CHARACTER.fullmatch, tokens))


def _but(character: str) -> str:
    return f"[^{character}]"  # Rust's classes nest


def _depths(tokens: list[str], start: int) -> Iterator[tuple[int, int]]:
    """Yields each token's index, and the number of groups that are open after it."""
    depth = 0
    for place in range(start, len(tokens)):
        depth += tokens[place].startswith("(") - (tokens[place] == ")")
        yield place, depth


def _end_of_group(tokens: list[str], start: int) -> int | None:
    return next((place for place, depth in _depths(tokens, start) if not depth), None)


def _has_alternatives(tokens: list[str]) -> bool:
    return any(tokens[place] == "|" and not depth for place, depth in _depths(tokens, 0))
