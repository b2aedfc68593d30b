"""The decoder that every supported architecture is a `Variant` of."""

import torch
from torch import Tensor

from monoserve.models.config import ModelConfig
from monoserve.models.layers import MLP, AddNorm, Attention, Context
from monoserve.models.weights import EMBEDDING, HEAD, Weights


class Layer:
    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        name = f"model.layers.{index}"
        self.attention_norm = AddNorm(weights, f"{name}.input_layernorm", config)
        self.attention = Attention(weights, f"{name}.self_attn", config, index)
        self.mlp_norm = AddNorm(weights, f"{name}.post_attention_layernorm", config)
        self.mlp = MLP(weights, f"{name}.mlp", config)


class Decoder:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        vocab, hidden = config.vocab_size, config.hidden_size
        self._embedding = weights.declare({EMBEDDING: vocab}, hidden)
        self._layers = [Layer(weights, config, index) for index in range(config.num_layers)]
        self._norm = AddNorm(weights, "model.norm", config)
        self._head = self._embedding if config.tied else weights.declare({HEAD: vocab}, hidden)

    def forward(self, tokens: Tensor, context: Context) -> None:
        """Leaves each token's final, normalised state in `context.hidden`."""
        x = torch.index_select(self._embedding, 0, tokens, out=context.hidden[: len(tokens)])
        residual = context.residual[: len(tokens)].zero_()
        for layer in self._layers:
            x = layer.attention(layer.attention_norm(x, residual), context)
            x = layer.mlp(layer.mlp_norm(x, residual), context)
        self._norm(x, residual)

    def logits(self, hidden: Tensor, into: Tensor) -> Tensor:
        return torch.mm(hidden, self._head.T, out=into[: len(hidden)])
