"""Declares a model's norms and linear layers, and lists the linear layers so that adapters can be attached to them."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from torch import Tensor

from monoserve.models.config import ModelConfig
from monoserve.models.share import WHOLE, Share
from monoserve.models.side import Side
from monoserve.models.weights import Weights
from monoserve_kernels.formats.dense import dense
from monoserve_kernels.products.projection import Gate, Norm, Projection

Modules = Mapping[str, int | Side]  # the modules that are stacked in one matrix, with the outputs of each


@dataclass
class Linear:
    projection: Projection  # replaced by one with adapters, once the adapter slots are allocated
    modules: Sequence[Mapping[str, Side]]  # one entry for each expert, or a single entry
    inputs: Side

    @property
    def is_held(self) -> bool:
        return not self.projection.weight.tensors[0].is_meta


class Builder:
    """A size may be a `Side`, if the rank holds only a part. With a part of the inputs, it gets a partial result."""

    def __init__(self, config: ModelConfig, weights: Weights, share: Share = WHOLE) -> None:
        self.config, self.weights, self.share = config, weights, share
        self.linears: list[Linear] = []
        self._kv_scales: dict[int, Tensor | None] = {}  # by attention layer

    def norm(self, name: str, size: int | None = None, offset: float = 0.0) -> Norm:
        config = self.config
        weight = self.weights.declare({f"{name}.weight": size or config.hidden_size})
        return Norm(weight, config.norm_eps, offset)

    def kv_scales(self, name: str, layer: int) -> Tensor | None:
        """Returns the scales of the KV that the attention module `name` reads, which may be an earlier layer's."""
        spec = self.config.attention[layer]
        if spec.kv_from is not None:
            self.weights.kv_scales.pass_over(name)
            return self._kv_scales[spec.kv_from]
        return self._kv_scales.setdefault(layer, self.weights.declare_kv_scales(name, self.share.heads(spec.kv_heads)))

    def linear(
        self,
        modules: Modules,
        inputs: int | Side,
        bias: bool,
        norm: Norm | None,
        gate: Gate | None = None,
        added: bool = False,
    ) -> Linear:
        weight = self.weights.declare_matrix(modules, inputs, of_experts=False)
        biases = self._biases({f"{name}.bias": rows for name, rows in modules.items()}, inputs) if bias else None
        return self._keep(Projection(weight, biases, norm, gate, added), [modules], inputs)

    def router(self, name: str, experts: int, norm: Norm, bias: bool = False) -> Linear:
        linear = self.unquantized({name: experts}, norm)
        if bias:
            linear.projection = linear.projection._replace(bias=self.weights.declare({f"{name}.bias": experts}))
        return linear

    def unquantized(self, modules: Modules, norm: Norm) -> Linear:
        """Declares a small matrix on the hidden state, which keeps the model's dtype in any checkpoint."""
        rows, hidden = {f"{name}.weight": count for name, count in modules.items()}, self.config.hidden_size
        return self._keep(Projection(dense(self.weights.declare(rows, hidden)), norm=norm), [modules], hidden)

    def experts(
        self,
        modules: Sequence[Modules],
        held: Side,  # which of those experts the rank holds
        inputs: int | Side,
        bias: str | None,  # the name of one tensor that has a row for each expert
        norm: Norm | None,
        gate: Gate | None = None,
        added: bool = False,
    ) -> Linear:
        outputs = reduce(operator.add, map(Side.of, modules[0].values()))
        modules = [
            expert if index in held.runs[0] else {name: Side(Side.of(rows).size, ()) for name, rows in expert.items()}
            for index, expert in enumerate(modules)
        ]
        stacked = {name: rows for expert in modules for name, rows in expert.items()}
        weight = self.weights.declare_matrix(stacked, inputs, of_experts=True).as_experts(held.held)
        biases = self._biases({bias: held}, inputs, outputs) if bias else None
        return self._keep(Projection(weight, biases, norm, gate, added), modules, inputs)

    def _biases(self, rows: Modules, inputs: int | Side, *columns: Side) -> Tensor | None:
        """Of the ranks that sum partial results, only the first adds the bias."""
        with self.weights.only_if(is_first := Side.of(inputs).first == 0):
            biases = self.weights.declare(rows, *columns)
        return biases if is_first else None

    def _keep(self, projection: Projection, modules: Sequence[Modules], inputs: int | Side) -> Linear:
        sides = [{name: Side.of(rows) for name, rows in each.items()} for each in modules]
        self.linears.append(Linear(projection, sides, Side.of(inputs)))
        return self.linears[-1]
