"""Rebuilds a server's caches from its events alone, by the rules of llm-d's indexer."""

import collections
import json
from array import array

import msgspec
import zmq

from monoserve.connectors.host_tier import HostTier
from monoserve.scheduler.hashes import hash_block, hash_salt

EVENTS = {
    "enable_kv_cache_events": True,
    "endpoint": "tcp://127.0.0.1:*",
    "replay_endpoint": "tcp://127.0.0.1:*",
    "topic": "kv@pod@m",
}


class Subscriber:
    """A block's key is its salt and all tokens up to its end. The server's hashes are only handles."""

    def __init__(self, server, stack):
        self.source = server.post("/kv_event_sources", None)["0"]
        self._context = zmq.Context()
        stack.callback(self._context.destroy, linger=0)
        self.socket = self._context.socket(zmq.SUB)
        self.socket.subscribe(b"kv@")
        self.socket.connect(self.source["endpoint"])
        self.next_number, self.events = 0, []
        self.held = {"GPU": {}, "CPU": {}}  # by handle

    def replay(self, start):
        with self._context.socket(zmq.DEALER) as dealer:
            dealer.rcvtimeo = 60_000
            dealer.connect(self.source["replay_endpoint"])
            dealer.send_multipart([b"", start.to_bytes(8, "big")])
            answers = list(iter(dealer.recv_multipart, [b"", b"", b"\xff" * 8, b""]))
        assert all(frames[0] == b"" for frames in answers)
        return [frames[1:] for frames in answers]

    def read(self):
        """Applies the batches that have arrived. Asks for a replay only at a gap, such as the one before connecting."""
        while self.socket.poll(0):
            frames = self.socket.recv_multipart()
            for batch in self.replay(self.next_number) if _number(frames) > self.next_number else [frames]:
                self._apply(batch)

    def catch_up(self):
        self.read()
        for batch in self.replay(self.next_number):
            self._apply(batch)
        return self.caches

    @property
    def caches(self):
        return {medium: set(blocks.values()) for medium, blocks in self.held.items()}

    @property
    def counts(self):
        return collections.Counter((event["type"], event.get("medium")) for event in self.events)

    def _apply(self, frames):
        if _number(frames) < self.next_number:
            return
        assert (frames[0], _number(frames)) == (EVENTS["topic"].encode(), self.next_number)
        self.next_number += 1
        seconds, events, rank = msgspec.msgpack.decode(frames[2])
        assert isinstance(seconds, float) and events and rank == 0
        self.events += events
        for event in events:
            if event["type"] == "AllBlocksCleared":
                self.held = {"GPU": {}, "CPU": {}}
            elif event["type"] == "BlockRemoved":
                for handle in event["block_hashes"]:
                    del self.held[event["medium"]][handle]
            else:
                self._store(event)

    def _store(self, event):
        size, parent, held = event["block_size"], event["parent_block_hash"], self.held[event["medium"]]
        assert len(event["token_ids"]) == size * len(event["block_hashes"])
        key = () if parent is None else self.held["GPU"].get(parent) or self.held["CPU"].get(parent)
        assert key is not None, f"llm-d would drop this, for want of its parent: {json.dumps(event)}"
        for index, (handle, extra) in enumerate(zip(event["block_hashes"], event["extra_keys"], strict=True)):
            assert handle not in held, "llm-d would count it twice"
            held[handle] = key = (
                *key,
                *(tuple(it) if isinstance(it, list) else it for it in extra or ()),
                *event["token_ids"][index * size : (index + 1) * size],
            )


def _number(frames):
    assert len(frames[1]) == 8
    return int.from_bytes(frames[1], "big")


def actual_caches(server, sequences, block_size=16):
    """Which blocks of these (salt, tokens) the server can find, by its own lookups; and that it holds no others."""
    engine = server.model.engine
    [tier] = [each for each in engine.connections.connectors if isinstance(each, HostTier)] or [None]
    hashes = {"GPU": set(engine.scheduler.cache.pool.by_hash), "CPU": set(tier._places if tier else ())}
    keys = {}
    for salt, tokens in sequences:
        block_hash = hash_salt(salt)
        for end in range(block_size, len(tokens) + 1, block_size):
            block_hash = hash_block(block_hash, array("i", tokens[end - block_size : end]))
            keys[block_hash] = (*([salt] if salt else []), *tokens[:end])
    return {medium: {keys[each] for each in held} for medium, held in hashes.items()}
