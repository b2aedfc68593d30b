"""Parses a profile's options, from --profiler-config and from each start request. The names are vLLM's."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from monoserve.core.errors import InvalidRequest, StartupError

Steps = Annotated[int, Meta(ge=0, le=2**62)]

_UNBOUNDED = "would add events without limit, and so pause the server for long"


class ProfilerConfig(Struct, frozen=True, forbid_unknown_fields=True):
    profiler: Literal["torch", "cuda"] = "torch"
    torch_profiler_dir: str = ""
    delay_iterations: Steps = 0
    max_iterations: Steps = 0  # 0 records until the cap on events is reached
    torch_profiler_record_shapes: bool = False
    torch_profiler_with_flops: bool = False
    torch_profiler_use_gzip: bool = True
    torch_profiler_with_stack: bool = False
    torch_profiler_with_memory: bool = False
    # These have no effect: HTTP has no process of its own, and a summary is always written.
    ignore_frontend: bool = False
    torch_profiler_dump_cuda_time_total: bool = True

    def __post_init__(self) -> None:
        if self.torch_profiler_with_stack or self.torch_profiler_with_memory:
            raise ValueError(f"torch_profiler_with_stack and torch_profiler_with_memory {_UNBOUNDED}")
        if self.torch_profiler_dir and self.profiler != "torch":
            raise ValueError("torch_profiler_dir is of no use to the cuda profiler, whose trace Nsight Systems writes")
        if "://" in self.torch_profiler_dir or "\0" in self.torch_profiler_dir:
            raise ValueError("torch_profiler_dir must be a local folder")

    @property
    def folder(self) -> Path:
        default = os.path.join(os.getenv("XDG_CACHE_HOME") or "~/.cache", "monoserve", "traces")
        return Path(os.path.abspath(os.path.expanduser(self.torch_profiler_dir or default)))


def read_profiler_config(values: dict[str, Any], on_gpu: bool) -> ProfilerConfig:
    try:
        given = {key: value for key, value in values.items() if value is not None}
        config = msgspec.convert(given, ProfilerConfig, strict=False)
    except msgspec.ValidationError as error:
        keys = f"; the keys are {', '.join(ProfilerConfig.__struct_fields__)}" if "unknown" in str(error) else ""
        raise StartupError(f"--profiler-config is not usable: {str(error).replace('`$.', '`')}{keys}") from None
    if config.profiler == "cuda" and not on_gpu:
        raise StartupError("--profiler-config asks for the cuda profiler, which needs a GPU; choose torch")
    if config.torch_profiler_dir:  # the first profile creates the folder
        nearest = next(path for path in (config.folder, *config.folder.parents) if os.path.exists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise StartupError(f"--profiler-config names {config.folder}, but {nearest} is not a writable folder")
    return config


class _TorchOptions(Struct, forbid_unknown_fields=True):
    record_shapes: bool | None = None
    with_flops: bool | None = None
    with_stack: bool = False
    profile_memory: bool = False


class StartProfileBody(Struct):
    profile_prefix: str | None = None
    delay_iterations: Steps | None = None
    max_iterations: Steps | None = None
    profiler_kwargs: _TorchOptions | None = None


@dataclass(frozen=True)
class ProfileOptions:
    prefix: str
    delay_steps: int
    max_steps: int
    record_shapes: bool
    with_flops: bool


def read_profile_options(values: dict[str, Any], config: ProfilerConfig) -> ProfileOptions:
    """Returns the options of one start request, with defaults from `config`."""
    try:
        start = msgspec.convert(values, StartProfileBody)
    except msgspec.ValidationError as error:
        raise InvalidRequest(str(error).replace("`$.", "`")) from None
    prefix, kwargs = start.profile_prefix, start.profiler_kwargs or _TorchOptions()
    if prefix is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", prefix):
        message = "a prefix is 1 to 128 letters, digits, dots, dashes and underscores, a letter or digit first"
        raise InvalidRequest(message, "profile_prefix")
    if kwargs.with_stack or kwargs.profile_memory:
        raise InvalidRequest(f"with_stack and profile_memory {_UNBOUNDED}", "profiler_kwargs")
    return ProfileOptions(
        prefix or "",
        config.delay_iterations if start.delay_iterations is None else start.delay_iterations,
        config.max_iterations if start.max_iterations is None else start.max_iterations,
        config.torch_profiler_record_shapes if kwargs.record_shapes is None else kwargs.record_shapes,
        config.torch_profiler_with_flops if kwargs.with_flops is None else kwargs.with_flops,
    )
