"""Runs a family's embedding, layers and head.

Once the last layer has attended, no token affects another. So the pass has two parts: `forward` runs all tokens up to
that point, and `logits` runs the rest for only those tokens that need logits.

A stage of a pipeline has only some of the layers. Unless it is the first, it begins with what `context.residual` holds,
and unless it is the last, it leaves its output there.
"""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from monoserve.models.context import Context, Rows, narrowed
from monoserve.models.delta_net import DeltaNet
from monoserve.models.layers import MLP, Attention, Embedding, LMHead, MixtureOfExperts
from monoserve.models.linear import Linear
from monoserve_kernels.copy_rows import copy_rows


@dataclass
class Layer:
    """The usual pre-norm layer. A family with other equations subclasses it.

    x += attention(norm(x))
    x += mlp(norm(x))
    """

    attention: Attention | DeltaNet
    mlp: MLP | MixtureOfExperts

    def attend(self, rows: Rows, context: Context, decoding: bool) -> Tensor:
        """Runs the part of the layer in which tokens see each other."""
        return self.attention.attend(rows, context, decoding)

    def finish(self, attended: Tensor, rows: Rows, context: Context) -> None:
        """Runs the rest of the layer, in which each token is alone, and updates `rows.residual`."""
        self.attention.output(attended, rows, context, out=rows.residual)
        self.mlp.output(rows, context, out=rows.residual)

    @property
    def linears(self) -> list[Linear]:
        return self.attention.linears + self.mlp.linears

    @property
    def kind(self) -> Hashable:
        """Returns a key that two layers share only if they launch the same kernels."""
        weights = (linear.projection.weight for linear in self.linears)
        return type(self).__name__, self.attention.spec, tuple((weight.format, weight.shape) for weight in weights)


class Decoder:
    def __init__(self, embedding: Embedding, layers: Sequence[Layer], head: LMHead, linears: Sequence[Linear]) -> None:
        self._embedding, self._layers, self._head = embedding, layers, head
        self.embedding, self.linears, self.num_layers = embedding.weight, linears, len(layers)
        self.vocab_size, self.first_layer, self._is_last = embedding.tokens.size, 0, True

    def stage(self, layers: range) -> "Decoder":
        """Returns a copy that runs only these layers."""
        part = copy.copy(self)
        part._layers = self._layers[layers.start : layers.stop]
        part.first_layer, part._is_last = layers.start, layers.stop == self.num_layers
        return part

    def forward(self, tokens: Tensor, context: Context, decoding: bool, adapted: bool) -> None:
        """Runs all tokens through the last layer's attention. `decoding` promises one token for each sequence."""
        rows = _all_rows(len(tokens), context, adapted)
        if self.first_layer:
            # Attention reads its items before its PDL wait, so some kernel without PDL must settle them.
            rows.residual[:1].mul_(1)
        else:
            self._embedding.embed(tokens, rows, context)
        for index, layer in enumerate(self._layers, self.first_layer):
            if index:
                context.add_images(rows.residual, index)  # DeepStack
            if index in context.taps:
                copy_rows(context.taps[index][: len(tokens)], rows.residual)
            attended = layer.attend(rows, context, decoding)
            if not self._is_last or layer is not self._layers[-1]:
                layer.finish(attended, rows, context)

    def finish_all(self, count: int, context: Context, adapted: bool) -> None:
        """Writes the last layer's output for every token to `context.residual`. `logits` cannot be called after it."""
        last = self._layers[-1]
        last.finish(
            narrowed(context.attended, count, last.attention.width), _all_rows(count, context, adapted), context
        )

    def logits(self, places: Tensor, live: Tensor | None, context: Context, adapted: bool, into: Tensor) -> Tensor:
        """Finishes the last layer for the tokens at these indices of the batch, and returns their logits."""
        count, c, width = len(places), context, self._layers[-1].attention.width
        # The LoRA kernels read the slots before their PDL wait. Gathering the slots first lets the next gather, which
        # is launched without PDL, guarantee that they are written.
        slots = torch.index_select(c.kv.batch.adapter_slots, 0, places, out=c.picked_slots[:count]) if adapted else None
        residual = torch.index_select(c.residual, 0, places, out=c.picked_residual[:count])
        attended = narrowed(c.picked_attended, count, width)
        torch.index_select(narrowed(c.attended, len(c.attended), width), 0, places, out=attended)
        inputs = None
        if c.layer_inputs is not None and c.picked_inputs is not None:
            inputs = torch.index_select(c.layer_inputs[-1], 0, places, out=c.picked_inputs[:count])[None]
        self._layers[-1].finish(attended, Rows(residual, live, slots, inputs), context)
        self._head.logits(residual, context, into[:count])
        return into[:count]

    def abridged(self) -> "Decoder":
        """Returns a copy with one layer of each kind, which launches every kernel that the whole model does."""
        short = copy.copy(self)
        short._layers = [*{layer.kind: layer for layer in self._layers[:-1]}.values(), self._layers[-1]]
        return short


def _all_rows(count: int, context: Context, adapted: bool) -> Rows:
    batch, inputs = context.kv.batch, None if context.layer_inputs is None else context.layer_inputs[:, :count]
    return Rows(context.residual[:count], batch.live, batch.adapter_slots if adapted else None, inputs)
