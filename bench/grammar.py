"""Times workloads with every request under a JSON schema against the same with none. Prints lines of JSON."""

from typing import Any

from bench.readings import show
from bench.turns import Turns, make_parser, run_parts

_PORT = 8000


def _records(text: dict[str, Any]) -> dict[str, Any]:
    """A hundred of them cannot close within 256 tokens."""
    fields = {
        "name": text,
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "viewer"]},
        "active": {"type": "boolean"},
        "tags": {"type": "array", "items": text, "maxItems": 3},
    }
    record = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": record, "minItems": 100}


# Random weights never leave a string unless they must. So the first keeps moving through its structure, and its masks
# near the end of a string are the dearest kind; the second is as a real model that writes long text.
SCHEMAS = {"short strings": _records({"type": "string", "maxLength": 40}), "free strings": _records({"type": "string"})}


class Bench(Turns):
    def chat(self) -> None:
        self._compare("chat", "output_tokens_per_s")

    def throughput(self) -> None:
        self._compare("throughput", "output_tokens_per_s")

    def latency(self) -> None:
        self._compare("latency", "per_token_ms")

    def _compare(self, workload: str, figure: str) -> None:
        with self._server(_PORT):
            for name, schema in SCHEMAS.items():
                show("schema", kind=name)
                wanted = {"type": "json_schema", "json_schema": {"name": "records", "schema": schema}}
                self._in_turns(workload, figure, {"plain": _PORT, "schema": _PORT}, response_format=wanted)


if __name__ == "__main__":
    run_parts(make_parser(__doc__, ["chat", "throughput", "latency"]), Bench)
