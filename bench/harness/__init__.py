"""What the benchmarks share: starting servers, generating load, taking turns, and reducing and printing readings."""
