"""A language-model inference server in one asyncio process."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from monoserve.core.adapter import LoRARequest
    from monoserve.core.sampling import SamplingParams, StructuredOutputsParams
    from monoserve.llm import LLM
    from monoserve.offline.outputs import CompletionOutput, RequestOutput

__version__ = "0.1.0"
__all__ = ["LLM", "CompletionOutput", "LoRARequest", "RequestOutput", "SamplingParams", "StructuredOutputsParams"]

# Each is imported when it is first used: `monoserve --help` must not wait for torch.
_HOMES = {
    "LLM": "monoserve.llm",
    "CompletionOutput": "monoserve.offline.outputs",
    "LoRARequest": "monoserve.core.adapter",
    "RequestOutput": "monoserve.offline.outputs",
    "SamplingParams": "monoserve.core.sampling",
    "StructuredOutputsParams": "monoserve.core.sampling",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'monoserve' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
