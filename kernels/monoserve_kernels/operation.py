"""Imports Triton if it is installed, and defines `Operation`, which chooses between a kernel and its torch twin."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeAlias

from torch import Tensor

try:
    import triton
    import triton.language as tl
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.tools.tensor_descriptor import TensorDescriptor
except ModuleNotFoundError:  # a CPU runs only the twins
    triton = tl = gluon = gl = TensorDescriptor = None

__all__ = [
    "Operation",
    "Pointer",
    "TensorDescriptor",
    "Value",
    "ceil_div",
    "constant_function",
    "constants",
    "gl",
    "gluon",
    "jit",
    "power_of_2",
    "tl",
    "triton",
]

P = ParamSpec("P")

# Types inside a kernel. Triton's compiler looks annotations up, and admits only its own names.
if TYPE_CHECKING:
    Pointer: TypeAlias = Any
    Value: TypeAlias = Any
else:
    Pointer = Value = tl and tl.tensor


def jit(*varying: str, in_gluon: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Declares a kernel. `varying` must name each integer argument that differs between launches, or it recompiles."""
    language = gluon if in_gluon else triton
    return lambda function: language.jit(function, do_not_specialize=varying) if language else function


def constant_function(function: Callable[..., Any]) -> Any:
    """Declares a Python function that kernels may call while they are compiled."""
    return triton.constexpr_function(function) if triton else function


@functools.cache
def constants(fields: tuple[Any, ...]) -> Value:
    """Makes a named tuple one constant argument, whose fields a kernel can also use in shapes and tuples."""
    return fields if triton.knobs.runtime.interpret else tl.constexpr(type(fields)(*map(tl.constexpr, fields)))


@dataclass(frozen=True)
class Operation(Generic[P]):
    """Runs the kernel when the first argument is on a GPU, and the twin otherwise."""

    kernel: Callable[P, None]
    twin: Callable[P, None]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None:
        first = args[0]
        assert isinstance(first, Tensor)
        (self.kernel if first.is_cuda else self.twin)(*args, **kwargs)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_2(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
