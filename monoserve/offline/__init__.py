"""The parts of the `LLM` and `AsyncLLM` classes."""
