"""Times workloads with every request under a JSON schema against the same with none. Prints lines of JSON."""

import argparse
from typing import Any

from bench.harness.arguments import add_folders, add_parts
from bench.harness.calls import DEFAULT_PORT
from bench.harness.readings import show
from bench.harness.turns import CheckpointBench


def _records(text: dict[str, Any]) -> dict[str, Any]:
    """Returns the schema of an array of at least a hundred records, which cannot close within 256 tokens."""
    fields = {
        "name": text,
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "viewer"]},
        "active": {"type": "boolean"},
        "tags": {"type": "array", "items": text, "maxItems": 3},
    }
    record = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": record, "minItems": 100}


# Random weights never end a string unless they must. With short strings they keep moving through the structure, and
# the masks near a string's end are the most expensive kind. Free strings resemble a real model that writes long text.
SCHEMAS = {"short strings": _records({"type": "string", "maxLength": 40}), "free strings": _records({"type": "string"})}


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    add_folders(parser)
    add_parts(parser, ["chat", "throughput", "latency"])
    bench = CheckpointBench(args := parser.parse_args(arguments))
    for workload in args.parts:
        with bench.server("server", DEFAULT_PORT):
            for name, schema in SCHEMAS.items():
                show("schema", kind=name)
                wanted = {"type": "json_schema", "json_schema": {"name": "records", "schema": schema}}
                bench.compare(workload, {"plain": DEFAULT_PORT, "schema": DEFAULT_PORT}, response_format=wanted)
