"""Creates the CUDA context without torch, so that a thread can do it while torch is being imported."""

import ctypes
import os
import threading


def create_context_early() -> bool:
    """Starts to create the context that torch will use, and returns whether a driver is installed.

    torch meets any failure again, and it is reported then.
    """
    os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")  # torch sets this too, but the driver reads it only once
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    threading.Thread(target=_create, args=[driver], name="context", daemon=True).start()
    return True


def _create(driver: ctypes.CDLL) -> None:
    """Each call frees the GIL, and returns 0 if it succeeds."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    if not driver.cuInit(0) and not driver.cuDeviceGet(ctypes.byref(device), 0):
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
