"""Benchmarks that run the engine in their own process, and engine loops for the servers of other benchmarks."""
