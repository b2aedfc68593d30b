"""Publishes KV events over ZMQ, as vLLM does. `wire` encodes the events, and `publisher` is the connector."""
