"""Reads --speculative-config, and counts drafted and accepted tokens."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct

from monoserve.core.errors import StartupError
from monoserve.core.flags import read_json_flag
from monoserve.core.settings import Count, JsonObject, SpeculationSettings

EXTRACTION = "extract_hidden_states"  # vLLM configures this connector as a speculative method
_FLAG = "--speculative-config"
_EXAMPLE = '{"method": "ngram", "num_speculative_tokens": 4}'
_METHODS = ("ngram", "draft_model", "eagle3")
_LOOKUP_NAMES = ("ngram", "[ngram]", "ngram_gpu")
MAX_DEPTH = 32
_Depth = Annotated[int, Meta(ge=1, le=MAX_DEPTH)]
_MatchSize = Annotated[int, Meta(ge=1, le=64)]


class SpeculativeConfig(Struct, forbid_unknown_fields=True):
    method: str | None = None  # None leaves it to the model's config.json
    model: str = ""
    num_speculative_tokens: _Depth | None = None
    adaptive: bool = True
    prompt_lookup_min: _MatchSize = 1
    prompt_lookup_max: _MatchSize | None = None
    revision: str | None = None
    quantization: Literal["fp8"] | None = None
    max_model_len: Count | None = None
    # These are accepted and have no effect.
    enforce_eager: bool = False
    draft_tensor_parallel_size: Literal[1] = 1
    draft_sample_method: Literal["greedy", "probabilistic"] = "greedy"

    @property
    def lookup_sizes(self) -> tuple[int, int]:
        return self.prompt_lookup_min, self.prompt_lookup_max or max(self.prompt_lookup_min, 5)


@dataclass
class DraftTally:
    """Counts draft tokens. A draft is one sequence's draft tokens in one step, as in vLLM's metrics."""

    drafted: list[int]  # tokens, by their position in a draft
    accepted: list[int]

    def add(self, depth: int, accepted: int) -> None:
        for position in range(depth):
            self.drafted[position] += 1
            self.accepted[position] += position < accepted


def merge_shorthands(settings: SpeculationSettings) -> JsonObject:
    merged = dict(settings.speculative_config)
    for key, flag, value in (
        ("method", "--spec-method", settings.spec_method),
        ("model", "--spec-model", settings.spec_model),
        ("num_speculative_tokens", "--spec-tokens", settings.spec_tokens),
    ):
        if value is not None and merged.setdefault(key, value) != value:
            raise StartupError(f"{flag} is {value}, but {_FLAG} says {merged[key]}; drop one")
    return merged


def read_speculation(settings: SpeculationSettings) -> SpeculativeConfig | None:
    given = merge_shorthands(settings)
    if not given or (method := given.get("method")) == EXTRACTION:
        return None
    if isinstance(method, str) and method.endswith("mtp"):  # vLLM also has a name for each family, as qwen3_next_mtp
        raise StartupError(f"{_FLAG} asks for {method}, but MTP heads are not loaded; drop the flag, or use {_EXAMPLE}")
    if method not in (None, *_METHODS, *_LOOKUP_NAMES):
        raise StartupError(f"{_FLAG} has no method {method!r}; choose from {', '.join(_METHODS)} and {EXTRACTION}")
    if by_load := {"disable_by_batch_size", "num_speculative_tokens_per_batch_size"} & given.keys():
        raise StartupError(f"the number of drafts follows the load by itself; drop {min(by_load)} from {_FLAG}")
    config = read_json_flag(given, SpeculativeConfig, _FLAG, _EXAMPLE)
    if (config.method or config.model) in _LOOKUP_NAMES:
        if config.model not in ("", *_LOOKUP_NAMES) or config.quantization or config.revision:
            raise StartupError(f"ngram takes no model, revision or quantization; drop that from {_FLAG}")
        config.method = "ngram"
    elif not config.model:
        raise StartupError(f"{_FLAG} needs a model that drafts, or the method ngram; an example is {_EXAMPLE}")
    if config.lookup_sizes[0] > config.lookup_sizes[1]:
        raise StartupError(f"prompt_lookup_min is above prompt_lookup_max in {_FLAG}")
    return config
