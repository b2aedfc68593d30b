"""All that a forward pass reads and writes, but for the weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from monoserve.models.kv_cache import KVCache
from monoserve_kernels.experts.mix import ExpertScratch
from monoserve_kernels.products.projection import Scratch


@dataclass
class Context:
    kv: KVCache
    # Activations, with a row for each token of the largest step.
    residual: Tensor
    qkv: Tensor
    attended: Tensor
    activated: Tensor
    branch: Tensor  # a block's output before it is added to the residual. It shares memory with `qkv`
    scratch: Scratch
    experts: ExpertScratch | None
    # Of the tokens that need logits, with a row for each row of those.
    picked_residual: Tensor
    picked_attended: Tensor
    picked_slots: Tensor
    taps: Mapping[int, Tensor]  # by layer id, for a connector or a drafter: a copy of `residual` at that point


class Rows(NamedTuple):
    """The tokens that a part of the pass runs on."""

    residual: Tensor
    live: Tensor | None  # [1]: those before the padding, if there may be any
    adapter_slots: Tensor | None  # each one's slot, if any may have one
