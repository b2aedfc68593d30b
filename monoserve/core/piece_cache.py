"""Remembers the token ids of pieces of recent prompts, so that a prompt's known beginning is not worked through again.

A piece is a stretch of text, or of a JSON list of ids. It is found by its whole content, so a hit gives exactly what
computing would. A hit is faster, which would tell one client what another has sent. So each tenant and each cache salt
has a scope of its own.
"""

import hashlib
import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import TypeVar

Piece = TypeVar("Piece", str, bytes)

MAX_BYTES = 2**25
_ENTRY_BYTES = 320  # for the key, its scope, the header of its piece, and the entry in the table
_MAX_PIECE = 2**18  # characters; only a text that cannot be cut has long pieces


class _Entries:
    """The pieces of all scopes. The least recently used are dropped."""

    def __init__(self) -> None:
        self.num_bytes = 0
        self._tokens: OrderedDict[tuple[bytes, str | bytes], array[int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, scope: bytes, pieces: list[Piece]) -> dict[Piece, "array[int]"]:
        found = {}
        with self._lock:
            for piece in pieces:
                if (tokens := self._tokens.get(key := (scope, piece))) is not None:
                    self._tokens.move_to_end(key)
                    found[piece] = tokens
        return found

    def put(self, key: tuple[bytes, str | bytes], tokens: "array[int]") -> None:
        with self._lock:
            if key in self._tokens:  # another thread has computed it too
                return
            self._tokens[key] = tokens
            self.num_bytes += _size(key[1], tokens)
            while self.num_bytes > MAX_BYTES:
                (_, piece), dropped = self._tokens.popitem(last=False)
                self.num_bytes -= _size(piece, dropped)


class PieceCache:
    """One scope of the cache. Any thread may use it."""

    def __init__(self, max_tokens: int, scope: bytes = b"", entries: _Entries | None = None) -> None:
        """Pieces far beyond a prompt's first `max_tokens` are not kept, since a longer prompt cannot run."""
        self.max_tokens, self._scope, self._entries = max_tokens, scope, entries or _Entries()

    def within(self, name: bytes) -> "PieceCache":
        """Returns a scope inside this one. It shares pieces with no other, but it shares the limit on memory."""
        return PieceCache(self.max_tokens, hashlib.blake2s(name, key=self._scope).digest(), self._entries)

    def for_text(self, cache_salt: str) -> "PieceCache":
        return self.within(b"text" + cache_salt.encode())

    def tokens(
        self, pieces: list[Piece], position: int, compute: Callable[[list[Piece]], Iterable["array[int]"]]
    ) -> list["array[int]"]:
        """Returns each piece's tokens, which the caller must not change. `position` tokens come before the first piece.

        `compute` gets the pieces that are not known. A piece's tokens must depend on nothing but it and the scope.
        """
        if position >= self.max_tokens:
            return list(compute(pieces))
        found = self._entries.get(self._scope, pieces)
        if new := [piece for piece in dict.fromkeys(pieces) if piece not in found]:
            for piece, tokens in zip(new, compute(new), strict=True):
                found[piece] = tokens
                self.put(piece, tokens)
        return [found[piece] for piece in pieces]

    def lacking(self, pieces: list[Piece]) -> list[Piece]:
        found = self._entries.get(self._scope, pieces)
        return [piece for piece in dict.fromkeys(pieces) if piece not in found]

    def put(self, piece: str | bytes, tokens: "array[int]") -> None:
        if len(piece) <= _MAX_PIECE:
            self._entries.put((self._scope, piece), tokens)


def _size(piece: str | bytes, tokens: "array[int]") -> int:
    """Python can add a UTF-8 copy to a string at any time, so the string's own report of its size may change."""
    is_narrow = isinstance(piece, bytes) or piece.isascii()
    return _ENTRY_BYTES + len(piece) * (1 if is_narrow else 8) + sys.getsizeof(tokens)


NO_CACHE = PieceCache(0)
