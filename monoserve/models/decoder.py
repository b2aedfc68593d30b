"""The decoder that every supported architecture is a `Variant` of.

Once the last layer has attended, no token affects another. So the pass is in two parts, and the second runs only for
the tokens that need logits.
"""

import copy

import torch
from torch import Tensor

from monoserve.models.config import ModelConfig
from monoserve.models.layers import MLP, Attention, Context, declare_norm
from monoserve.models.weights import EMBEDDING, HEAD, Weights
from monoserve_kernels.copy_rows import copy_rows
from monoserve_kernels.project import project
from monoserve_kernels.projection import Projection


class Layer:
    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        name = f"model.layers.{index}"
        attention_norm = declare_norm(weights, f"{name}.input_layernorm", config)
        self.attention = Attention(weights, f"{name}.self_attn", config, attention_norm, index)
        self.mlp = MLP(
            weights, f"{name}.mlp", config, declare_norm(weights, f"{name}.post_attention_layernorm", config)
        )

    def finish(self, attended: Tensor, residual: Tensor, context: Context) -> None:
        self.attention.add_output(attended, residual, context)
        self.mlp.add_output(residual, context)


class Decoder:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        vocab, hidden = config.vocab_size, config.hidden_size
        self._embedding = weights.declare({EMBEDDING: vocab}, hidden)
        self._layers = [Layer(weights, config, index) for index in range(config.num_layers)]
        head = self._embedding if config.tied else weights.declare({HEAD: vocab}, hidden)
        self._head = Projection(head, norm=declare_norm(weights, "model.norm", config))

    def forward(self, tokens: Tensor, context: Context, decoding: bool) -> None:
        """Up to the last layer's attention. `decoding` promises that every member has one token."""
        residual = torch.index_select(self._embedding, 0, tokens, out=context.residual[: len(tokens)])
        for index, layer in enumerate(self._layers):
            if index in context.taps:
                copy_rows(context.taps[index][: len(tokens)], residual)
            attended = layer.attention.attend(residual, context, decoding)
            if layer is not self._layers[-1]:
                layer.finish(attended, residual, context)

    def finish_all(self, count: int, context: Context) -> None:
        """Leaves the last layer's output in `residual`, for every token. No logits can be had after that."""
        self._layers[-1].finish(context.attended[:count], context.residual[:count], context)

    def logits(self, places: Tensor, context: Context, into: Tensor) -> Tensor:
        """The rest, for the tokens at these places of the batch."""
        count = len(places)
        residual = torch.index_select(context.residual, 0, places, out=context.picked_residual[:count])
        attended = torch.index_select(context.attended, 0, places, out=context.picked_attended[:count])
        self._layers[-1].finish(attended, residual, context)
        project(residual, self._head, into[:count], context.scratch)
        return into[:count]

    def abridged(self) -> "Decoder":
        """With only as many layers as it takes to launch every kernel that the whole does."""
        short = copy.copy(self)
        short._layers = self._layers[:2]
        return short
