"""Codecs: a file for each way in which a checkpoint encodes its weights. `quantization_config.py` lists them."""
