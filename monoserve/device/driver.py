"""Helpers for calling the CUDA driver directly, and for giving its memory to torch."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def checked(result: tuple[Any, ...]) -> Any:
    """Returns the value of a call to the CUDA driver, or raises if the call failed."""
    status, *values = result
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise torch.OutOfMemoryError(status.name)
    if status.name != "CUDA_SUCCESS":
        raise RuntimeError(f"a call to the CUDA driver failed with {status.name}")
    return values[0] if values else None


def as_bytes(owner: object, address: int, size: int) -> Tensor:
    """Wraps GPU memory in a tensor of bytes. The tensor keeps `owner` alive, and so keeps the addresses reserved."""
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(owner=owner, __cuda_array_interface__=interface), device="cuda")
