"""Estimates the arithmetic and the memory traffic that a step cannot do without, from the model's shape."""

from typing import NamedTuple

from monoserve.models.config import ModelConfig


class Cost(NamedTuple):
    flops: int
    read_bytes: int
    write_bytes: int


class CostModel:
    """Counts matrix products and attention. Each weight, each token's KV and each activation is read once a step."""

    def __init__(self, config: ModelConfig, itemsize: int) -> None:
        layers, hidden = config.num_layers, config.hidden_size
        queries, keys = config.num_heads * config.head_size, config.num_kv_heads * config.head_size
        before_attention, after_attention = hidden * (queries + 2 * keys), hidden * (queries + 3 * config.mlp_size)
        # The end of the last layer and the head run only for the tokens that need logits.
        self._token_weights = layers * before_attention + (layers - 1) * after_attention
        self._logits_weights = after_attention + hidden * config.vocab_size
        self._pair_flops = 4 * layers * queries
        self._weight_bytes = (self._token_weights + self._logits_weights) * itemsize
        self._kv_bytes = 2 * layers * keys * itemsize
        self._activation_bytes = layers * (2 * queries + 2 * keys + config.mlp_size + 2 * hidden) * itemsize
        self._logits_bytes = config.vocab_size * itemsize

    def of_step(self, tokens: int, logits: int, context: int, pairs: int) -> Cost:
        """`context` is the tokens of KV that are read, and `pairs` those of a query and a key that it may see."""
        passed_on = tokens * self._activation_bytes + logits * self._logits_bytes
        return Cost(
            flops=2 * (tokens * self._token_weights + logits * self._logits_weights) + pairs * self._pair_flops,
            read_bytes=self._weight_bytes + context * self._kv_bytes + passed_on,
            write_bytes=tokens * self._kv_bytes + passed_on,
        )
