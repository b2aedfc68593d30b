"""Speculative decoding in the scheduler: which sequences draft, how many tokens, and what becomes of those."""
