"""The matrix products of linear layers, with the norms, gates and adapters that are fused into them."""
