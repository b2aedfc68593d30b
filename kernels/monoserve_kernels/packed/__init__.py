"""Weights of four or eight bits that meet 16-bit activations: their layout, and the kernels that read them."""
