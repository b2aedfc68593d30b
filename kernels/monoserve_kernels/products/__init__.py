"""Dense matrix products, with the norms, gates and adapters that are fused into them."""
