"""Stores finished responses in memory, separately for each tenant, and evicts the least recently used.

Anyone with a response's id and its tenant's key can read the response, so only the server generates ids. An output
item's id contains its response's id, so a reference to an item can be resolved without an index.
"""

import secrets
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from monoserve.api.errors import NotFound

_OVERHEAD_BYTES = 256  # for the objects around a turn or a reply, so that tiny entries count too


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(16)}"


def item_id(response_id: str, prefix: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_id_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class Turn:
    """The items that one response added to a conversation.

    A turn outlives its response while a later turn is stored, so an eviction never shortens a conversation.
    """

    __slots__ = ("files", "holders", "items", "previous", "size", "total_file_bytes", "total_size")

    def __init__(self, items: bytes, previous: "Turn | None", files: Sequence[bytes] = ()) -> None:
        self.items = items  # a JSON list: the input, then the output
        self.files = files  # one for each image of the items, so that a URL is fetched only once
        self.previous = previous
        file_bytes = sum(map(len, files))
        self.size = len(items) + file_bytes + _OVERHEAD_BYTES
        self.total_file_bytes: int = file_bytes + (previous.total_file_bytes if previous else 0)
        self.total_size: int = self.size + (previous.total_size if previous else 0)
        self.holders = 0  # reference count: the turn's stored response, and the retained turns that follow it

    @property
    def total_text_bytes(self) -> int:
        return self.total_size - self.total_file_bytes

    def back_to_first(self) -> Iterator["Turn"]:
        turn: Turn | None = self
        while turn:
            yield turn
            turn = turn.previous


class ResponseStores:
    """The stores of all tenants, under one limit.

    Evictions come from the largest store, so no tenant can evict the responses of a tenant that stores less.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.lock = threading.Lock()
        self.by_tenant: dict[str, ResponseStore] = {}

    def of(self, tenant: str) -> "ResponseStore":
        with self.lock:
            return self.by_tenant.setdefault(tenant, ResponseStore(self))


class ResponseStore:
    """One tenant's responses. It is thread-safe, and counts a turn once, however many conversations share the turn."""

    def __init__(self, stores: ResponseStores) -> None:
        self.num_bytes = 0
        self._max_bytes, self._lock, self._all = stores.max_bytes, stores.lock, stores.by_tenant.values()
        self._responses: OrderedDict[str, tuple[bytes, Turn]] = OrderedDict()

    @property
    def is_on(self) -> bool:
        return self._max_bytes > 0

    def put(self, response_id: str, reply: bytes, turn: Turn) -> bool:
        """Stores a response, and returns whether it was kept.

        A response too large for the whole store evicts nothing.
        """
        if len(reply) + _OVERHEAD_BYTES + turn.total_size > self._max_bytes:
            return False
        with self._lock:
            self._responses[response_id] = reply, turn
            self.num_bytes += len(reply) + _OVERHEAD_BYTES
            for held in turn.back_to_first():
                held.holders += 1
                if held.holders > 1:
                    break
                self.num_bytes += held.size
            while sum(store.num_bytes for store in self._all) > self._max_bytes:
                largest = max(self._all, key=lambda store: store.num_bytes)
                largest._remove(next(iter(largest._responses)))
            return response_id in self._responses

    def get(self, response_id: str, field: str | None = None) -> tuple[bytes, Turn]:
        """Returns the encoded reply and its turn. `field` names the request field that holds the id, for errors."""
        with self._lock:
            self._check(response_id, field)
            self._responses.move_to_end(response_id)
            return self._responses[response_id]

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._check(response_id, None)
            self._remove(response_id)

    def _check(self, response_id: str, field: str | None) -> None:
        if response_id in self._responses:
            return
        cause = (
            "it is unfinished, deleted, evicted (see --responses-store-bytes), or was never stored by this process"
            if self.is_on
            else "this server runs with --responses-store-bytes 0"
        )
        hint = "; send the whole conversation as input" if field else ""
        raise NotFound(f"the response {response_id[:100]!r} was not found: {cause}{hint}", field)

    def _remove(self, response_id: str) -> None:
        reply, turn = self._responses.pop(response_id)
        self.num_bytes -= len(reply) + _OVERHEAD_BYTES
        for held in turn.back_to_first():
            held.holders -= 1
            if held.holders:
                break
            self.num_bytes -= held.size
