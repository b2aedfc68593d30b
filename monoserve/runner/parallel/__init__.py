"""The device side of a model on several GPUs: building every rank, and the others' steps and new weights."""
