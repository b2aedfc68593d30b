"""Finds the draft model or EAGLE head, checks that it suits the target model, and indexes its weights."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.core.files import read_json
from monoserve.core.settings import Settings, SourceSettings
from monoserve.core.speculation import SpeculativeConfig, merge_shorthands
from monoserve.models.checkpoint import Checkpoint
from monoserve.models.config import ModelConfig
from monoserve.models.eagle import EagleConfig, parse_eagle_config
from monoserve.models.names import EMBEDDING, HEAD
from monoserve.models.raw_config import read_raw_config
from monoserve.models.registry import parse_config
from monoserve.models.shards import Stored, index_shards

log = logging.getLogger(__name__)

_OFFSETS = "d2t"  # for each id of the draft vocabulary, what to add to get the target's id
_NOT_WEIGHTS = (_OFFSETS, "t2d", "verifier_norm.weight", "verifier_lm_head.weight")


@dataclass(frozen=True)
class DraftSource:
    checkpoint: Checkpoint
    config: ModelConfig
    eagle: EagleConfig | None
    max_length: int  # the drafter computes only the positions below this

    @cached_property
    def _first_index(self) -> dict[str, Stored]:
        """Returns the index that decides a head's shapes. Weights are read by a new index, as the files may change."""
        return index_shards(self.checkpoint.weight_files())

    @property
    def has_embedding(self) -> bool:
        """Returns whether an EAGLE head's file has an embedding of its own."""
        return EMBEDDING.removeprefix("model.") in self._first_index

    def index_weights(self) -> dict[str, Stored]:
        """Downloads the weights if needed, and returns their index under a decoder's names."""
        shards = index_shards(self.checkpoint.weight_files())
        if not self.eagle:
            return shards
        kept = {name: stored for name, stored in shards.items() if name not in _NOT_WEIGHTS}
        return {name if name == HEAD else f"model.{name}": stored for name, stored in kept.items()}

    def read_ids(self, target_size: int, is_dummy: bool) -> Tensor | None:
        """Returns the target's id for each of the drafter's first ids, or None if the vocabularies are the same."""
        if (size := self.config.vocab_size) == target_size:
            return None
        if not self.eagle or is_dummy:  # the vocabularies of two models differ only in their padding
            return torch.arange(min(size, target_size))
        if not (stored := self._first_index.get(_OFFSETS)):
            raise StartupError(f"the head in {self.checkpoint.folder} has a vocabulary of its own, and no {_OFFSETS}")
        with safe_open(stored.path, framework="pt") as file:
            offsets = file.get_tensor(_OFFSETS)
        ids = offsets.long() + torch.arange(size) if offsets.shape == (size,) else torch.empty(0)
        if len(ids.unique()) != size or ids.min() < 0 or ids.max() >= target_size:
            raise StartupError(
                f"the {_OFFSETS} of {stored.path} does not give {size} distinct tokens of the served model"
            )
        return ids


def find_target(settings: Settings) -> tuple[Settings, Checkpoint]:
    """Returns the settings and the checkpoint to serve.

    As in vLLM, an EAGLE head may be given as the model. Its target model is then served, under the head's name.
    """
    source = settings.source
    checkpoint = Checkpoint(source.model, source)
    raw = read_json(path := checkpoint.folder / "config.json")
    if "speculators_model_type" not in raw:
        return settings, checkpoint
    target: object = raw
    for key in ("speculators_config", "verifier", "name_or_path"):
        target = target.get(key) if isinstance(target, dict) else None
    given = merge_shorthands(settings.speculation)
    if not target or not isinstance(target, str) or given.get("model"):
        raise StartupError(f"{path} is a drafter's; serve the model that it was trained for, with it as --spec-model")
    log.info("%s is a drafter, so %s is served with it", source.model, target)
    config = given | {"model": source.model, "revision": source.revision}
    settings = replace(
        settings,
        source=replace(source, model=target, revision=None),
        server=replace(settings.server, served_model_name=settings.model_names),
        speculation=replace(settings.speculation, speculative_config=config),
    )
    return settings, Checkpoint(target, settings.source)


def find_draft_source(
    speculation: SpeculativeConfig, source: SourceSettings, target: ModelConfig, text_folder: Path
) -> DraftSource:
    checkpoint = Checkpoint(speculation.model, replace(source, model=speculation.model, revision=speculation.revision))
    raw, path = read_raw_config(checkpoint.folder), checkpoint.folder / "config.json"
    kind = raw.get("speculators_model_type") or "draft_model"
    if speculation.method == "eagle3" and kind == "draft_model":
        raise StartupError(
            f"{path} has no speculators_model_type; an EAGLE-3 head must be in the format of speculators, which "
            "`speculators convert` makes of others, and a whole model drafts by the method draft_model"
        )
    if kind not in ("draft_model", "eagle3"):
        raise StartupError(f"{path} is for the method {kind}; of what speculators trains, monoserve serves eagle3")
    if speculation.method not in (None, kind):
        raise StartupError(f"{path} is for the method {kind}, not {speculation.method}")
    eagle = parse_eagle_config(raw, path, target) if kind == "eagle3" else None
    if eagle and (speculation.quantization or raw.get("quantization_config")):
        raise StartupError("an EAGLE-3 head cannot be quantised")
    config = eagle.layers if eagle else parse_config(raw, {}, path)
    if config.delta_net:
        raise StartupError(
            f"{speculation.model} has recurrent layers, which a draft model must not have; use an EAGLE-3 head or the "
            "method ngram"
        )
    if not eagle:
        _check_tokenizer(checkpoint.folder / "tokenizer.json", text_folder / "tokenizer.json")
    return DraftSource(checkpoint, config, eagle, min(config.max_positions, speculation.max_model_len or 2**31))


def _check_tokenizer(own: Path, served: Path) -> None:
    """Refuses a draft model with another vocabulary, whose draft tokens would nearly all be rejected."""
    if own.exists() and own.read_bytes() != served.read_bytes() and _vocabulary(own) != _vocabulary(served):
        raise StartupError(f"{own} has other tokens than the served model; a draft model must share its tokenizer")


def _vocabulary(path: Path) -> object:
    model = read_json(path).get("model")
    return model.get("vocab") if isinstance(model, dict) else None
