"""The gated delta net, which stands in attention's place in a layer, and keeps a recurrent state instead of KV."""

import torch
from torch import Tensor

from monoserve.models.context import Context, Rows, narrowed
from monoserve.models.layers import Output
from monoserve.models.linear import Builder
from monoserve_kernels.delta_net.layout import TAPS, DeltaInputs, DeltaWeights
from monoserve_kernels.products.project import project_adapted
from monoserve_kernels.products.projection import Norm


class DeltaNet:
    """Computes out_proj(norm(recurrence(q, k, v, a, b)) * silu(z)) of norm(x), where q, k and v are convolved in time.

    The twin in `monoserve_kernels.delta_net` has the recurrence's equations.
    """

    def __init__(self, build: Builder, name: str, layer: int, norm: Norm) -> None:
        spec, hidden, declare = build.config.delta_net, build.config.hidden_size, build.weights.declare
        assert spec
        keys, heads = build.share.heads(spec.key_heads) * spec.key_size, build.share.heads(spec.value_heads)
        values, first_layer = heads * spec.value_size, build.share.layers(build.config.num_layers).start
        self.spec, self.width = spec, values.held
        self._index = sum(first_layer <= each < layer for each in spec.layers)  # among the stage's delta nets
        wide = {f"{name}.in_proj_qkv": keys + keys + values, f"{name}.in_proj_z": values}
        rates = {f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}
        if build.weights.quantization:  # the rates are small, and an error in a decay adds up over the tokens
            self._inputs = [build.linear(wide, hidden, False, norm), build.unquantized(rates, norm)]
        else:
            self._inputs = [build.linear(wide | rates, hidden, False, norm)]
        self.output = Output(build, f"{name}.out_proj", values, bias=False, added=True)
        self._weights = DeltaWeights(
            convolution=declare({f"{name}.conv1d.weight": keys + keys + values}, 1, TAPS).squeeze(1),
            a_log=declare({f"{name}.A_log": heads}, dtype=torch.float32),
            dt_bias=declare({f"{name}.dt_bias": heads}, dtype=torch.float32),
            norm=declare({f"{name}.norm.weight": spec.value_size}),
            eps=build.config.norm_eps,
        )
        self.linears = [*self._inputs, self.output.linear]

    def attend(self, rows: Rows, context: Context, decoding: bool) -> Tensor:
        """Advances the members' states, and returns the result before the output projection."""
        count, room, start, parts = len(rows.residual), context.qkv.view(-1), 0, list[Tensor]()
        for linear in self._inputs:
            width = linear.projection.weight.shape[0]
            projected = room[start : start + count * width].view(count, width)
            project_adapted(rows.residual, linear.projection, projected, context.scratch, rows.adapter_slots)
            parts += projected.split([side.held for side in linear.modules[0].values()], 1)
            start += len(context.qkv) * width
        attended = narrowed(context.attended, count, self.width)
        context.kv.recur(self._index, DeltaInputs(*parts), self._weights, attended, decoding)
        return attended
