"""Saves hidden states. `saver` is the connector, a `record` is one tensor on its way, and `sinks` are where it ends."""
