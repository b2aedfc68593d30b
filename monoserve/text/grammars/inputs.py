"""Translates the grammar of a tool's input into one for the way that a reply spells the input. It runs in a trial.

A grammar without recursion becomes a single lexeme. That is exact, whatever llguidance's greedy lexer would make of
its terminals, and it can be intersected with a regex, so that a format that escapes nothing can keep its closing marker
out of the text. A recursive grammar keeps its rules, and is always spelt as a JSON string.
"""

import json
import re
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import Literal, NamedTuple

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from monoserve.text.grammars.matchers import NO_FORCING, build, byte_vocabulary, in_plain_words, is_dead_end, reason_of
from monoserve.text.grammars.trees import (
    START,
    Character,
    Choice,
    Name,
    Repeat,
    Series,
    Terminal,
    Tree,
    parse_lark,
    parse_regex,
    regex_for,
)

INPUT = "input"  # the name of the tool's one parameter, and the key under which a source holds its InputSource
STRING, TEXT = "json_string", "RAW_TEXT"
_ESCAPED = '"\\' + "".join(map(chr, range(32)))
_LITERAL = re.compile(r"\\x\{([0-9a-f]{1,5})\}")


class InputSource(NamedTuple):
    """A tool's input grammar, with the text that a reply format writes around the input."""

    tool: str
    syntax: Literal["lark", "regex"]
    definition: str
    as_json: str  # a rule's body, in which STRING stands for the input as a JSON string
    as_text: str = ""  # a rule's body, and perhaps more definitions, in which the lexeme TEXT stands for the input
    closer: str = ""  # the text that ends TEXT, which therefore cannot contain it


def translate(source: InputSource, vocabulary: LLTokenizer) -> str:
    """Returns a grammar in llguidance's Lark. Raises ValueError, with the cause."""
    try:
        is_regex = source.syntax == "regex"
        definitions, ignored = (
            ({START: parse_regex(source.definition)}, []) if is_regex else parse_lark(source.definition)
        )
        grammar = _Writer(definitions, ignored).write(source)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if (matcher := build(vocabulary, _alone(grammar))).is_error():
        # A position would be one in the translation.
        raise ValueError(re.sub(r"^(at )?\d+\(\d+\): ", "", reason_of(matcher)).partition("\n")[0].rstrip(":"))
    return grammar


class _Writer:
    def __init__(self, definitions: dict[str, Tree], ignored: list[Tree]) -> None:
        self._definitions = definitions
        self._gap: Tree = Repeat(Choice(tuple(ignored)), "*") if ignored else Series(())
        self._lines: dict[str, str] = {}  # by body; each part has a name, since llguidance limits nesting
        self._lexemes: dict[tuple[str, bool], str] = {}
        self._rules: dict[str, str] = {}

    def write(self, source: InputSource) -> str:
        whole, raw = Series((self._gap, Name(START))), ""
        if self._is_recursive(whole):
            body = f'"\\"" {self._split("", self._gap)} {self._rule(Name(START))} "\\""'
        else:
            body = self._define("LEXEME", f'"\\"" {self._lexeme(whole)} "\\""')
            raw = source.as_text and f" | {source.as_text}\n{TEXT}: {self._without(whole, source.closer)}"
        return self._finish(f"{source.as_json}{raw}\n{STRING}: {body}")

    def _finish(self, start: str) -> str:
        lines = [f"{name}: {body}" for body, name in self._lines.items()]
        lines += (f"named_{number}: {body}" for number, body in enumerate(self._rules.values()))
        return "\n".join([f"start: {start}", *lines])

    def _without(self, whole: Tree, closer: str) -> str:
        """Returns an expression for the unescaped texts that do not contain `closer`."""
        text, with_closer = self._lexeme(whole, is_escaped=False), f"/(?s:.*){''.join(map(regex_for, closer))}(?s:.*)/"
        # An intersection makes masks slow, so it is left out where it would change nothing.
        clashes = build(_bytes(), _alone(self._finish(f"CLASH\nCLASH: {text} & {with_closer}")))
        return text if is_dead_end(clashes) else f"{text} & ~{with_closer}"

    def _is_recursive(self, whole: Tree) -> bool:
        uses, waiting = dict[str, set[str]](), _names(whole)
        while waiting:
            if (name := waiting.pop()) not in self._definitions:
                raise ValueError(f"`{name}` is not defined")
            uses[name] = _names(self._definitions[name])
            waiting |= uses[name] - uses.keys()
        try:
            TopologicalSorter(uses).prepare()
        except CycleError:
            self._check_ends(set(uses))
            return True
        return False

    def _check_ends(self, endless: set[str]) -> None:
        """Refuses recursion without a way out, in which llguidance would let a reply get stuck."""

        def ends(tree: Tree) -> bool:
            if isinstance(tree, Name):
                return tree.name not in endless
            if isinstance(tree, Repeat) and re.match(r"[*?]|\{0*[,}]", tree.quantifier):
                return True
            return (any if isinstance(tree, Choice) else all)(map(ends, _parts(tree)))

        while ending := {name for name in endless if ends(self._definitions[name])}:
            endless -= ending
        if endless:
            raise ValueError(f"`{min(endless)}` can never end")

    def _lexeme(self, tree: Tree, is_escaped: bool = True) -> str:
        match tree:
            case Character(regex):
                return (
                    self._define("LEXEME", " | ".join(filter(None, _spellings(regex)))) if is_escaped else _lark(regex)
                )
            case Name(name):
                if (name, is_escaped) not in self._lexemes:
                    self._lexemes[name, is_escaped] = ""
                    self._lexemes[name, is_escaped] = self._lexeme(self._definitions[name], is_escaped)
                if not self._lexemes[name, is_escaped]:
                    raise ValueError(f"the terminal `{name}` refers to itself")
                return self._lexemes[name, is_escaped]
            case Terminal(item):
                return self._lexeme(Series((item, self._gap)), is_escaped)
            case Repeat(item, quantifier):
                return self._define("LEXEME", self._lexeme(item, is_escaped) + quantifier)
        return self._define("LEXEME", _join(tree, [self._lexeme(item, is_escaped) for item in tree.items]))

    def _rule(self, tree: Tree) -> str:
        match tree:
            case Name(name):
                if name not in self._rules:
                    self._rules[name] = ""
                    self._rules[name] = self._rule(self._definitions[name])
                return f"named_{list(self._rules).index(name)}"
            case Terminal(item):
                self._lexeme(item)  # refuses a terminal that refers to itself
                return self._define("rule", f"{self._split('', item)} {self._split('', self._gap)}")
            case Repeat(item, quantifier):
                return self._define("rule", self._rule(item) + quantifier)
        assert not isinstance(tree, Character)
        return self._define("rule", _join(tree, [self._rule(item) for item in tree.items]))

    def _split(self, head: str, tree: Tree) -> str:
        """Returns a rule for the lexemes `head` and then a terminal's tree, in which no lexeme may end before an escape
        that it could also go on with.

        The lexer never goes back. Once `/.+/` has taken a backslash, it could not leave `\\n` to the next terminal.
        """
        match tree:
            case Name(name):
                return self._split(head, self._definitions[name])
            case Series((*earlier, last)):
                return self._split(" ".join([head, *map(self._lexeme, earlier)]), last)
            case Choice(items):
                return self._define("rule", " | ".join(self._split(head, item) for item in items))
            case Repeat(Character(regex) as item, "*" | "+" as quantifier) if all(_spellings(regex)):
                plain, escapes = _spellings(regex)
                first = self._define("LEXEME", f"{head} {self._lexeme(item) if quantifier == '+' else ''} {plain}*")
                return self._define("rule", f"{first} {self._define('LEXEME', f'{escapes} {plain}*')}*")
            case Repeat(item, quantifier) if self._has_escapes(item):
                return self._define("rule", f"{self._split(head, Series(()))} {self._split('', item)}{quantifier}")
        is_empty = tree == Series(()) and not head.strip()
        return '""' if is_empty else self._define("LEXEME", f"{head} {self._lexeme(tree)}")

    def _has_escapes(self, tree: Tree) -> bool:
        if isinstance(tree, Character):
            return bool(_spellings(tree.regex)[1])
        return any(map(self._has_escapes, [self._definitions[tree.name]] if isinstance(tree, Name) else _parts(tree)))

    def _define(self, kind: str, body: str) -> str:
        # A rule and a lexeme with one body must not share a name, so their bodies are told apart by a space.
        return self._lines.setdefault(body.strip() + " " * (kind == "rule"), f"{kind}_{len(self._lines)}")


def _join(tree: Series | Choice, items: list[str]) -> str:
    return (" | " if isinstance(tree, Choice) else " ").join(items) or '""'


def _parts(tree: Tree) -> tuple[Tree, ...]:
    return (
        tree.items if isinstance(tree, Series | Choice) else (tree.item,) if isinstance(tree, Repeat | Terminal) else ()
    )


def _names(tree: Tree) -> set[str]:
    return {tree.name} if isinstance(tree, Name) else set().union(*map(_names, _parts(tree)))


@cache
def _spellings(regex: str) -> tuple[str, str]:
    """Returns lexemes for the matching characters that a JSON string holds as they are, and for the escapes of the
    others. Either may be "".
    """
    if found := _LITERAL.fullmatch(regex):
        escaped = [character for character in _ESCAPED if ord(character) == int(found[1], 16)]
        has_plain = not escaped
    else:
        matcher = LLMatcher(_bytes(), _alone(f"start: {_lark(regex)}"), log_level=0)
        if matcher.is_error():
            raise ValueError(
                f"the regex {regex!r} matches nothing, or is not valid: {in_plain_words(matcher.get_error())}"
            )
        first_bytes = {chr(byte) for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias}
        escaped, has_plain = sorted(first_bytes.intersection(_ESCAPED)), bool(first_bytes.difference(_ESCAPED))
    escapes = "|".join("".join(map(regex_for, json.dumps(character)[1:-1])) for character in escaped)
    plain = f'({_lark(regex)} & /[^"\\\\\\x00-\\x1f]/)' if escaped else _lark(regex)
    return plain if has_plain else "", escapes and f"/{escapes}/"


def _lark(regex: str) -> str:
    return f"/{regex_to_lark(regex, use_ascii='d')}/"


def _alone(grammar: str) -> str:
    return json.dumps({"grammars": [{"lark_grammar": grammar}, NO_FORCING]})


@cache
def _bytes() -> LLTokenizer:
    return byte_vocabulary(0, {})
