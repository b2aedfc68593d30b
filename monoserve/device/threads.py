"""Keeps the engine's threads on one GPU.

CUDA's current device belongs to a thread, and a new thread starts on GPU 0. A trainer with a process for each GPU shows
every process all the cards, and chooses one with `torch.cuda.set_device`.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import torch

T = TypeVar("T")


def on_this_device() -> Callable[[], None]:
    """Returns a function that puts the thread which calls it on the GPU that this thread has now."""
    if not torch.cuda.is_initialized():  # no GPU has been chosen, and asking would create a context
        return lambda: None
    return partial(torch.cuda.set_device, torch.cuda.current_device())


def start_thread(outcome: Future[T], work: Callable[[], T], use_device: Callable[[], None]) -> None:
    """Runs work that may be left behind, such as a download. An executor's thread would keep the process alive."""

    def run() -> None:
        try:
            use_device()
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="monoserve", daemon=True).start()
