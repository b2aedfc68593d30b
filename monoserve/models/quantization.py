"""Decides which codec each module's weight has. `quantization_config.py` reads the rules from a checkpoint."""

import fnmatch
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from monoserve.core.errors import StartupError
from monoserve.models.codecs.codec import SCALES, QuantizedCodec
from monoserve.models.codecs.fp8 import SELF_DESCRIBING, Fp8Codec
from monoserve.models.codecs.fp8_weights import Fp8WeightsCodec
from monoserve.models.codecs.packed import PackedCodec
from monoserve.models.names import HEAD_MODULE, spellings

EVERY = "Linear"  # the pattern that matches any module

# vLLM's values of --quantization, which there choose among kernels too, by the `quant_method` that they fit.
_FLAGS = {
    "awq": ("awq", "awq_marlin", "auto_awq", "moe_wna16"),
    "gptq": ("gptq", "gptq_marlin", "auto_gptq", "moe_wna16"),
    "compressed-tensors": ("compressed-tensors",),
    "modelopt": ("modelopt", "modelopt_fp4", "modelopt_mixed"),
    "mxfp4": ("mxfp4", "gpt_oss_mxfp4"),
}
_FP8_FLAGS = ("fp8", "compressed-tensors", "modelopt")


class Rule(NamedTuple):
    codec: QuantizedCodec
    targets: tuple[str, ...] = (EVERY,)  # patterns for the modules that have this codec


@dataclass(frozen=True)
class Quantization:
    rules: tuple[Rule, ...]
    ignored: tuple[str, ...] = ()  # patterns for the modules that are not quantised, whatever the rules say
    only: tuple[str, ...] = (EVERY,)  # patterns for the modules that may be quantised
    method: str = "fp8"
    tensor_names: frozenset[str] = field(default=frozenset(), repr=False)  # of the checkpoint, if they are known

    @property
    def four_bit_codecs(self) -> set[QuantizedCodec]:
        return {codec for codec, _ in self.rules if not codec.takes_floats}

    @property
    def hides_dtype(self) -> bool:
        """Whether the tool writes float16 into config.json, even for a model that was trained in bfloat16."""
        return self.method in ("awq", "gptq")

    def reader_for(self, module: str) -> QuantizedCodec | None:
        """Returns the codec that reads a module's weight if the files have it quantised: that of its first rule."""
        return self._first_rule(spellings(module))[0]

    def codec_for(self, module: str) -> QuantizedCodec | None:
        """Returns the codec by which a module's memory is laid out, or None if the module is not quantised.

        The tools' lists of exceptions are often incomplete, so for a packed codec the tensors' names decide.
        """
        codec, targets = self._first_rule(names := spellings(module))
        if isinstance(codec, PackedCodec) and (is_stored := self._is_stored(codec, names)) is not None:
            return codec if is_stored else None
        # Tools leave the head alone unless they are told otherwise, and do not all say so.
        if module == HEAD_MODULE and not (isinstance(codec, PackedCodec) and targets and targets.name(names)):
            return None
        ignored, only = self._limits
        return codec if only.match(names) and not ignored.match(names) else None

    def _first_rule(self, names: set[str]) -> tuple[QuantizedCodec | None, "_Patterns | None"]:
        return next(((codec, targets) for codec, targets in self._rules if targets.match(names)), (None, None))

    def _is_stored(self, codec: QuantizedCodec, names: set[str]) -> bool | None:
        """Returns whether the files have a module quantised, or None if their names do not tell."""
        if not (stored := self.tensor_names):
            return None
        if any(
            f"{name}.{suffix}" in stored for suffix, role in codec.roles.items() if role == SCALES for name in names
        ):
            return True
        is_plain = any(f"{name}.weight" in stored or name.rsplit(".", 2)[0] in self._plain_experts for name in names)
        return False if is_plain else None

    @cached_property
    def _plain_experts(self) -> set[str]:
        """The modules that hold a layer's experts stacked, and have no scales for them."""
        names = (name for name in self.tensor_names if ".experts.down_proj" in name and not name.endswith("_bias"))
        stacks = [name.partition(".down_proj") for name in names]
        return {module for module, _, rest in stacks if not rest} - {module for module, _, rest in stacks if rest}

    @cached_property
    def _rules(self) -> list[tuple[QuantizedCodec, "_Patterns"]]:
        return [(codec, _Patterns(targets)) for codec, targets in self.rules]

    @cached_property
    def _limits(self) -> tuple["_Patterns", "_Patterns"]:
        return _Patterns(self.ignored), _Patterns(self.only)


class _Patterns:
    """Matches module names against patterns: `EVERY`, `re:` and a regex, a name with `*`, or whole parts of a name.

    The patterns are prepared once, because hundreds of them may be tried on 30,000 expert matrices.
    """

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self._has_all = EVERY in patterns
        self._regexes = [_compile(pattern) for pattern in patterns if pattern.startswith("re:")]
        plain = [pattern for pattern in patterns if not pattern.startswith("re:")]
        if wildcards := [each for pattern in plain if "*" in pattern for each in (pattern, f"{pattern}.*")]:
            self._regexes.append(re.compile("|".join(map(fnmatch.translate, wildcards))))
        self._runs = {tuple(pattern.strip(".").split(".")) for pattern in plain if "*" not in pattern} - {(EVERY,)}
        self._lengths = set(map(len, self._runs))

    def match(self, names: set[str]) -> bool:
        return self._has_all or self.name(names)

    def name(self, names: set[str]) -> bool:
        """Returns whether a pattern other than `EVERY` matches."""
        for parts in (tuple(name.split(".")) for name in names if self._runs):
            if any(
                parts[at : at + size] in self._runs for size in self._lengths for at in range(len(parts) - size + 1)
            ):
                return True
        return any(regex.match(name) for regex in self._regexes for name in names)


def choose_quantization(
    of_checkpoint: Quantization | None, flag: str | None, tensor_names: Callable[[], Collection[str]] | None = None
) -> Quantization | None:
    """Combines the checkpoint's quantisation with --quantization, which rounds a plain checkpoint as it loads."""
    if not of_checkpoint:
        if flag not in (None, "fp8"):
            raise StartupError(
                f"--quantization {flag} is not supported for a checkpoint that is not quantised; fp8 is, and a "
                "quantised checkpoint needs no flag"
            )
        return Quantization((Rule(Fp8Codec()),)) if flag else None
    if flag not in (
        None,
        *_FLAGS.get(of_checkpoint.method, ()),
        *(() if of_checkpoint.four_bit_codecs else _FP8_FLAGS),
    ):
        raise StartupError(
            f"--quantization {flag} does not fit the checkpoint, which is quantised with {of_checkpoint.method} and "
            "needs no flag"
        )
    if tensor_names and any(isinstance(codec, PackedCodec) for codec, _ in of_checkpoint.rules):
        return replace(of_checkpoint, tensor_names=frozenset(tensor_names()))
    return of_checkpoint


def check_loadable(served: Quantization | None, other: Quantization | None) -> None:
    """Refuses an update from a checkpoint whose encoding the served model's codecs would misread, or cannot hold."""
    ours, theirs = (_as_in_files(each) for each in (served, other))
    for codec in theirs:
        if codec not in (*SELF_DESCRIBING, *ours):
            raise StartupError(f"the checkpoint's {codec.description}, and the served model's is not")
    for codec in ours:
        if not codec.takes_floats and codec not in theirs:
            raise StartupError(
                f"the served model's {codec.description}, and the checkpoint's is not; monoserve does not round "
                "weights to 4 bits"
            )


def _as_in_files(quantization: Quantization | None) -> list[QuantizedCodec]:
    codecs = [rule.codec for rule in quantization.rules] if quantization else []
    return [codec.stored if isinstance(codec, Fp8WeightsCodec) else codec for codec in codecs]


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern.removeprefix("re:"))
    except re.error as error:
        raise StartupError(f"quantization_config has the pattern {pattern!r}, which is no regex: {error}") from None
