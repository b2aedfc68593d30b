"""Saves hidden states. `saver` is the connector, a `record` buffers one tensor, and `sinks` write it out."""
