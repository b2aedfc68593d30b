"""Decides which codec each module's weight has, from a checkpoint's `quantization_config` or from --quantization.

This file reads what the quantisation tools have in common: the method, and the modules that it applies to. Each codec
recognises its own settings.
"""

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from monoserve.core.errors import StartupError
from monoserve.models.codecs.codec import QuantizedCodec, Scheme
from monoserve.models.codecs.fp8 import SELF_DESCRIBING, Fp8Codec
from monoserve.models.names import spellings

CODECS: tuple[type[QuantizedCodec], ...] = (Fp8Codec,)

_SERVED = "monoserve serves FP8 (quant_method fp8, compressed-tensors or modelopt), bfloat16, float16 and float32"


class Rule(NamedTuple):
    codec: QuantizedCodec
    targets: tuple[str, ...] = ("Linear",)  # patterns for the modules that have this codec


@dataclass(frozen=True)
class Quantization:
    rules: tuple[Rule, ...]
    ignored: tuple[str, ...] = ()  # patterns for the modules that are not quantised, whatever the rules say

    def codec_for(self, module: str) -> QuantizedCodec | None:
        """Returns the codec of the first rule that applies to a module, or None if the module is not quantised."""
        names, (rules, ignored) = spellings(module), self._patterns
        codec = next((codec for codec, targets in rules if targets.match(names)), None)
        return None if ignored.match(names) else codec

    @cached_property
    def _patterns(self) -> tuple[list[tuple[QuantizedCodec, "_Patterns"]], "_Patterns"]:
        return [(codec, _Patterns(targets)) for codec, targets in self.rules], _Patterns(self.ignored)


class _Patterns:
    """Matches module names against patterns: a class name, `re:` and a regex, a name with `*`, or part of a name.

    The patterns are prepared once, because a hundred of them may be tried on 18,000 expert matrices.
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


class _Exceptions(msgspec.Struct):
    modules_to_not_convert: tuple[str, ...] | None = None
    ignored_layers: tuple[str, ...] | None = None


class _Group(msgspec.Struct):
    weights: Scheme | None = None
    targets: tuple[str, ...] = ("Linear",)


class _Compressed(msgspec.Struct):
    config_groups: dict[str, _Group] | None = None
    ignore: tuple[str, ...] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None
    moe_sparsity_config: None = None


class _ModelOpt(msgspec.Struct):
    quant_algo: str | None  # None if only the KV cache was calibrated
    exclude_modules: tuple[str, ...] | None = None  # the name in hf_quant_config.json
    ignore: tuple[str, ...] | None = None  # the name in config.json


def read_quantization(raw: object) -> Quantization | None:
    """Reads a `quantization_config`, and refuses by name an encoding that no codec recognises."""
    if not raw:
        return None
    problem = "quantization_config is not usable"
    try:
        given = msgspec.convert(raw, dict[str, Any])
        method = given.get("quant_method") or ("modelopt" if given.keys() & {"quant_algo", "quantization"} else None)
        if method == "modelopt":
            problem = "the checkpoint is quantised with modelopt, and its settings are not usable"
            return _read_modelopt(given.get("quantization", given))
        return _read_compressed(given) if method == "compressed-tensors" else _read_other(str(method), given)
    except msgspec.ValidationError as error:
        raise StartupError(f"{problem}: {error}") from None


def choose_quantization(of_checkpoint: Quantization | None, flag: str | None) -> Quantization | None:
    """Combines the checkpoint's quantisation with --quantization, which rounds a plain checkpoint as it loads."""
    if flag is None or (of_checkpoint and flag in ("fp8", "compressed-tensors", "modelopt")):
        return of_checkpoint
    if flag != "fp8":
        raise StartupError(f"--quantization {flag} is not supported; fp8 is, and an FP8 checkpoint needs no flag")
    return Quantization((Rule(Fp8Codec()),))


def check_loadable(served: Quantization | None, other: Quantization | None) -> None:
    """Refuses an update from a checkpoint whose encoding the served model's codecs would misread."""
    known = {*SELF_DESCRIBING, *(rule.codec for rule in (served.rules if served else ()))}
    for codec, _ in other.rules if other else ():
        if codec not in known:
            raise StartupError(f"the checkpoint's {codec.description}, and the served model's is not")


def _recognize(method: str, settings: Mapping[str, Any]) -> QuantizedCodec | None:
    return next(filter(None, (codec.recognize(method, settings) for codec in CODECS)), None)


def _read_other(method: str, given: Mapping[str, Any]) -> Quantization:
    if not (codec := _recognize(method, given)):
        raise StartupError(f"the checkpoint is quantised with {method}, which is not supported; {_SERVED}")
    fields = msgspec.convert(given, _Exceptions)
    return Quantization((Rule(codec),), (*(fields.modules_to_not_convert or ()), *(fields.ignored_layers or ())))


def _read_modelopt(given: Any) -> Quantization | None:
    fields = msgspec.convert(given, _ModelOpt)
    if fields.quant_algo is None:
        return None
    if not (codec := _recognize("modelopt", given)):
        raise StartupError(
            f"the checkpoint is quantised with modelopt to {fields.quant_algo}, which is not supported; of ModelOpt's "
            "algorithms, monoserve serves FP8 and FP8_PER_CHANNEL_PER_TOKEN"
        )
    return Quantization((Rule(codec),), (*(fields.exclude_modules or ()), *(fields.ignore or ())))


def _read_compressed(given: Mapping[str, Any]) -> Quantization | None:
    fields, rules = msgspec.convert(given, _Compressed), []
    if fields.transform_config or (fields.sparsity_config or {}).get("format", "dense") != "dense":
        raise StartupError(f"compressed-tensors with a transform_config or sparse storage is not supported; {_SERVED}")
    for name, group in (fields.config_groups or {}).items():
        if not (scheme := group.weights):
            continue
        if not (codec := _recognize("compressed-tensors", given["config_groups"][name])):
            raise StartupError(
                f"the checkpoint is quantised with compressed-tensors to {scheme.type}{scheme.num_bits} by "
                f"{scheme.strategy}, which is not supported; {_SERVED}"
            )
        rules.append(Rule(codec, group.targets))
    if len({codec for codec, _ in rules if isinstance(codec, Fp8Codec)}) > 1:
        raise StartupError("compressed-tensors with blocks of several shapes is not supported")
    return Quantization(tuple(rules), fields.ignore or ()) if rules else None


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern.removeprefix("re:"))
    except re.error as error:
        raise StartupError(f"quantization_config has the pattern {pattern!r}, which is no regex: {error}") from None
