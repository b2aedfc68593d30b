"""The KV cache as the host sees it. `manager.py` is the only way in, and `pool.py` counts the pages under it."""
