"""The device itself: its three streams and its memory."""
