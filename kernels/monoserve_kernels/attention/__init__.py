"""Attention over the paged KV cache, with the rope and the KV write before it."""
