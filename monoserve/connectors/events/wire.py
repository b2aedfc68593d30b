"""Reads --kv-events-config, and encodes KV events in the form that subscribers expect."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from monoserve.core.cache import BlockKey, CacheChange
from monoserve.core.flags import read_json_flag

Event = dict[str, Any]
_Size = Annotated[int, Meta(ge=0, le=10**9)]
_Text = Annotated[str, Meta(pattern=r"\A[^\x00\ud800-\udfff]*\Z")]  # text that ZMQ accepts


class Config(Struct, forbid_unknown_fields=True):
    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] = "zmq"
    endpoint: _Text = "tcp://*:5557"
    replay_endpoint: _Text | None = None
    topic: _Text = ""
    buffer_steps: _Size = 10_000
    hwm: _Size = 100_000
    max_queue_size: _Size = 100_000  # has no effect: the socket's queue is the only one


def read_config(given: dict[str, Any]) -> Config:
    example = '{"enable_kv_cache_events": true, "endpoint": "tcp://*:5557", "topic": "kv@POD@MODEL"}'
    return read_json_flag(given, Config, "--kv-events-config", example)


class EventEncoder:
    def __init__(self, hides_salts: bool) -> None:
        """`hides_salts` leaves cache salts out of the events, and disguises the block hashes.

        A tenant's salt derives from its API key, so guesses at the key could be tested against the salt. They could
        also be tested against a block's hash, since events carry all its other inputs.
        """
        self._disguise = secrets.token_bytes(32) if hides_salts else None
        self._as_numbers = os.getenv("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES") != "0"

    def events(self, change: CacheChange) -> list[Event]:
        if change.kind == "cleared":
            return [{"type": "AllBlocksCleared"}]
        keys = [key for key in change.keys if not key.table]  # routers index one entry for each block of tokens
        if change.kind == "stored":
            return [self._stored(chain, change.medium) for chain in _chains(keys)]
        hashes = [self._hash(key.hash) for key in keys]
        return (
            [{"type": "BlockRemoved", "block_hashes": hashes, "medium": change.medium, "group_idx": 0}] if keys else []
        )

    def _stored(self, chain: list[BlockKey], medium: str) -> Event:
        name, number, _ = chain[0].adapter or (None, None, None)
        return {
            "type": "BlockStored",
            "block_hashes": [self._hash(key.hash) for key in chain],
            "parent_block_hash": chain[0].parent and self._hash(chain[0].parent),
            "token_ids": [token for key in chain for token in key.tokens],
            "block_size": len(chain[0].tokens),
            "lora_id": number,
            "medium": medium,
            "lora_name": name,
            "extra_keys": [self._extra_keys(key, name) or None for key in chain],
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        }

    def _extra_keys(self, key: BlockKey, adapter: str | None) -> list[object]:
        images = [[digest.hex(), offset] for digest, offset in key.images]
        return list(filter(None, [adapter, *images, not self._disguise and key.cache_salt]))

    def _hash(self, digest: bytes) -> int | bytes:
        if self._disguise:
            digest = hashlib.blake2s(digest, key=self._disguise).digest()
        return int.from_bytes(digest[-8:], "big") if self._as_numbers else digest


def _chains(keys: list[BlockKey]) -> Iterator[list[BlockKey]]:
    """Yields the runs in which each block follows the one before it."""
    first = 0
    for end in range(1, len(keys) + 1):
        if end == len(keys) or keys[end].parent != keys[end - 1].hash:
            yield keys[first:end]
            first = end
