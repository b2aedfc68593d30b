"""The drafters, which make draft tokens on the device. The sampler verifies them, and the scheduler says how many."""
