"""The processes of a model on several GPUs, and the calls by which rank 0 drives them. Tensors do not go this way."""
