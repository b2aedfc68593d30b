"""One file for each model family. `registry.py` finds the files here by their `ARCHITECTURES` tables."""
