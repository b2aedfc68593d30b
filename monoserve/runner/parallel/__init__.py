"""The device side of a model on several GPUs: starting the ranks, passing steps through stages, and new weights."""
