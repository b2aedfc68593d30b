"""Chooses between the GPU and the CPU. A GPU that cannot be used is an error, since the CPU is far slower."""

import os
import warnings
from pathlib import Path

import torch

from monoserve.core.errors import StartupError

# A container has the device files of just those GPUs that it was given, whereas /proc and /sys show all of the host's.
_DEVICE_FILES = Path("/dev")


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if (cause := _why_no_cuda()) is None:
        if torch.cuda.get_device_capability() < (8, 0):
            raise StartupError(
                f"{torch.cuda.get_device_name()} is older than Ampere, which the kernels need; use --device cpu"
            )
        return torch.device("cuda")
    if name == "cuda":
        raise StartupError(f"--device cuda needs a GPU that torch {torch.__version__} can use: {cause}")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    # WSL has no such device files, but a driver that reports being too old shows that there is a GPU.
    if not is_hidden and (any(_DEVICE_FILES.glob("nvidia[0-9]*")) or "too old" in cause):
        raise StartupError(
            f"this machine has a GPU that torch {torch.__version__} cannot use: {cause.rstrip('.')}. Mend that, or "
            "add --device cpu to run without the GPU"
        )
    return torch.device("cpu")


def _why_no_cuda() -> str | None:
    """Returns why CUDA is unusable, or None. torch warns of the cause, but only the first time in a process."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    if warned:
        return str(warned[0].message)
    if torch.version.cuda is None:
        return "it is a build without CUDA, and a CUDA build must be installed in its place"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error)
    return "CUDA finds no device"
