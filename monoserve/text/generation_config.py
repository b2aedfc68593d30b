"""Reads the sampling defaults and EOS tokens of generation_config.json.

A key that would change results, and that monoserve cannot honour, stops start-up.
"""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from monoserve.core.errors import StartupError
from monoserve.core.files import read_json
from monoserve.core.sampling import SamplingParams
from monoserve.core.settings import Count, TextSettings

_FILE = "generation_config.json"
_OVERRIDE = "--override-generation-config"

# Keys that make transformers choose other tokens, each with the value that turns it off. An empty value or 0 also turns
# a key off. Unlisted keys only tune transformers, or act only together with a listed key, as length_penalty does.
# max_length is ignored in favour of the context length: it does not affect which tokens are chosen, and checkpoints
# often have a stale one.
_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences", "min_length"], 1),
    **dict.fromkeys(["typical_p", "encoder_repetition_penalty", "guidance_scale"], 1.0),
    **dict.fromkeys(["top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "dola_layers", "token_healing"]),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty"]),
    **dict.fromkeys(["bad_words_ids", "begin_suppress_tokens", "sequence_bias", "constraints"]),
    **dict.fromkeys(["force_words_ids", "forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids"]),
    **dict.fromkeys(["watermarking_config", "max_time"]),
}


class _Defaults(msgspec.Struct):
    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    skip_special_tokens: bool | None = None
    max_tokens: Count | None = msgspec.field(default=None, name="max_new_tokens")
    min_tokens: Annotated[int, Meta(ge=0)] | None = msgspec.field(default=None, name="min_new_tokens")
    stop: str | list[str] | None = msgspec.field(default=None, name="stop_strings")
    logit_bias: list[int] | None = msgspec.field(default=None, name="suppress_tokens")


class _Eos(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


class GenerationConfig:
    def __init__(self, folder: Path, settings: TextSettings, vocab_size: int) -> None:
        choice, override = settings.generation_config, settings.override_generation_config
        known = [*_Defaults.__struct_encode_fields__, "eos_token_id"]
        if unknown := sorted(override.keys() - {*known, *_UNSUPPORTED}, key=str):
            raise StartupError(f"{_OVERRIDE} has no key {unknown[0]}; choose from {', '.join(known)}")
        own_path = folder / _FILE
        path = own_path if choice in ("auto", "vllm") else Path(choice) / _FILE
        own = read_json(own_path, optional=True)
        stored = {} if choice == "vllm" else own if choice == "auto" else read_json(path)
        kept = {key: value for key, value in stored.items() if key not in override}
        if override.get("temperature") is not None:  # the operator asks for sampling
            kept.pop("do_sample", None)
        self._defaults = _read_defaults(kept, str(path)) | _read_defaults(override, _OVERRIDE)
        biases = self._defaults.pop("logit_bias", {})  # transformers too passes over ids beyond the vocabulary
        self._biases = {token: bias for token, bias in biases.items() if 0 <= token < vocab_size}
        self.eos_tokens = _read_eos(own, str(own_path)) | _read_eos(kept, str(path)) | _read_eos(override, _OVERRIDE)
        # The model's own max_new_tokens is a default; the operator's is a limit too.
        is_limit = choice != "auto" or "max_new_tokens" in override
        self._max_tokens: int | None = self._defaults.get("max_tokens") if is_limit else None

    def sampling_params(self, given: dict[str, Any], max_tokens: int | None, max_model_len: int) -> SamplingParams:
        """Merges a request's values over the model's defaults, and those over the route's default `max_tokens`."""
        values: dict[str, Any] = {"max_tokens": max_tokens} | self._defaults
        if values["max_tokens"]:  # clamp the default, so that a client is refused only for a value that it sent
            values["max_tokens"] = min(values["max_tokens"], max_model_len)
        values |= {name: value for name, value in given.items() if value or name != "stop"}
        if self._biases:
            values["logit_bias"] = self._biases | values.get("logit_bias", {})
        if self._max_tokens:
            values["max_tokens"] = min(values["max_tokens"], self._max_tokens)
        if "min_tokens" in self._defaults and "min_tokens" not in given and values["max_tokens"] is not None:
            values["min_tokens"] = min(values["min_tokens"], max(values["max_tokens"], 0))
        return SamplingParams(**values)


def _read_defaults(values: dict[str, Any], source: str) -> dict[str, Any]:
    """Validates the defaults, and returns them as fields of SamplingParams."""
    if asked := [key for key in _UNSUPPORTED if not _is_off(key, values.get(key))]:
        without = f"{_OVERRIDE} '{json.dumps(dict.fromkeys(asked))}'"
        hint = "remove that" if source == _OVERRIDE else f"to generate without that, add {without}"
        raise StartupError(f"{source} sets {', '.join(asked)}, which monoserve does not support; {hint}")
    try:
        fields = msgspec.structs.asdict(msgspec.convert(values, _Defaults, strict=False))
        if fields.pop("do_sample") is False:
            fields["temperature"] = 0
        fields["logit_bias"] = dict.fromkeys(fields["logit_bias"] or (), -100.0) or None
        defaults = {name: value for name, value in fields.items() if value is not None}
        # Otherwise min_new_tokens would be checked against the default of 16.
        unlimited: dict[str, Any] = {"max_tokens": None}
        SamplingParams(**unlimited | defaults)
    except ValueError as error:
        hint = "" if source == _OVERRIDE else f"; correct it there, or give another value in {_OVERRIDE}"
        raise StartupError(f"{source} is not usable: {error}{hint}") from None
    return defaults


def _is_off(key: str, value: object) -> bool:
    if key in ("forced_bos_token_id", "forced_eos_token_id"):  # 0 is a token
        return value is None
    return not value or value == _UNSUPPORTED[key]


def _read_eos(values: dict[str, Any], source: str) -> frozenset[int]:
    try:
        ids = msgspec.convert(values, _Eos, strict=False).eos_token_id
    except ValueError as error:
        raise StartupError(f"{source} is not usable: {error}") from None
    return frozenset([ids] if isinstance(ids, int) else ids or [])
