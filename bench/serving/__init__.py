"""Benchmarks that reach servers over HTTP, as any client does."""
