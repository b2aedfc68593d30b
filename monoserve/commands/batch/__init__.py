"""The parts of `monoserve run-batch`."""
