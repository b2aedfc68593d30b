"""The sampling defaults and EOS tokens of generation_config.json."""

from pathlib import Path
from typing import Any

import msgspec

from monoserve.core.errors import StartupError
from monoserve.core.files import read_json
from monoserve.core.sampling import SamplingParams
from monoserve.core.settings import Count, TextSettings

_FILE = "generation_config.json"


class _Defaults(msgspec.Struct, omit_defaults=True):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    skip_special_tokens: bool | None = None
    max_new_tokens: Count | None = None


class GenerationConfig:
    def __init__(self, folder: Path, settings: TextSettings) -> None:
        own, choice = read_json(folder / _FILE, optional=True), settings.generation_config
        by_operator = {} if choice in ("auto", "vllm") else read_json(Path(choice) / _FILE)
        known = [*_Defaults.__struct_fields__, "eos_token_id"]
        if unknown := sorted(settings.override_generation_config.keys() - known):
            raise StartupError(f"--override-generation-config has no key {unknown[0]}; choose from {', '.join(known)}")
        by_operator |= settings.override_generation_config
        try:
            values = (own if choice == "auto" else {}) | by_operator
            self._defaults: dict[str, Any] = msgspec.to_builtins(msgspec.convert(values, _Defaults))
            if "max_new_tokens" in self._defaults:
                self._defaults["max_tokens"] = self._defaults.pop("max_new_tokens")
            SamplingParams(**self._defaults)
            eos = [msgspec.convert(part.get("eos_token_id"), int | list[int] | None) for part in (own, by_operator)]
        except ValueError as error:
            raise StartupError(f"{_FILE} is not usable: {error}; mend it with --override-generation-config") from None
        self.eos_tokens = frozenset(token for ids in eos for token in ([ids] if isinstance(ids, int) else ids or []))
        # The model's own max_new_tokens is a default; the operator's is a limit too.
        self._max_tokens: int | None = by_operator.get("max_new_tokens")

    def sampling_params(self, given: dict[str, Any], max_tokens: int | None, max_model_len: int) -> SamplingParams:
        """What a request gave, over the model's defaults, over the route's `max_tokens`."""
        values: dict[str, Any] = {"max_tokens": max_tokens} | self._defaults
        if values["max_tokens"]:  # a client is refused only for what it asked for itself
            values["max_tokens"] = min(values["max_tokens"], max_model_len)
        values |= given
        if self._max_tokens:
            values["max_tokens"] = min(values["max_tokens"], self._max_tokens)
        return SamplingParams(**values)
