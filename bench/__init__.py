"""The benchmarks. `python -m bench`, in the checkout, lists them."""
