"""Declares a model's norms and linear layers, and lists the linear layers so that adapters can be attached to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from monoserve.models.config import ModelConfig
from monoserve.models.weights import Weights
from monoserve_kernels.formats.dense import dense
from monoserve_kernels.products.projection import Gate, Norm, Projection

Modules = Mapping[str, int]  # the modules that are stacked in one matrix, with the outputs of each


@dataclass
class Linear:
    projection: Projection  # replaced by one with adapters, once the adapter slots are allocated
    modules: Sequence[Modules]  # one entry for each expert, or a single entry


class Builder:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.config = config
        self.weights = weights
        self.linears: list[Linear] = []
        self._kv_scales: dict[int, Tensor | None] = {}  # by attention layer

    def norm(self, name: str, size: int | None = None, offset: float = 0.0) -> Norm:
        config = self.config
        weight = self.weights.declare({f"{name}.weight": size or config.hidden_size})
        return Norm(weight, config.norm_eps, offset)

    def kv_scales(self, name: str, layer: int) -> Tensor | None:
        """Returns the scales of the KV that the attention module `name` reads, which may be an earlier layer's."""
        spec, scales = self.config.attention[layer], self.weights.kv_scales
        if spec.kv_from is not None:
            scales.pass_over(name)
            return self._kv_scales[spec.kv_from]
        return self._kv_scales.setdefault(layer, scales.declare(name, spec.kv_heads))

    def linear(
        self,
        modules: Modules,
        inputs: int,
        bias: bool,
        norm: Norm | None,
        gate: Gate | None = None,
        added: bool = False,
    ) -> Linear:
        weight = self.weights.declare_matrix(modules, inputs, of_experts=False)
        biases = self.weights.declare({f"{name}.bias": rows for name, rows in modules.items()}) if bias else None
        return self._keep(Projection(weight, biases, norm, gate, added), [modules])

    def router(self, name: str, experts: int, norm: Norm, bias: bool = False) -> Linear:
        linear = self.unquantized({name: experts}, norm)
        if bias:
            linear.projection = linear.projection._replace(bias=self.weights.declare({f"{name}.bias": experts}))
        return linear

    def unquantized(self, modules: Modules, norm: Norm) -> Linear:
        """Declares a small matrix on the hidden state, which keeps the model's dtype in any checkpoint."""
        rows = {f"{name}.weight": count for name, count in modules.items()}
        return self._keep(Projection(dense(self.weights.declare(rows, self.config.hidden_size)), norm=norm), [modules])

    def experts(
        self,
        modules: Sequence[Modules],
        inputs: int,
        bias: str | None,  # the name of one tensor that has a row for each expert
        norm: Norm | None,
        gate: Gate | None = None,
        added: bool = False,
    ) -> Linear:
        stacked = {name: rows for expert in modules for name, rows in expert.items()}
        weight = self.weights.declare_matrix(stacked, inputs, of_experts=True).as_experts(len(modules))
        biases = self.weights.declare({bias: len(modules)}, weight.shape[1]) if bias else None
        return self._keep(Projection(weight, biases, norm, gate, added), modules)

    def _keep(self, projection: Projection, modules: Sequence[Modules]) -> Linear:
        self.linears.append(Linear(projection, modules))
        return self.linears[-1]
