"""Estimates the least arithmetic and memory traffic that a step needs, from the model's shape."""

import math
from typing import NamedTuple

from monoserve.models.config import ModelConfig


class Cost(NamedTuple):
    flops: int
    read_bytes: int
    write_bytes: int


class BytesPerWeight(NamedTuple):
    """The mean size of a weight, with its share of the scales, in each part of a model."""

    layers: float  # apart from their experts
    experts: float
    head: float


class CostModel:
    """Counts matrix products and attention. Each weight, each token's KV and each activation is read once a step.

    Tokens are assumed to choose experts at random. Adapters are not counted. Only `of_attention` counts windows
    and recurrent states.
    """

    def __init__(
        self, config: ModelConfig, itemsize: int, sizes: BytesPerWeight | None = None, kv_itemsize: int = 0
    ) -> None:
        layers, hidden, mixture = config.num_layers, config.hidden_size, config.mixture
        # These three are summed over the layers.
        queries = sum(spec.heads * spec.head_size for spec in config.attention)
        keys = sum(spec.kv_heads * spec.head_size for spec in config.attention)
        projected = sum(spec.qkv_size for spec in config.attention)
        inner, last = [spec.active_size for spec in config.feed_forward], config.attention[-1]
        sparse = [spec for spec in config.feed_forward if spec.mixture]
        sizes = sizes or BytesPerWeight(itemsize, itemsize, itemsize)
        matrices = hidden * (projected + queries) + 3 * hidden * sum(inner)
        state_size = 0  # the values of a sequence's recurrent states
        if delta := config.delta_net:
            matrices += len(delta.layers) * hidden * (delta.projected_width + delta.value_width)
            state_size = len(delta.layers) * delta.value_width * delta.key_size
        self._state_flops, self._state_bytes = 6 * state_size, 4 * state_size
        head = hidden * config.vocab_size
        # The end of the last layer and the head run only for the tokens that need logits.
        self._logits_weights = hidden * (last.heads * last.head_size + 3 * inner[-1]) + head
        self._token_weights = matrices + head - self._logits_weights
        self._pair_flops = 4 * queries
        self._share_chosen = mixture.top_k / mixture.experts if mixture else 1
        experts = 3 * hidden * mixture.inner_size * mixture.experts * len(sparse) if mixture else 0
        self._expert_bytes, chosen = experts * sizes.experts, experts * self._share_chosen
        # These are read by a step of one token.
        self._weight_bytes = round((matrices - chosen) * sizes.layers + chosen * sizes.experts + head * sizes.head)
        self._kv_bytes = 2 * keys * (kv_itemsize or itemsize)  # read for each token of context
        stored = sum(spec.kv_heads * spec.head_size for spec in config.attention if spec.kv_from is None)
        self._stored_bytes = 2 * stored * (kv_itemsize or itemsize)
        self.num_layers = layers
        # By the window and whether it is chunked: the FLOPs of a query-key pair, and a token's bytes of KV.
        self._by_window: dict[tuple[float, bool], tuple[int, int]] = {}
        for spec in config.attention:
            flops, size = self._by_window.get(window := (spec.window or math.inf, spec.chunked), (0, 0))
            size += 2 * spec.kv_heads * spec.head_size * (kv_itemsize or itemsize)
            self._by_window[window] = flops + 4 * spec.heads * spec.head_size, size
        self._activation_bytes = (projected + queries + 2 * layers * hidden + sum(inner)) * itemsize
        self._logits_bytes = config.vocab_size * itemsize

    def of_step(self, tokens: int, logits: int, context: int, pairs: int) -> Cost:
        """Returns the cost of a step that reads `context` tokens of KV, and scores `pairs` query-key pairs."""
        activations = tokens * self._activation_bytes + logits * self._logits_bytes
        unchosen = 1 - self._share_chosen
        further_experts = round(self._expert_bytes * (unchosen - unchosen**tokens))
        return Cost(
            flops=2 * (tokens * self._token_weights + logits * self._logits_weights) + pairs * self._pair_flops,
            read_bytes=self._weight_bytes + further_experts + context * self._kv_bytes + activations,
            write_bytes=tokens * self._stored_bytes + activations,
        )

    def of_attention(self, start: int, count: int) -> tuple[float, float]:
        """Returns the FLOPs and the bytes of state read, for `count` tokens of a sequence that come after `start`."""
        flops, read_bytes = float(count * self._state_flops), float(self._state_bytes)
        for (window, chunked), (pair_flops, kv_bytes) in self._by_window.items():
            earlier = start % window if chunked else min(start, window - 1)  # that the first token sees
            inside = min(window - earlier, count)  # these see all of those, and the rest a window, or half a chunk
            pairs = inside * (earlier + (inside + 1) / 2)
            pairs += (count - inside) * (min(window, count - inside) / 2 if chunked else min(window, start + count))
            flops += pairs * pair_flops
            read_bytes += (earlier + count) * kv_bytes
        return flops, read_bytes
