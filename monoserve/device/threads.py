"""Keeps the engine's threads on one GPU.

CUDA's current device belongs to a thread, and a new thread starts on GPU 0. A trainer with a process for each GPU shows
every process all the cards, and chooses one with `torch.cuda.set_device`.
"""

from collections.abc import Callable
from functools import partial

import torch


def on_this_device() -> Callable[[], None]:
    """Returns a function that puts the thread which calls it on the GPU that this thread has now."""
    if not torch.cuda.is_initialized():  # no GPU has been chosen, and asking would create a context
        return lambda: None
    return partial(torch.cuda.set_device, torch.cuda.current_device())
