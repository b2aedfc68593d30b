"""vLLM's `EngineArgs`: the keyword arguments of `LLM` and `AsyncLLM`, as an object."""

import argparse
import copy
import dataclasses
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import torch

from monoserve.core.errors import StartupError
from monoserve.core.flags import ENGINE_FLAGS, add_engine_flags, make_settings
from monoserve.core.settings import Settings

if TYPE_CHECKING:
    from types import SimpleNamespace as _Fields
else:
    _Fields = dataclasses.make_dataclass("_Fields", [(name, Any, None) for name in ENGINE_FLAGS], repr=False)


class EngineArgs(_Fields):
    """A dataclass with a field for each flag, which is None for the default. The engine checks the values."""

    def __repr__(self) -> str:
        return f"EngineArgs({', '.join(f'{k}={v!r}' for k, v in vars(self).items() if v is not None)})"

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        add_engine_flags(parser)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{name: value for name, value in vars(args).items() if name in ENGINE_FLAGS})


AsyncEngineArgs = EngineArgs


def read_settings(keywords: Mapping[str, Any]) -> Settings:
    if not keywords.get("model"):
        raise StartupError("name a model, which is a Hugging Face name or a folder")
    settings = make_settings({name: _plain(value) for name, value in keywords.items() if value is not None})
    _refuse_log_settings(settings)
    return settings


def _refuse_log_settings(settings: Settings) -> None:
    for group, name in [
        (settings.observe, "log_format"),
        (settings.observe, "log_level"),
        (settings.server, "enable_log_requests"),
        (settings.server, "otlp_traces_endpoint"),
    ]:
        if getattr(group, name) != getattr(type(group), name):
            cure = "set up Python's logger `monoserve`, and read a request's times from RequestOutput.metrics"
            raise StartupError(f"{name} is for the commands; in a program, {cure}")


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else copy.deepcopy(value)
