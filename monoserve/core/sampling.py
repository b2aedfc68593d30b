"""A request's sampling parameters, and their validation."""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field
from enum import Enum
from functools import wraps
from typing import Any, Self, TypeVar

from monoserve.core.errors import InvalidRequest
from monoserve.core.vllm_arguments import VLLM_ARGUMENTS, refuse_unsupported

T = TypeVar("T")

MAX_CHOICES = 1024  # prompts times n
MAX_BIASES = 1024
MAX_STOP_TOKENS = 128  # the limit for a request's stop tokens, and separately for the model's
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 4096  # characters, of a bad word too
MAX_BAD_WORDS = 512
MAX_BAD_TOKENS = 2048  # in all spellings of all bad words

_RANGES = {
    "n": (1, MAX_CHOICES),
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),  # beyond these, a penalised logit could overflow
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}
_MINIMUMS = {
    **dict.fromkeys(["max_tokens", "min_tokens", "logprobs", "prompt_logprobs"], 0),
    **dict.fromkeys(["top_k", "thinking_token_budget"], -1),
}
_MOST_ENTRIES = {
    "logit_bias": MAX_BIASES,
    "stop": MAX_STOP_STRINGS,
    "stop_token_ids": MAX_STOP_TOKENS,
    "bad_words": MAX_BAD_WORDS,
}


class RequestOutputKind(Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # the whole reply so far
    DELTA = 1  # what is new since the last output
    FINAL_ONLY = 2  # the whole reply, in a single output


def _real(value: Any) -> float:
    return float(value.__float__())  # float() alone would accept a string


def _index_or_off(value: Any) -> int | None:
    return None if (index := operator.index(value)) == -1 else index


def _strings(value: Any) -> tuple[str, ...]:
    return tuple(map(str.__str__, [value] if isinstance(value, str) else value or ()))


def _extras(value: Any) -> dict[str, Any] | None:
    if value and value.keys() - {"kv_transfer_params"}:
        raise InvalidRequest("extra_args may hold kv_transfer_params alone", "extra_args")
    return {"kv_transfer_params": {**(value["kv_transfer_params"] or {})}} if value else None


# A Python caller may pass any type, such as numpy's numbers, and a wrong type would otherwise fail inside a step.
_CONVERSIONS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(_RANGES, _real),
    **dict.fromkeys(["n", "min_tokens", "top_k"], operator.index),
    **dict.fromkeys(["max_tokens", "logprobs", "prompt_logprobs"], lambda v: None if v is None else operator.index(v)),
    **dict.fromkeys(["seed", "thinking_token_budget"], _index_or_off),
    "logit_bias": lambda biases: {operator.index(token): _real(bias) for token, bias in (biases or {}).items()},
    **dict.fromkeys(["stop", "bad_words"], _strings),
    "allowed_token_ids": lambda tokens: tuple(map(operator.index, tokens)),
    "extra_args": _extras,
    "output_kind": lambda kind: RequestOutputKind(kind.value),
    "stop_token_ids": lambda tokens: tuple(map(operator.index, () if tokens is None else tokens)),
}


def _taking_vllm_arguments(cls: type[T]) -> type[T]:
    """Has a class drop an argument that only vLLM has if it has no effect, and otherwise refuse it with advice."""
    init = cls.__init__

    @wraps(init)
    def checked_init(self: T, **given: Any) -> None:
        if lacking := given.keys() & VLLM_ARGUMENTS.keys():
            refuse_unsupported({name: given.pop(name) for name in lacking})
        init(self, **given)

    cls.__init__ = checked_init  # type: ignore[assignment, method-assign]
    return cls


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The constraint on a reply's text. Set exactly one of the first five fields."""

    json: dict[str, Any] | str | None = None  # a JSON schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    structural_tag: Any = None  # vLLM's field, declared so that it is refused instead of ignored


@_taking_vllm_arguments
@dataclass(kw_only=True)
class SamplingParams:
    """How a request's tokens are sampled. Checks that need no model run on creation, and `Admission` does the rest.

    The class is not frozen, because scripts written for vLLM assign to its fields. The engine gets a private copy.
    """

    n: int = 1
    max_tokens: int | None = 16  # None: the rest of the context
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0  # 0 and -1 are off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # None and -1 are random
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    thinking_token_budget: int | None = None  # None and -1 are off
    stop: Sequence[str] = ()  # a single string is accepted too
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # alternatives to report beside each token
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None  # for `LLM`; the engine uses `Request.grammar`
    detokenize: bool = True  # for `LLM`; if False, an output's text is empty
    extra_args: Mapping[str, Any] | None = None  # for an LLM, {"kv_transfer_params": {...}}
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE  # for `AsyncLLM`

    @classmethod
    def from_optional(cls, **given: Any) -> Self:
        """Takes None for any field's default. `max_tokens=None` keeps its meaning, which is no limit."""
        return cls(**{name: value for name, value in given.items() if value is not None or name == "max_tokens"})

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def __post_init__(self) -> None:
        for name, convert in _CONVERSIONS.items():
            value = getattr(self, name)
            try:
                # Most values are the default, which needs no conversion.
                if value is not getattr(SamplingParams, name, MISSING):
                    setattr(self, name, convert(value))
            except (TypeError, AttributeError, OverflowError):
                raise InvalidRequest(f"{name} cannot be {value!r}", name) from None
        for name, (low, high) in _RANGES.items():
            if not low <= (value := getattr(self, name)) <= high:  # NaN fails too
                raise InvalidRequest(f"{name} must be from {low:g} to {high:g}, not {value}", name)
        for name, least in _MINIMUMS.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise InvalidRequest(f"{name} must be at least {least}, not {value}", name)
        for name, most in _MOST_ENTRIES.items():
            if (count := len(getattr(self, name))) > most:
                raise InvalidRequest(f"{name} has {count} entries; send at most {most}", name)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequest(f"min_tokens must be at most max_tokens, which is {self.max_tokens}", "min_tokens")
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise InvalidRequest("logit_bias values must be from -100 to 100", "logit_bias")
        for name, each in (("stop", "stop string"), ("bad_words", "of bad_words")):
            if not all(0 < len(text) <= MAX_STOP_LENGTH for text in getattr(self, name)):
                raise InvalidRequest(f"each {each} must have 1 to {MAX_STOP_LENGTH} characters", name)
        if self.allowed_token_ids == ():
            raise InvalidRequest("allowed_token_ids is empty; to allow every token, leave it out", "allowed_token_ids")
