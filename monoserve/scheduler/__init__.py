"""Decides what each step computes, and who owns each KV block. Values in, values out: no torch, no I/O."""
