"""Turns a finite automaton into llguidance's lexemes, by minimising it and then eliminating its states one by one.

A regex with complements and intersections would be shorter to write. But llguidance must search such a regex to learn
whether it can still match, and for one of this size the search exceeds its limits. These lexemes need no search.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

State = TypeVar("State", bound=Hashable)
_Edges = defaultdict[int, dict[int, str]]  # source state, target state, and the text between them

_NOT_ASCII = "\u4e00"  # stands for every character beyond ASCII
_START = -1  # lower numbers are the end nodes, one for each lexeme


@dataclass(frozen=True)
class Lexemes:
    """Definitions in Lark, which every request's grammar copies as they are, and the names of the results."""

    definitions: str
    results: tuple[str, ...]


def lexemes(
    prefix: str,
    start: State,
    step: Callable[[State, str], State | None],
    kind_of: Callable[[str], Hashable],
    accepts: Sequence[Callable[[State], bool]],
) -> Lexemes:
    """Returns a lexeme for each test in `accepts`, matching the non-empty texts that lead to a state that passes the
    test.

    `step` returns None for a character that cannot follow. It must treat all characters of one kind alike. Every
    name begins with `prefix`.
    """
    kinds: defaultdict[Hashable, list[str]] = defaultdict(list)
    for character in (*map(chr, range(128)), _NOT_ASCII):
        kinds[kind_of(character)].append(character)
    states, numbers, moves = [start], {start: 0}, list[list[int | None]]()
    for state in states:
        targets = [step(state, characters[0]) for characters in kinds.values()]
        for target in targets:
            if target is not None and numbers.setdefault(target, len(states)) == len(states):
                states.append(target)
        moves.append([None if target is None else numbers[target] for target in targets])
    verdicts = [tuple(accept(state) for accept in accepts) for state in states]
    merged = _merge_equivalent(moves, verdicts)

    edges: _Edges = defaultdict(dict)
    for node, number in [(_START, 0), *((number, number) for number in sorted(set(merged)))]:
        leading: defaultdict[int, list[str]] = defaultdict(list)
        for move, characters in zip(moves[number], kinds.values(), strict=True):
            if move is not None:
                leading[merged[move]] += characters
        edges[node] = {target: _character_class(characters) for target, characters in leading.items()}
        if node != _START:
            edges[node] |= {_START - 1 - index: "" for index, passes in enumerate(verdicts[number]) if passes}
    bodies = [*_eliminate(edges, prefix), *(edges[_START][_START - 1 - index] for index in range(len(accepts)))]
    names = [f"{prefix}{number}" for number in range(len(bodies))]
    return Lexemes("\n".join(map("{}: {}".format, names, bodies)), tuple(names[-len(accepts) :]))


def _merge_equivalent(moves: list[list[int | None]], verdicts: Sequence[Hashable]) -> list[int]:
    """Returns, for each state, the first equivalent state (Moore's algorithm)."""
    merged, signatures = list[int](), verdicts
    while True:
        first: dict[Hashable, int] = {}
        refined = [first.setdefault(signature, number) for number, signature in enumerate(signatures)]
        if refined == merged:
            return merged
        merged = refined
        signatures = [
            (own, *(None if move is None else merged[move] for move in row))
            for own, row in zip(merged, moves, strict=True)
        ]


def _eliminate(edges: _Edges, prefix: str) -> tuple[str, ...]:
    """Eliminates all nodes but the start and the ends, and returns the definitions that the remaining edges
    refer to.
    """
    definitions: dict[str, str] = {}

    def name(expression: str) -> str:
        """Names a long expression, which keeps the grammar short and its nesting within llguidance's limit."""
        is_long = len(expression.replace(prefix, "")) > 30
        return definitions.setdefault(expression, f"{prefix}{len(definitions)}") if is_long else expression

    def cost(node: int) -> tuple[int, int]:
        """Returns how many edges removing the node adds. Ties go to the state furthest from the start."""
        before, after = len(sources[node] - {node}), len(edges[node].keys() - {node})
        return before * after - before - after, -node

    sources = {node: {source for source, row in edges.items() if node in row} for node in edges}
    while len(edges) > 1:
        node = min(edges.keys() - {_START}, key=cost)
        before, after = sorted(sources.pop(node) - {node}), edges.pop(node)
        loop = f"({after.pop(node)})*" if node in after else ""
        for source in before:
            row = edges[source]
            head = name(f"{row.pop(node)} {loop}".strip())
            for target, tail in after.items():
                path, other = f"{head} {tail}".strip(), row.get(target)
                row[target] = name(path if other is None else f"({other} | {path})" if other else f"({path})?")
        for target in after.keys() & sources.keys():
            sources[target] = sources[target] - {node} | set(before)
    return tuple(definitions)


def _character_class(characters: list[str]) -> str:
    codes = {ord(character) for character in characters}
    is_negated = _NOT_ASCII in characters
    listed = [code for code in range(128) if (code in codes) != is_negated]
    runs = [[code for _, code in run] for _, run in groupby(enumerate(listed), lambda each: each[1] - each[0])]
    body = "".join("-".join(map(_escape, sorted({run[0], run[-1]}))) for run in runs)
    return f"/[{'^' * is_negated}{body}]/" if body else "/(?s:.)/"


def _escape(code: int) -> str:
    return chr(code) if chr(code).isalnum() or chr(code) in "`<>_={" else rf"\x{code:02x}"
