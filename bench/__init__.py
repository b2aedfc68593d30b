"""Speed measurements. Run each module with `python -m bench.NAME` from the checkout."""
