"""Codecs: a file for each way in which a checkpoint encodes its weights. `quantization.py` lists the quantised ones."""
