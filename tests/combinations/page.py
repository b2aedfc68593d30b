"""Writes the table in docs/combinations.md."""

from pathlib import Path

from tests.combinations.features import FEATURES
from tests.combinations.table import LIMITS, PAIRS, limits_of

PATH = Path(__file__).parents[2] / "docs" / "combinations.md"
COMMAND = "python -m tests.combinations.page"
_BEGIN, _END = f"<!-- From here on, `{COMMAND}` writes this page. -->\n", "<!-- Up to here. -->\n"
_LETTERS = "abcdefghij"


def _cell(pair):
    if pair not in PAIRS:
        return "n/a"
    return ", ".join(_LETTERS[LIMITS.index(limit)] for limit in limits_of(pair)) or "✓"


def _row(cells):
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)


def _lines():
    count = len(FEATURES) - 1
    yield _row(["", "", *range(1, count + 1)])
    yield "|--:|---|" + ":-:|" * count
    for place, feature in enumerate(FEATURES):
        cells = [_cell(frozenset([feature, other])) for other in FEATURES[:place]]
        yield _row([place + 1, feature.title, *cells, *[""] * (count - place)])
    yield from ["", "| Mark | Meaning |", "|---|---|"]
    yield _row(["✓", "Both act on one request."])
    yield _row(
        [
            "n/a",
            "Two values of one setting: a server has one loop and one drafter, and no model has both kinds of state.",
        ]
    )
    for letter, limit in zip(_LETTERS, LIMITS, strict=False):
        yield _row([letter, limit.text])


def rewritten():
    head, rest = PATH.read_text().split(_BEGIN)
    return head + _BEGIN + "\n" + "\n".join(_lines()) + "\n\n" + _END + rest.split(_END)[1]


if __name__ == "__main__":
    PATH.write_text(rewritten())
