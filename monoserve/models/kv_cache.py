"""One model's view of the KV pool, through which its attention layers write and read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from monoserve.models.layer_state import AttentionSpec
from monoserve_kernels.attention.decode import decode_attention
from monoserve_kernels.attention.paged import paged_attention
from monoserve_kernels.attention.rope import QKNorm, rope_and_store
from monoserve_kernels.attention.work import AttentionWork, cut_attention_work
from monoserve_kernels.gather import gather_inputs
from monoserve_kernels.state import Batch, RequestTable


class AttentionGroup(NamedTuple):
    work: AttentionWork
    cos_sin: Tensor


@dataclass
class KVCache:
    batch: Batch
    table: RequestTable
    specs: Sequence[AttentionSpec]
    groups: Mapping[AttentionSpec, AttentionGroup]
    pool: Tensor
    first_layer: int = 0

    def gather(self, num_tokens: int, attends: bool = True) -> Tensor:
        gather_inputs(tokens := self.batch.tokens[:num_tokens], self.batch, self.table, self.pool.shape[4])
        for group in self.groups.values() if attends else ():
            cut_attention_work(tokens, self.batch, group.work)
        return tokens

    def attend(
        self, layer: int, qkv: Tensor, out: Tensor, norm: QKNorm | None, scales: Tensor | None, decoding: bool
    ) -> None:
        """Rotates the queries and keys, stores the keys and values, and writes attention's result to `out`."""
        (work, cos_sin), place = self.groups[self.specs[layer]], self.first_layer + layer
        if decoding:
            decode_attention(qkv, cos_sin, norm, self.pool, place, self.batch, self.table, work, out, scales)
        else:
            self.store(layer, qkv, norm, scales)
            paged_attention(qkv, self.pool, place, self.batch, self.table, work, out, scales)

    def store(self, layer: int, qkv: Tensor, norm: QKNorm | None, scales: Tensor | None) -> None:
        """Rotates and stores the keys and values. `qkv` may have no query heads."""
        cos_sin = self.groups[self.specs[layer]].cos_sin
        rope_and_store(qkv, cos_sin, norm, self.batch, self.pool, self.first_layer + layer, scales)
