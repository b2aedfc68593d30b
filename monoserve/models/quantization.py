"""Which weights are FP8, and which of them share a scale: from `quantization_config`, or from --quantization."""

import fnmatch
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec

from monoserve.core.errors import StartupError
from monoserve.core.settings import Count
from monoserve.models.names import spellings
from monoserve.models.raw_config import convert

_SERVED = "monoserve serves FP8 (quant_method fp8, compressed-tensors or modelopt), bfloat16, float16 and float32"


@dataclass(frozen=True)
class Quantization:
    block: tuple[int, int] | None = None  # None is a scale for each row
    targets: tuple[str, ...] = ("Linear",)
    ignored: tuple[str, ...] = ()

    def covers(self, module: str) -> bool:
        names, (targets, ignored) = spellings(module), self._patterns
        return targets.match(names) and not ignored.match(names)

    @cached_property
    def _patterns(self) -> tuple["_Patterns", "_Patterns"]:
        return _Patterns(self.targets), _Patterns(self.ignored)


class _Patterns:
    """Each is a class, `re:` and a regex, a name with `*` in it, or part of a name.

    A hundred of them may meet 18,000 experts' matrices.
    """

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self._has_all = "Linear" in patterns
        self._regexes = [_compile(pattern) for pattern in patterns if pattern.startswith("re:")]
        if wildcards := [pattern for pattern in patterns if "*" in pattern and not pattern.startswith("re:")]:
            self._regexes.append(re.compile("|".join(map(fnmatch.translate, wildcards))))
        self._parts = [f".{pattern}." for pattern in patterns if not pattern.startswith("re:")]

    def match(self, names: set[str]) -> bool:
        dotted = "\n".join(f".{name}." for name in names)
        is_named = any(map(dotted.__contains__, self._parts))
        return self._has_all or is_named or any(regex.match(name) for regex in self._regexes for name in names)


class _Fp8(msgspec.Struct):
    fmt: str = "e4m3"
    expert_dtype: Literal["fp8"] | None = None
    weight_block_size: tuple[Count, Count] | None = None
    modules_to_not_convert: tuple[str, ...] | None = None
    ignored_layers: tuple[str, ...] | None = None


class _Scheme(msgspec.Struct, frozen=True):
    type: str = "int"
    num_bits: int = 8
    strategy: str | None = "tensor"
    symmetric: bool = True
    block_structure: tuple[Count, Count] | None = None


class _Group(msgspec.Struct):
    weights: _Scheme | None = None
    targets: tuple[str, ...] = ("Linear",)


class _Compressed(msgspec.Struct):
    config_groups: dict[str, _Group] | None = None
    ignore: tuple[str, ...] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None
    moe_sparsity_config: None = None


class _ModelOpt(msgspec.Struct):
    quant_algo: str | None  # None if only the KV cache was calibrated
    exclude_modules: tuple[str, ...] | None = None  # as hf_quant_config.json has it
    ignore: tuple[str, ...] | None = None  # as config.json has it


def read_quantization(raw: object) -> Quantization | None:
    if not raw:
        return None
    problem = "quantization_config is not usable"
    given = convert(raw, dict[str, Any], problem)
    method = given.get("quant_method") or ("modelopt" if given.keys() & {"quant_algo", "quantization"} else None)
    if method == "modelopt":
        return _read_modelopt(given.get("quantization", given))
    if method == "compressed-tensors":
        return _read_compressed(convert(raw, _Compressed, problem))
    if method != "fp8":
        raise StartupError(f"the checkpoint is quantised with {method}, which is not supported; {_SERVED}")
    fields = convert(raw, _Fp8, problem)
    if fields.fmt != "e4m3":
        raise StartupError(f"the checkpoint's FP8 is {fields.fmt}; only e4m3 is supported")
    ignored = (*(fields.modules_to_not_convert or ()), *(fields.ignored_layers or ()))
    return Quantization(fields.weight_block_size, ignored=ignored)


def choose_quantization(of_checkpoint: Quantization | None, flag: str | None) -> Quantization | None:
    if flag is None or (of_checkpoint and flag in ("fp8", "compressed-tensors", "modelopt")):
        return of_checkpoint
    if flag != "fp8":
        raise StartupError(f"--quantization {flag} is not supported; fp8 is, and an FP8 checkpoint needs no flag")
    return Quantization()


def _read_modelopt(raw: object) -> Quantization | None:
    fields = convert(raw, _ModelOpt, "the checkpoint is quantised with modelopt, and its settings are not usable")
    if fields.quant_algo is None:
        return None
    if fields.quant_algo.upper() not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        raise StartupError(
            f"the checkpoint is quantised with modelopt to {fields.quant_algo}, which is not supported; of ModelOpt's "
            "algorithms, monoserve serves FP8 and FP8_PER_CHANNEL_PER_TOKEN"
        )
    return Quantization(ignored=(*(fields.exclude_modules or ()), *(fields.ignore or ())))


def _read_compressed(fields: _Compressed) -> Quantization | None:
    if fields.transform_config or (fields.sparsity_config or {}).get("format", "dense") != "dense":
        raise StartupError(f"compressed-tensors with a transform_config or sparse storage is not supported; {_SERVED}")
    groups = [(group.weights, group.targets) for group in (fields.config_groups or {}).values() if group.weights]
    for scheme, _ in groups:
        is_fp8 = (scheme.type, scheme.num_bits, scheme.symmetric) == ("float", 8, True)
        if not is_fp8 or scheme.strategy not in ("tensor", "channel", "block"):
            raise StartupError(
                f"the checkpoint is quantised with compressed-tensors to {scheme.type}{scheme.num_bits} by "
                f"{scheme.strategy}, which is not supported; {_SERVED}"
            )
    blocks = {scheme.block_structure if scheme.strategy == "block" else None for scheme, _ in groups}
    if len(blocks) > 1:
        raise StartupError("compressed-tensors with blocks of several shapes is not supported")
    targets = tuple(target for _, named in groups for target in named)
    return Quantization(blocks.pop(), targets, fields.ignore or ()) if groups else None


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern.removeprefix("re:"))
    except re.error as error:
        raise StartupError(f"quantization_config has the pattern {pattern!r}, which is no regex: {error}") from None
