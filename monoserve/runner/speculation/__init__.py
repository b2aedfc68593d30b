"""The drafters, which make draft tokens on the device. The scheduler chooses how many; the sampler verifies them."""
