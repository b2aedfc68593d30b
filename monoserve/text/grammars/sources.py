from typing import Any

Source = dict[str, Any]  # one of llguidance's grammars: {"json_schema": ...} or {"lark_grammar": ...}


def json_source(schema: Any, field: str, whitespace: str | None = None) -> Source:
    return {"json_schema": schema}
