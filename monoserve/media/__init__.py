"""Turns image files into pixels, as the model's own processor would. It has no torch."""
