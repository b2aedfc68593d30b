"""The folder of a comparison, to which several commands can add."""

from pathlib import Path

from bench.compare.results import Results
from bench.compare.table import markdown
from bench.harness.readings import query_gpus


def open_results(folder: Path) -> Results:
    """Returns the results to add to. Raises ValueError if they are another card's."""
    path, card = folder / "results.json", " and ".join(dict.fromkeys(query_gpus("name"))) or None
    results = Results.read(path) if path.exists() else Results(card)
    if results.card != card:
        found = f"{path} was measured on {results.card or 'no GPU'}, and this machine has {card or 'no GPU'}"
        raise ValueError(f"{found}; name another folder")
    return results


def save(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    results.write(folder / "results.json")
    (folder / "results.md").write_text(markdown(results))
