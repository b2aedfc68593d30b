"""Loaded by schemathesis, in its own environment."""

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    """`input` is optional, so most generated bodies lack it, and their other fields would never reach the model."""
    if case.path == "/v1/responses" and isinstance(case.body, dict) and case.body.keys() - {"input"}:
        case.body["input"] = case.body.get("input") or "Hello"
