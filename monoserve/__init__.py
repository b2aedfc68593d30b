"""A language-model inference server in one asyncio process.

The names exported here are for users of `LLM`. Authors of loops and connectors may also use the names that
`monoserve.engine` and `monoserve.connectors` export. Any other name may change.
"""

import importlib
from typing import TYPE_CHECKING

from monoserve.core.errors import (
    Busy,
    EngineStopped,
    InvalidRequest,
    NotEnoughMemory,
    ProfileFailed,
    StartupError,
    TransferFailed,
    WrongState,
)

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Busy",
    "CompletionOutput",
    "EngineStopped",
    "InvalidRequest",
    "LoRARequest",
    "Logprob",
    "NotEnoughMemory",
    "ProfileFailed",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
    "StructuredOutputsParams",
    "TransferFailed",
    "WrongState",
]

if TYPE_CHECKING:
    from monoserve.core.adapter import LoRARequest
    from monoserve.core.sampling import SamplingParams, StructuredOutputsParams
    from monoserve.llm import LLM
    from monoserve.offline.outputs import CompletionOutput, Logprob, RequestOutput
else:  # a type checker that saw __getattr__ would let any misspelt name pass
    # Each name is imported on first use, so that `monoserve --help` does not wait for torch.
    _HOMES = {
        "LLM": "monoserve.llm",
        "CompletionOutput": "monoserve.offline.outputs",
        "Logprob": "monoserve.offline.outputs",
        "LoRARequest": "monoserve.core.adapter",
        "RequestOutput": "monoserve.offline.outputs",
        "SamplingParams": "monoserve.core.sampling",
        "StructuredOutputsParams": "monoserve.core.sampling",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'monoserve' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
