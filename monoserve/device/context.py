"""Creates the CUDA context without torch, so that a thread can do it while torch is being imported."""

import ctypes
import os
import threading
from contextlib import suppress


def create_context_early() -> None:
    """Starts to create the context that torch will use. torch meets any failure again, and it is reported then."""
    os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")  # torch sets this too, but the driver reads it only once
    with suppress(OSError):  # no driver is installed
        threading.Thread(target=_create, args=[ctypes.CDLL("libcuda.so.1")], name="context", daemon=True).start()


def _create(driver: ctypes.CDLL) -> None:
    """Each call frees the GIL, and returns 0 if it succeeds."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    if not driver.cuInit(0) and not driver.cuDeviceGet(ctypes.byref(device), 0):
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
