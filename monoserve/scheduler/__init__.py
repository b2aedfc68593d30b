"""Decides what each step computes, and who holds each page of the KV pool. It has no torch in it, and does no I/O."""
