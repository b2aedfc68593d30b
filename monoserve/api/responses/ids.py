"""Ids. Whoever has a response's id and its tenant's key can read it, so only the server makes them.

An output item's id holds its response's, which lets a reference to it be followed without an index.
"""

import secrets


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(16)}"


def item_id(response_id: str, prefix: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_id_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]
