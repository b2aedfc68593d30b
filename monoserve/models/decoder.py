"""The decoder that every supported architecture is a `Variant` of.

Once the last layer has attended, no token affects another. So the pass is in two parts, and the second runs only for
the tokens that need logits.
"""

import copy

import torch
from torch import Tensor

from monoserve.models.config import ModelConfig
from monoserve.models.context import Context, Rows
from monoserve.models.layers import MLP, Attention, MixtureOfExperts
from monoserve.models.linear import Builder
from monoserve.models.names import EMBEDDING, HEAD
from monoserve.models.weights import Weights
from monoserve_kernels.copy_rows import copy_rows
from monoserve_kernels.products.norm import rms_norm
from monoserve_kernels.products.project import project
from monoserve_kernels.products.projection import Projection


class Layer:
    def __init__(self, build: Builder, index: int, inputs: int | None = None) -> None:
        """With `inputs`, attention takes that many values for each token, which its caller has normalised."""
        name, variant, first = f"model.layers.{index}", build.config.variant, len(build.linears)
        input_norm = None if inputs else build.norm(f"{name}.input_layernorm")
        self.attention = Attention(build, f"{name}.self_attn", input_norm, index, inputs)
        norm, self._output_norms = build.norm(f"{name}.post_attention_layernorm"), None
        if variant.output_norms:
            self._output_norms = norm, build.norm(f"{name}.post_feedforward_layernorm")
            norm = build.norm(f"{name}.pre_feedforward_layernorm")
        self._mlp: MLP | MixtureOfExperts
        if (mixture := variant.mixture) and index in mixture.layers:
            self._mlp = MixtureOfExperts(build, f"{name}.{mixture.module}", norm, mixture)
        else:
            self._mlp = MLP(build, f"{name}.mlp", norm)
        # Layers of one kind launch the same kernels.
        self.kind = (self.attention.slides, *(linear.projection.weight.dtype for linear in build.linears[first:]))

    def finish(self, attended: Tensor, rows: Rows, context: Context) -> None:
        norms = self._output_norms
        out = context.branch[: len(attended)] if norms else rows.residual
        self.attention.output(attended, rows, context, out)
        if norms:
            rms_norm(out, norms[0], rows.residual, added=True)
        self._mlp.output(rows, context, out)
        if norms:
            rms_norm(out, norms[1], rows.residual, added=True)


class Decoder:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        vocab, hidden, build = config.vocab_size, config.hidden_size, Builder(config, weights)
        self.embedding = weights.declare({EMBEDDING: vocab}, hidden)
        self._layers = [Layer(build, index) for index in range(config.num_layers)]
        head = self.embedding if config.tied else weights.declare({HEAD: vocab}, hidden)
        self._head = Projection(head, norm=build.norm("model.norm"))
        scale = config.variant.embedding_scale  # rounded, as it was in training
        self._embedding_scale = scale and float(torch.tensor(scale, dtype=weights.dtype))
        self.linears, self.num_layers = build.linears, config.num_layers

    def forward(self, tokens: Tensor, context: Context, decoding: bool, adapted: bool) -> None:
        """Up to the last layer's attention. `decoding` promises that every member has one token."""
        rows = _all_rows(len(tokens), context, adapted)
        torch.index_select(self.embedding, 0, tokens, out=rows.residual)
        if self._embedding_scale:
            rows.residual.mul_(self._embedding_scale)
        for index, layer in enumerate(self._layers):
            if index in context.taps:
                copy_rows(context.taps[index][: len(tokens)], rows.residual)
            attended = layer.attention.attend(rows, context, decoding)
            if index + 1 < len(self._layers):
                layer.finish(attended, rows, context)

    def finish_all(self, count: int, context: Context, adapted: bool) -> None:
        """Leaves the last layer's output in `residual`, for every token. No logits can be had after that."""
        self._layers[-1].finish(context.attended[:count], _all_rows(count, context, adapted), context)

    def logits(self, places: Tensor, live: Tensor | None, context: Context, adapted: bool, into: Tensor) -> Tensor:
        """The rest, for the tokens at these places of the batch."""
        count, c = len(places), context
        # First, so that the next settles it: the adapters' kernels read it before they wait.
        slots = torch.index_select(c.kv.batch.adapter_slots, 0, places, out=c.picked_slots[:count]) if adapted else None
        residual = torch.index_select(c.residual, 0, places, out=c.picked_residual[:count])
        attended = torch.index_select(c.attended, 0, places, out=c.picked_attended[:count])
        self._layers[-1].finish(attended, Rows(residual, live, slots), context)
        project(residual, self._head, into[:count], context.scratch)
        return into[:count]

    def abridged(self) -> "Decoder":
        """With only as many layers as it takes to launch every kernel that the whole does."""
        short = copy.copy(self)
        short._layers = [*{layer.kind: layer for layer in self._layers[:-1]}.values(), self._layers[-1]]
        return short


def _all_rows(count: int, context: Context, adapted: bool) -> Rows:
    return Rows(context.residual[:count], context.kv.batch.live, context.kv.batch.adapter_slots if adapted else None)
