import pytest
import torch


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
