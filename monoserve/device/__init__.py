"""The device itself: its three streams and its memory.

Pinning, unpinning and freeing memory wait for the whole device. On any thread, that invalidates a graph capture.
"""
