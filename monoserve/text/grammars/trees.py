"""Parses a grammar in Lark, or a regex in Rust's syntax, into trees. llguidance shows none of its own.

A client chooses the size and the depth, so this may only run inside a trial compilation.
"""

import json
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from monoserve.text.grammars.patterns import ONE_CHARACTER, TOKEN


@dataclass(frozen=True)
class Character:
    regex: str  # matches one character, and carries its own flags


@dataclass(frozen=True)
class Name:
    name: str


@dataclass(frozen=True)
class Series:
    items: tuple["Tree", ...]


@dataclass(frozen=True)
class Choice:
    items: tuple["Tree", ...]


@dataclass(frozen=True)
class Repeat:
    item: "Tree"
    quantifier: str


@dataclass(frozen=True)
class Terminal:
    """A terminal in a rule. Ignored text may stand around it, but not inside it."""

    item: "Tree"


Tree = Character | Name | Series | Choice | Repeat | Terminal
START = "start"

_QUANTIFIER = re.compile(r"[*+?]|\{[\d, ]+\}")
_REGEX_TOKEN = re.compile(rf"\(\?P?<\w+>|\(\?[a-zA-Z-]*[:)]|\(\?<[=!]|\\U[0-9a-fA-F]{{8}}|{TOKEN.pattern}", re.DOTALL)
_STRING = r'"(?:\\.|[^"\\\n])*"'
_LARK_TOKEN = re.compile(
    rf"(?:#|//)[^\n]*|[ \t\r]+|({_STRING}(?:\s*\.\.\s*{_STRING}|i)?|/(?:\\.|[^/\\])+/[imslux]*"
    r"|~ *\d+(?: *\.\. *\d+)?|\{[\d, ]+\}|->|%?\w+(?:-\w+)*|(?s:.))"
)
_HEAD = re.compile(r"(?:[!?] ){0,2}([A-Za-z_][\w-]*)(?: \. (?:- )?\d+)?")  # the marks and the priority shape only trees
_IMPORT = re.compile(r"%import common (?:\. (\w+)(?: -> (\w+))?|\( (\w+(?: , \w+)*) \))")
_DECIMAL, _EXPONENT = r"[0-9]+\.[0-9]*|\.[0-9]+", "[eE][+-]?[0-9]+"
_FLOAT = f"[0-9]+{_EXPONENT}|({_DECIMAL})({_EXPONENT})?"
_NUMBERS = {"INT": "[0-9]+", "FLOAT": _FLOAT, "NUMBER": f"{_FLOAT}|[0-9]+"}
_COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?({regex})" for name, regex in _NUMBERS.items()},
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "DECIMAL": _DECIMAL,
    "ESCAPED_STRING": _STRING,
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
}


def parse_regex(regex: str, flags: str = "") -> Tree:
    """Returns the tree of a regex that must match a whole text. Raises ValueError."""
    tokens, scopes = deque(_REGEX_TOKEN.findall(regex)), [_with_flags("", flags)]
    previous = ["|", *tokens]

    def atom() -> Tree:
        before, token = previous[-len(tokens) - 1], tokens.popleft()
        if token == "." or token in "]}" or ONE_CHARACTER.fullmatch(token):
            return Character(f"(?{scopes[-1]}:{token})" if scopes[-1] else token)
        if token.startswith("(?") and token.endswith(")"):
            scopes[-1] = _with_flags(scopes[-1], token[2:-1])
            previous[-len(tokens) - 1] = before
            return Series(())
        if token == "(" or (token.startswith("(?") and token[-1] in ":>"):
            scopes.append(_with_flags(scopes[-1], token[2:-1] if token[-1] == ":" else ""))
            inner = _choice(tokens, atom, ")")
            scopes.pop()
            return inner
        begins = token in ("^", r"\A") and before == "|"
        ends = token in ("$", r"\z", r"\Z") and (not tokens or tokens[0] == "|")
        if len(scopes) > 1 or not (begins or ends):
            raise ValueError(f"`{token}` is not supported at its place in the regex {regex!r}")
        return Series(())

    return _choice(tokens, atom)


def parse_lark(text: str) -> tuple[dict[str, Tree], list[Tree]]:
    """Returns the definitions of a grammar by name, and what it ignores. Raises ValueError."""
    definitions: dict[str, Tree] = {}
    ignored: list[Tree] = []
    for tokens in _statements(text):
        line, found = " ".join(tokens), list[tuple[str, Tree]]()
        if tokens[0] == "%ignore":
            ignored.append(_expansions(tokens[1:], is_rule=False))
        elif imported := _IMPORT.fullmatch(line):
            for name in (imported[1] or imported[3]).split(" , "):
                if name not in _COMMON:
                    raise ValueError(f"common.{name} is not known")
                found.append((imported[2] or name, parse_regex(_COMMON[name])))
        elif ":" in tokens and (head := _HEAD.fullmatch(" ".join(tokens[: tokens.index(":")]))):
            found.append((head[1], _expansions(tokens[tokens.index(":") + 1 :], _is_rule(head[1]))))
        else:
            raise ValueError(f"`{line[:80]}` is not a plain rule or terminal, an %ignore, or an %import from common")
        for name, tree in found:
            if definitions.setdefault(name, tree) != tree:
                raise ValueError(f"`{name}` is defined twice")
    return definitions, ignored


def _statements(text: str) -> list[list[str]]:
    lines: list[list[str]] = [[]]
    for token in filter(None, _LARK_TOKEN.findall(text)):
        if token == "|" and not lines[-1] and len(lines) > 1:  # the line goes on with the one before
            lines.pop()
        if token != "\n":
            lines[-1].append(token)
        elif lines[-1]:
            lines.append([])
    return list(filter(None, lines))


def _expansions(words: list[str], is_rule: bool) -> Tree:
    tokens = deque(
        f"{{{word[1:].replace('..', ',')}}}" if word[0] == "~" and word[1:] else word
        for before, word in zip(["", *words], words, strict=False)
        if "->" not in (before, word)  # an alias only names a node of Lark's own tree
    )

    def atom() -> Tree:
        token = tokens.popleft()
        if token == "(":
            return _choice(tokens, atom, ")")
        if token == "[":
            return Repeat(_choice(tokens, atom, "]"), "?")
        if _HEAD.fullmatch(token):
            if _is_rule(token) and not is_rule:
                raise ValueError(f"a terminal refers to the rule `{token}`")
            tree: Tree = Name(token)
            if _is_rule(token):
                return tree
        elif token[0] == "/" and token[1:]:
            tree = parse_regex(*token[1:].rsplit("/", 1))
        elif texts := [_unquote(string) for string in re.findall(_STRING, token)]:
            spelt = ["".join(map(regex_for, text)) for text in texts]
            if len(texts) > 1 and any(len(text) != 1 for text in texts):
                raise ValueError(f"the range {token} needs one character at each end")
            tree = parse_regex(f"[{'-'.join(spelt)}]" if len(texts) > 1 else spelt[0], "i" * token.endswith("i"))
        else:
            raise ValueError(f"`{token}` is not supported at its place in `{' '.join(words)[:80]}`")
        return Terminal(tree) if is_rule else tree

    return _choice(tokens, atom)


def _choice(tokens: deque[str], atom: Callable[[], Tree], closer: str = "") -> Tree:
    """Takes alternatives up to `closer`, or to the end. Lark and regexes differ only in their atoms."""
    branches: list[list[Tree]] = [[]]
    while tokens and tokens[0] != closer:
        items = branches[-1]
        if tokens[0] == "|":
            tokens.popleft()
            branches.append([])
        elif items and _QUANTIFIER.fullmatch(tokens[0]):
            items[-1] = Repeat(items[-1], tokens.popleft().replace(" ", ""))
            if tokens and tokens[0] == "?":  # a lazy quantifier matches the same texts
                tokens.popleft()
        elif (item := atom()) != Series(()) or (tokens and _QUANTIFIER.fullmatch(tokens[0])):
            items.append(item)
    if closer and not tokens:
        raise ValueError(f"a `{closer}` is missing")
    if closer:
        tokens.popleft()
    choices = [items[0] if len(items) == 1 else Series(tuple(items)) for items in branches]
    return choices[0] if len(choices) == 1 else Choice(tuple(choices))


def regex_for(character: str) -> str:
    return rf"\x{{{ord(character):x}}}"


def _with_flags(flags: str, change: str) -> str:
    on, _, off = change.partition("-")
    if unknown := set(on) - set("ismuU") or set(off) - set("ismU"):
        raise ValueError(f"the regex flag `{min(unknown)}` is not supported")
    return "".join(flag for flag in "is" if flag in flags + on and flag not in off)


def _is_rule(name: str) -> bool:
    return not name.lstrip("_")[:1].isupper()


def _unquote(string: str) -> str:
    try:
        return str(json.loads(string, strict=False))
    except ValueError:
        raise ValueError(f"the string {string[:80]} has an escape that JSON lacks") from None
