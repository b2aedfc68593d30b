"""A language-model inference server in one asyncio process.

The names exported here are for users of `LLM` and `AsyncLLM`. Authors of loops and connectors may also use the names
that `monoserve.engine` and `monoserve.connectors` export. Any other name may change.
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
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "Busy",
    "CompletionOutput",
    "Counter",
    "EngineArgs",
    "EngineStopped",
    "Gauge",
    "Histogram",
    "InvalidRequest",
    "LoRARequest",
    "Logprob",
    "Metric",
    "NotEnoughMemory",
    "ProfileFailed",
    "RequestOutput",
    "RequestOutputKind",
    "RequestStateStats",
    "SamplingParams",
    "StartupError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "TransferFailed",
    "Vector",
    "WrongState",
]

if TYPE_CHECKING:
    from monoserve.async_llm import AsyncLLM, AsyncLLMEngine
    from monoserve.core.adapter import LoRARequest
    from monoserve.core.sampling import RequestOutputKind, SamplingParams, StructuredOutputsParams
    from monoserve.llm import LLM
    from monoserve.offline.engine_args import AsyncEngineArgs, EngineArgs
    from monoserve.offline.inputs import TextPrompt, TokensPrompt
    from monoserve.offline.metrics import Counter, Gauge, Histogram, Metric, Vector
    from monoserve.offline.outputs import CompletionOutput, Logprob, RequestOutput, RequestStateStats
else:  # a type checker that saw __getattr__ would let any misspelt name pass
    # Each name is imported on first use, so that `monoserve --help` does not wait for torch.
    _EXPORTS = {
        "monoserve.async_llm": "AsyncLLM AsyncLLMEngine",
        "monoserve.core.adapter": "LoRARequest",
        "monoserve.core.sampling": "RequestOutputKind SamplingParams StructuredOutputsParams",
        "monoserve.llm": "LLM",
        "monoserve.offline.engine_args": "AsyncEngineArgs EngineArgs",
        "monoserve.offline.inputs": "TextPrompt TokensPrompt",
        "monoserve.offline.metrics": "Counter Gauge Histogram Metric Vector",
        "monoserve.offline.outputs": "CompletionOutput Logprob RequestOutput RequestStateStats",
    }
    _HOMES = {name: home for home, names in _EXPORTS.items() for name in names.split()}

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'monoserve' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
