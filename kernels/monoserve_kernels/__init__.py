"""Each operation has a file with its Triton kernel, the launcher, and the plain torch twin that specifies it.

Operations write into tensors that the caller owns and read every length from device memory, so one captured launch
serves any batch that fits its grid.
"""
