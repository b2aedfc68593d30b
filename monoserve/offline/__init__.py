"""The parts of the offline `LLM` class."""
