"""The device side of the engine. `executor.py` is its only door, and `worker.py` tells a step from top to bottom."""
