"""All that a forward pass reads and writes, but for the weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from monoserve_kernels.attention.work import AttentionWork, cut_attention_work
from monoserve_kernels.experts.mix import ExpertScratch
from monoserve_kernels.gather import gather_inputs
from monoserve_kernels.products.projection import Scratch
from monoserve_kernels.state import Batch, RequestTable


class Reach(NamedTuple):
    """What the layers that slide have in common, or those that do not."""

    work: AttentionWork
    cos_sin: Tensor


@dataclass
class Context:
    batch: Batch
    table: RequestTable
    reaches: Mapping[bool, Reach]  # by whether a layer slides
    # Activations, with a row for each token of the largest step.
    residual: Tensor
    qkv: Tensor
    attended: Tensor
    activated: Tensor
    branch: Tensor  # a result on its way to an output norm
    scratch: Scratch
    experts: ExpertScratch | None
    # Of the tokens that need logits, with a row for each row of those.
    picked_residual: Tensor
    picked_attended: Tensor
    picked_slots: Tensor
    taps: Mapping[int, Tensor]  # by layer id, for a connector or a drafter: a copy of `residual` at that point
    pool: Tensor  # [blocks, layers, K/V, KV heads, block size, head size]. It is put in last, to take all that is left
    first_layer: int = 0  # where the model's layers begin among the pool's

    def gather(self, num_tokens: int, attends: bool = True) -> Tensor:
        """Derives the batch from the table, with attention's work items if it `attends`. Returns its tokens."""
        gather_inputs(tokens := self.batch.tokens[:num_tokens], self.batch, self.table, self.pool.shape[4])
        for reach in self.reaches.values() if attends else ():
            cut_attention_work(tokens, self.batch, reach.work)
        return tokens


class Rows(NamedTuple):
    """The tokens that a part of the pass runs on."""

    residual: Tensor
    live: Tensor | None  # [1]: those before the padding, if there may be any
    adapter_slots: Tensor | None  # each one's slot, if any may have one
