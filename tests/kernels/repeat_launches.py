"""Compares what launchers get inside `repeating` and outside it, with no GPU, and prints how many launches differ."""

import itertools
import json
from types import SimpleNamespace

import torch
import triton

from monoserve_kernels.launch import launch, repeating
from monoserve_kernels.operation import jit, tl
from tests.kernels.compile_for import AbsentGpu


@jit()
def _fill(out, value, SIZE: tl.constexpr):
    tl.store(out + tl.arange(0, SIZE), value)


class RecordingGpu(AbsentGpu):
    def __init__(self):
        self.launches, self.stream = [], 0
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (1, object(), 1, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": 2**17},
        )

    def get_current_stream(self, device):
        return self.stream

    def launcher_cls(self, source, metadata):
        def record(x, y, z, stream, function, packed, hook_metadata, on_enter, on_exit, out, *others):
            self.launches.append((x, y, z, stream, function, packed, out.data_ptr(), *others))

        return record


def launch_variants(gpu, buffer):
    """Each variant differs from the first in one thing that Triton compiles for."""
    usual = {"out": buffer, "value": 16, "SIZE": 8}
    changes = [{}, {"out": buffer[1:]}, {"value": 1}, {"SIZE": 16}, {"num_warps": 2}, {"pdl": False}]
    gpu.launches = []
    for gpu.stream, grid, change in itertools.product((5, 6), [(2,), (3, 4), (5, 6, 7)], changes):
        launch(_fill, grid, **usual | change)
    return gpu.launches


def main():
    gpu, buffer = RecordingGpu(), torch.empty(32)
    triton.runtime.driver.set_active(gpu)
    expected = launch_variants(gpu, buffer)
    with repeating():
        repeated = launch_variants(gpu, buffer)
    different = sum(one != other for one, other in zip(expected, repeated, strict=True))
    print(json.dumps({"launches": len(repeated), "different": different}))


if __name__ == "__main__":
    main()
