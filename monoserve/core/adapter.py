"""LoRA adapters: how a user names one, and the form in which a request carries it."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from monoserve.core.errors import InvalidRequest, StartupError

ADAPTER_CONFIG, ADAPTER_TENSORS = ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]


@dataclass(frozen=True)
class AdapterSource:
    name: str
    path: str  # a PEFT folder, or a Hugging Face name
    base_model_name: str | None = None  # only for /v1/models


def parse_lora_module(item: str) -> AdapterSource:
    name, equals, path = item.partition("=")
    if equals and not item.lstrip().startswith("{"):
        return AdapterSource(name, path)
    try:
        return msgspec.json.decode(item, type=AdapterSource)
    except ValueError as error:
        forms = 'NAME=PATH or {"name": ..., "path": ...}'
        raise StartupError(f"an item of --lora-modules is {forms}, and not {item!r} ({error})") from None


class AdapterId(NamedTuple):
    name: str
    number: int  # only for KV events
    digest: bytes  # a hash of the name and the weights, which is the same on every server


@dataclass(frozen=True, eq=False)
class Adapter:
    """A loaded adapter. It is immutable and lives while any request uses it; reloading its name makes a new one."""

    id: AdapterId
    source: AdapterSource
    packed: Any  # a flat tensor in pinned host memory; this layer may not import torch
    changes_tower: bool = False  # monoserve adapts no tower, so such an adapter serves text alone


@dataclass(frozen=True)
class LoRARequest:
    """Chooses an adapter for a call of `LLM`. The adapter is read again if its name, number or path changes."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    base_model_name: str | None = None
    load_inplace: bool = False  # reads the adapter again in any case

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str) or not isinstance(self.lora_path, str | os.PathLike):
            raise InvalidRequest("the arguments of LoRARequest are a name, a number and a path", "lora_request")
        if not isinstance(self.lora_int_id, int) or not 0 < self.lora_int_id < 2**63:
            raise InvalidRequest(f"lora_int_id must be a positive integer, not {self.lora_int_id!r}", "lora_request")
