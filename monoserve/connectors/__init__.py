"""Whatever moves state into or out of the engine. `protocol.py` says how."""
