"""Loads Triton's real launchers through `compiling`, with no GPU.

Prints how many kernels got another's launcher, and how many garbage collections interrupted a compiler's thread.
"""

import gc
import json
import os
import sys
import threading

import torch
import triton
from triton.backends.nvidia import driver

from monoserve_kernels import launch
from monoserve_kernels.products.activation import _activate, activate
from monoserve_kernels.products.norm import _rms_norm, rms_norm
from monoserve_kernels.products.projection import Norm
from tests.kernels.compile_for import AbsentGpu


class Utils:
    """Triton's own, but for the calls that need a GPU."""

    def __init__(self):
        self._real = driver.CudaUtils()

    def __getattr__(self, name):
        return getattr(self._real, name)

    def unload_module(self, module):
        pass

    def load_binary(self, *_):
        return 1, 1, 1, 0, 1024

    def get_device_properties(self, device):
        return {"max_shared_mem": 2**17}


def identity_of(launcher):
    """Triton 3.6 builds a function for each signature. Later releases have one function, and pass it the signature."""
    return launcher.launch, getattr(launcher, "kernel_signature", None)


def main():
    AbsentGpu.utils, AbsentGpu.launcher_cls = Utils(), driver.CudaLauncher
    triton.runtime.driver.set_active(AbsentGpu())
    os.sched_getaffinity = lambda pid: range(16)
    sys.setswitchinterval(1e-5)
    wrong, collectors = 0, []
    gc.callbacks.append(lambda *_: collectors.append(threading.current_thread().name))
    for _ in range(20):
        with launch.compiling():
            for width in range(8, 136, 8):
                x = torch.empty(1, width)
                rms_norm.kernel(x, Norm(x[0], 0.1), x)
                activate.kernel(x, "silu", x)
        kernels = [kernel for each in (_rms_norm, _activate) for kernel in each.device_caches[0][0].values()]
        assert len(kernels) > 16
        for kernel in kernels:
            wrong += identity_of(kernel.run) != identity_of(driver.CudaLauncher(kernel.src, kernel.metadata))
            kernel.module = kernel._run = None  # so that the next round loads it again
    print(json.dumps({"wrong": wrong, "interrupted": sum(name.startswith("compiler") for name in collectors)}))


if __name__ == "__main__":
    main()
