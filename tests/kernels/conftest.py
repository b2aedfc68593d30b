import zlib

import pytest
import torch
import triton

from monoserve_kernels.formats import dense, fp8
from monoserve_kernels.launch import is_hopper
from monoserve_kernels.operation import Operation
from tests.kernels.cases import map_tensors
from tests.kernels.interpreter import speed_up

if not torch.cuda.is_available() and triton.__version__.startswith("3.6."):
    speed_up()


@pytest.fixture
def device(device):
    """Where the kernel runs: under Triton's interpreter, or compiled. Twins always run on the CPU."""
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    torch.manual_seed(0)
    return device


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request, device):
    if device == "cpu" and request.param == torch.bfloat16:
        pytest.skip("the interpreter's bf16 arithmetic is wrong")
    return request.param


@pytest.fixture
def one_dtype_a_case(request, device, dtype):
    """For tests that take the interpreter seconds. A GPU runs each case in every type."""
    case = repr({name: value for name, value in request.node.callspec.params.items() if name != "dtype"})
    if device == "cpu" and dtype != (torch.float32, torch.float16)[zlib.adler32(case.encode()) // 2 % 2]:
        pytest.skip("the interpreter runs this case in the other type")


@pytest.fixture
def all_kernels(monkeypatch):
    """Runs an operation that is made of others with the kernel of each, which the interpreter needs to be told."""
    for module in (dense, fp8):
        monkeypatch.setattr(module, "is_hopper", lambda: not torch.cuda.is_available() or is_hopper())

    def run(operation, device, *args):
        by_kernel, by_twin = (map_tensors(lambda t, to=to: t.to(to, copy=True), args) for to in (device, "cpu"))
        operation(*by_twin)
        with monkeypatch.context() as patch:
            patch.setattr(Operation, "__call__", lambda self, *args, **kwargs: self.kernel(*args, **kwargs))
            operation(*by_kernel)
        return map_tensors(torch.Tensor.cpu, by_kernel), by_twin

    return run
