"""The parts of a decoder. They allocate nothing in a step: results go into the buffers of the `Context`."""

from torch import Tensor

from monoserve.models.context import Context, Rows
from monoserve.models.linear import Builder
from monoserve.models.variant import Mixture
from monoserve_kernels.attention.rope import QKNorm
from monoserve_kernels.experts.mix import Experts, mix_experts
from monoserve_kernels.products.project import feed_forward, project, project_adapted
from monoserve_kernels.products.projection import Norm


class Attention:
    def __init__(self, build: Builder, name: str, norm: Norm | None, layer: int, inputs: int | None = None) -> None:
        config, variant = build.config, build.config.variant
        size, hidden = config.head_size, config.hidden_size
        queries, keys = config.num_heads * size, config.num_kv_heads * size
        qkv = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self._qkv = build.linear(qkv, inputs or hidden, variant.qkv_bias, norm)
        output = {f"{name}.o_proj": hidden}
        self._output = build.linear(output, queries, variant.output_bias, None, added=not variant.output_norms)
        self._qk_norm = None
        if variant.qk_norm:
            query, key = (build.norm(f"{name}.{part}_norm", size) for part in "qk")
            self._qk_norm = QKNorm(query.weight, *key)
        self._kv_scales = build.weights.kv_scales.declare(name)
        self.slides = layer in variant.sliding_layers
        self._head_size = size
        self._layer = layer

    def attend(self, rows: Rows, context: Context, decoding: bool) -> Tensor:
        count, c = len(rows.residual), context
        qkv, attended = c.qkv[:count], c.attended[:count]
        project_adapted(rows.residual, self._qkv.projection, qkv, c.scratch, rows.adapter_slots)
        qkv, out = qkv.view(count, -1, self._head_size), attended.view(count, -1, self._head_size)
        c.kv.attend(self._layer, qkv, out, self._qk_norm, self._kv_scales, decoding)
        return attended

    def store(self, x: Tensor, context: Context) -> None:
        """Writes keys and values alone, for tokens whose attention nobody needs."""
        c, whole, queries = context, self._qkv.projection, context.attended.shape[1]
        part = whole._replace(weight=whole.weight[queries:], bias=None if whole.bias is None else whole.bias[queries:])
        kv = c.qkv.view(-1)[: len(x) * len(part.weight)].view(len(x), -1)
        project(x, part, kv, c.scratch)
        c.kv.store(self._layer, kv.view(len(x), -1, self._head_size), self._qk_norm, self._kv_scales)

    def output(self, attended: Tensor, rows: Rows, context: Context, out: Tensor) -> None:
        project_adapted(attended, self._output.projection, out, context.scratch, rows.adapter_slots)


class MLP:
    def __init__(self, build: Builder, name: str, norm: Norm) -> None:
        hidden, inner, variant = build.config.hidden_size, build.config.mlp_size, build.config.variant
        gate_up, down = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, {f"{name}.down_proj": hidden}
        self._up = build.linear(gate_up, hidden, variant.mlp_bias, norm, variant.gate)
        self._down = build.linear(down, inner, variant.mlp_bias, None, added=not variant.output_norms)

    def output(self, rows: Rows, context: Context, out: Tensor) -> None:
        up, down, between = self._up.projection, self._down.projection, context.activated[: len(out)]
        feed_forward(rows.residual, up, down, between, out, context.scratch, rows.adapter_slots)


class MixtureOfExperts:
    def __init__(self, build: Builder, name: str, norm: Norm, mixture: Mixture) -> None:
        hidden, inner, (gate, up, down) = build.config.hidden_size, mixture.inner_size, mixture.matrices
        experts = [f"{name}.experts.{index}" for index in range(mixture.experts)]
        self._router = build.router(f"{name}.gate", mixture.experts, norm)
        gate_up = [{f"{expert}.{gate}": inner, f"{expert}.{up}": inner} for expert in experts]
        self._up = build.experts(gate_up, hidden, norm, build.config.variant.gate)
        self._down = build.experts([{f"{expert}.{down}": hidden} for expert in experts], inner, None)
        self._renormalize = mixture.renormalize

    def output(self, rows: Rows, context: Context, out: Tensor) -> None:
        assert context.experts and out is rows.residual, "no architecture has both experts and output norms"
        experts = Experts(self._router.projection, self._up.projection, self._down.projection, self._renormalize)
        mix_experts(out, experts, context.experts, context.scratch, rows.live, rows.adapter_slots)
