"""The kernels of the image towers."""
