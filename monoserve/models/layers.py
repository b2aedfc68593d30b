"""The parts that families build their models from.

No part allocates in a step: results go into the buffers of the `Context`. A block's input norm is an argument of the
block, because the kernels fuse it into the first projection. So is `added`, which fuses the residual add into the last.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from monoserve.models.context import Context, Rows, narrowed
from monoserve.models.linear import Builder, Linear
from monoserve.models.names import EMBEDDING
from monoserve_kernels.attention.rope import QKNorm
from monoserve_kernels.experts.mix import Experts, mix_experts
from monoserve_kernels.experts.routing import Weighing
from monoserve_kernels.formats.dense import dense
from monoserve_kernels.products.gate import apply_gates
from monoserve_kernels.products.project import feed_forward, project, project_adapted
from monoserve_kernels.products.projection import Norm, Projection
from monoserve_kernels.sampling.cap import cap_logits


class Embedding:
    """Computes scale * weight[token]."""

    def __init__(self, build: Builder, scale: float = 1) -> None:
        self.weight = build.weights.declare({EMBEDDING: build.config.vocab_size}, build.config.hidden_size)
        self._scale = scale

    def embed(self, tokens: Tensor, rows: Rows, context: Context) -> None:
        torch.index_select(self.weight, 0, tokens, out=rows.residual)
        if self._scale != 1:
            rows.residual.mul_(self._scale)


class LMHead:
    """Computes the logits z = head(norm(x)) / divisor, or cap * tanh(z / cap). A tied head is the embedding."""

    def __init__(
        self, build: Builder, embedding: Embedding, norm: Norm, divisor: float = 1, cap: float | None = None
    ) -> None:
        vocab, hidden = embedding.weight.shape
        weight = dense(embedding.weight) if build.config.tied else build.weights.declare_head(vocab, hidden)
        self._projection = Projection(weight, norm=norm)
        self._divisor, self._cap = divisor, cap

    def logits(self, x: Tensor, context: Context, out: Tensor) -> None:
        project(x, self._projection, out, context.scratch)
        if self._divisor != 1:
            out.div_(self._divisor)
        if self._cap:
            cap_logits(out, self._cap)


class Attention:
    """Computes o_proj(attention(q, k, v)) of norm(x), with the heads, rope, window and gate of the layer's spec."""

    def __init__(
        self,
        build: Builder,
        name: str,
        layer: int,
        norm: Norm | None,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: QKNorm | None = None,
        sinks: bool = False,  # whether each head has a further logit in its softmax, with no value
        added: bool = True,
        inputs: int | None = None,  # the width of x, if that is not the hidden size
    ) -> None:
        self.spec = spec = build.config.attention[layer]
        hidden, queries, keys = build.config.hidden_size, spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        key_and_value = f"{name}.k_proj", f"{name}.v_proj"
        qkv = {f"{name}.q_proj": queries * spec.form.query_step}
        qkv |= dict.fromkeys(key_and_value[: spec.form.kv_parts], keys)
        if spec.kv_from is not None:
            build.weights.unused.update(key_and_value)
        self._qkv = build.linear(qkv, inputs or hidden, qkv_bias, norm)
        self._output = build.linear({f"{name}.o_proj": hidden}, queries, output_bias, None, added=added)
        self._kv_scales = build.kv_scales(name, layer)
        self._sinks = build.weights.declare({f"{name}.sinks": spec.heads}) if sinks else None
        self._layer, self._qk_norm, self.width = layer, qk_norm, queries
        self.linears = [self._qkv, self._output]

    def project_qkv(self, rows: Rows, context: Context) -> Tensor:
        """Returns the queries, keys and values before rope, as [tokens, heads, head size] in the spec's form."""
        qkv = narrowed(context.qkv, len(rows.residual), self._qkv.projection.weight.shape[0])
        project_adapted(rows.residual, self._qkv.projection, qkv, context.scratch, rows.adapter_slots)
        return qkv.view(len(qkv), -1, self.spec.head_size)

    def attend(self, rows: Rows, context: Context, decoding: bool) -> Tensor:
        """Stores the tokens' KV, and returns attention's result before the output projection."""
        qkv, spec = self.project_qkv(rows, context), self.spec
        attended = narrowed(context.attended, len(qkv), self.width)
        out = attended.view(len(qkv), -1, spec.head_size)
        context.kv.attend(self._layer, qkv, out, self._qk_norm, self._kv_scales, self._sinks, decoding)
        if spec.gated:  # here and not in `output`, which the last layer runs once `qkv` is gone
            apply_gates(attended, qkv[:, 1 : 2 * spec.heads : 2], "sigmoid", attended)
        return attended

    def store(self, x: Tensor, context: Context) -> None:
        """Stores keys and values without attending, for tokens whose output is not needed."""
        c, whole, queries = context, self._qkv.projection, self.width * self.spec.form.query_step
        weight = whole.weight.view((slice(queries, None),))
        part = whole._replace(weight=weight, bias=None if whole.bias is None else whole.bias[queries:])
        kv = narrowed(c.qkv, len(x), weight.shape[0])
        project(x, part, kv, c.scratch)
        c.kv.store(self._layer, kv.view(len(x), -1, self.spec.head_size), self._qk_norm, self._kv_scales)

    def output(self, attended: Tensor, rows: Rows, context: Context, out: Tensor) -> None:
        project_adapted(attended, self._output.projection, out, context.scratch, rows.adapter_slots)


def declare_qk_norm(build: Builder, name: str, layer: int, offset: float = 0.0) -> QKNorm:
    """Declares the RMS norms that the attention module `name` applies to each query head and key head."""
    spec = build.config.attention[layer]
    query = build.norm(f"{name}.q_norm", spec.head_size, offset)
    if spec.kv_from is not None:
        build.weights.unused.add(f"{name}.k_norm")
        return QKNorm(query.weight, *query)  # there are no keys to normalise
    return QKNorm(query.weight, *build.norm(f"{name}.k_norm", spec.head_size, offset))


class MLP:
    """Computes down(activation(gate(h)) * up(h)) of h = norm(x), with the size and activation of the layer's spec."""

    def __init__(
        self,
        build: Builder,
        name: str,
        layer: int,
        norm: Norm,
        *,
        bias: bool = False,
        added: bool = True,
        gate_up: tuple[str, ...] = ("gate_proj", "up_proj"),  # or one name, if the checkpoint stacks the two
        down: str = "down_proj",
    ) -> None:
        hidden, spec = build.config.hidden_size, build.config.feed_forward[layer]
        stacked = {f"{name}.{module}": 2 * spec.mlp_size // len(gate_up) for module in gate_up}
        self._up = build.linear(stacked, hidden, bias, norm, spec.gate)
        self._down = build.linear({f"{name}.{down}": hidden}, spec.mlp_size, bias, None, added=added)
        self.linears = [self._up, self._down]

    def output(self, rows: Rows, context: Context, out: Tensor) -> None:
        up, down, scratch = self._up.projection, self._down.projection, context.scratch
        if scratch.gate_up.shape[1] != up.weight.shape[0]:  # another layer's MLP is wider
            scratch = scratch._replace(gate_up=narrowed(scratch.gate_up, len(scratch.gate_up), up.weight.shape[0]))
        between = narrowed(context.activated, len(out), down.weight.shape[1])
        feed_forward(rows.residual, up, down, between, out, scratch, rows.adapter_slots)


class Router(NamedTuple):
    linear: Linear
    weighing: Weighing


class MixtureOfExperts:
    """Computes the weighted sum of each token's top-k experts of norm(x). The usual router reads norm(x) too."""

    def __init__(
        self,
        build: Builder,
        name: str,
        layer: int,
        norm: Norm,
        *,
        router: Router | None = None,
        bias: bool = False,
        added: bool = True,
    ) -> None:
        spec = build.config.feed_forward[layer]
        assert spec.mixture
        hidden, inner, (gate, up, down) = build.config.hidden_size, spec.mixture.inner_size, spec.mixture.matrices
        experts = [f"{name}.experts.{index}" for index in range(spec.mixture.experts)]
        router = router or Router(build.router(f"{name}.gate", len(experts), norm), Weighing(spec.mixture.renormalize))
        self._router, self._weighing = router
        gate_up = [{f"{expert}.{gate}": inner, f"{expert}.{up}": inner} for expert in experts]
        downs = [{f"{expert}.{down}": hidden} for expert in experts]
        up_bias, down_bias = (f"{name}.experts.{each}_proj_bias" if bias else None for each in ("gate_up", "down"))
        self._up = build.experts(gate_up, hidden, up_bias, norm, spec.gate)
        self._down = build.experts(downs, inner, down_bias, None, added=added)
        self.linears = [self._router, self._up, self._down]

    def output(self, rows: Rows, context: Context, out: Tensor) -> None:
        self.output_beside(lambda: None, rows, context, out)

    def output_beside(self, other: Callable[[], None], rows: Rows, context: Context, out: Tensor) -> None:
        """Also runs another block that reads x, before `out` is written."""
        assert context.experts
        experts = Experts(self._router.projection, self._up.projection, self._down.projection, self._weighing)
        mix_experts(rows.residual, experts, context.experts, context.scratch, rows.live, rows.adapter_slots, out, other)


class MixtureWithSharedExpert(MixtureOfExperts):
    """Also adds sigmoid(shared_expert_gate(h)) * shared_expert(h) of h = norm(x). The spec's MLP is that expert."""

    def __init__(self, build: Builder, name: str, layer: int, norm: Norm) -> None:
        super().__init__(build, name, layer, norm)
        self._shared = MLP(build, f"{name}.shared_expert", layer, norm, added=False)
        self._gate = build.router(f"{name}.shared_expert_gate", 1, norm)
        self.linears += [*self._shared.linears, self._gate]

    def output(self, rows: Rows, context: Context, out: Tensor) -> None:
        shared, gate = context.branch[: len(out)], narrowed(context.activated, len(out), 1)

        def run_shared() -> None:
            self._shared.output(rows, context, shared)
            project_adapted(rows.residual, self._gate.projection, gate, context.scratch, rows.adapter_slots)

        self.output_beside(run_shared, rows, context, out)
        apply_gates(shared, gate[:, :, None].expand(-1, -1, out.shape[1]), "sigmoid", out, added=True)
