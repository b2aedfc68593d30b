"""Loads Triton's real launchers through `compiling`, with no GPU, and prints how many kernels got another's."""

import os
import sys

import torch
import triton
from triton.backends.nvidia import driver

from monoserve_kernels import launch
from monoserve_kernels.activation import activate
from monoserve_kernels.norm import rms_norm
from monoserve_kernels.projection import Norm
from tests.kernels.compile_for import AbsentGpu


class Utils:
    def load_binary(self, *_):
        return 1, 1, 1, 0, 1024

    def get_device_properties(self, device):
        return {"max_shared_mem": 2**17}


def main():
    AbsentGpu.utils, AbsentGpu.launcher_cls = Utils(), driver.CudaLauncher
    driver.PyCUtensorMap = object  # the real driver's module would define it
    triton.runtime.driver.set_active(AbsentGpu())
    os.sched_getaffinity = lambda pid: range(16)
    sys.setswitchinterval(1e-5)
    wrong = 0
    for _ in range(20):
        with launch.compiling():
            for width in range(8, 136, 8):
                x = torch.empty(1, width)
                rms_norm.kernel(x, Norm(x[0], 0.1), x)
                activate.kernel(x, "silu", x)
            found = launch._compiling.get()
        for kernel in {k.result() if hasattr(k, "result") else k for k in found}:
            wrong += kernel.run.launch is not driver.CudaLauncher(kernel.src, kernel.metadata).launch
            kernel.module = kernel._run = None  # so that the next round loads it again
    print(wrong)


if __name__ == "__main__":
    main()
