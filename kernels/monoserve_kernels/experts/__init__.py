"""Mixture-of-experts layers: routing, and the products of the chosen experts."""
