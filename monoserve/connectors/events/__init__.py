"""Publishes KV events over ZMQ, as vLLM does. `wire` has their form, and `publisher` is the connector."""
