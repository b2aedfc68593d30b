"""Structured output, on llguidance."""
