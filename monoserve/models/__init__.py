"""Reads a checkpoint's config and weights, and defines each model's forward pass."""
