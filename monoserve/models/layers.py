"""The parts that families build their models from.

No part allocates in a step: results go into the buffers of the `Context`. A block's input norm is an argument of the
block, because the kernels fuse it into the first projection. So is `added`, which fuses the residual add into the last.

Each rank of a stage computes some of a block's heads or inner values, and `Context.sum` adds their results up.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from monoserve.models.context import Context, Rows, narrowed
from monoserve.models.linear import Builder, Linear
from monoserve.models.names import EMBEDDING
from monoserve.models.side import Side
from monoserve_kernels.attention.rope import QKNorm
from monoserve_kernels.experts.mix import Experts, mix_experts
from monoserve_kernels.experts.routing import Weighing
from monoserve_kernels.formats.dense import dense
from monoserve_kernels.products.gate import apply_gates
from monoserve_kernels.products.partial import add_onto, embed_slice
from monoserve_kernels.products.project import feed_forward, project, project_adapted
from monoserve_kernels.products.projection import Norm, Projection
from monoserve_kernels.sampling.cap import cap_logits


class Embedding:
    """Computes scale * weight[token]. The token of an image gets the tower's output instead."""

    def __init__(self, build: Builder, scale: float = 1) -> None:
        config, share = build.config, build.share
        self.tokens = Side.of(config.vocab_size) if share.whole_embedding else share.part(config.vocab_size)
        with build.weights.only_if(share.is_first or (share.is_last and config.tied)):
            self.weight = build.weights.declare({EMBEDDING: self.tokens}, config.hidden_size)
        self._scale = scale

    def embed(self, tokens: Tensor, rows: Rows, context: Context) -> None:
        if len(self.weight) == self.tokens.size:
            torch.index_select(self.weight, 0, tokens, out=rows.residual)
        else:
            context.sum(lambda out: embed_slice(out, self.weight, tokens, self.tokens.first), rows.residual, False)
        if self._scale != 1:
            rows.residual.mul_(self._scale)
        context.add_images(rows.residual, 0)


class LMHead:
    """Computes the logits z = head(norm(x)) / divisor, or cap * tanh(z / cap). A tied head is the embedding."""

    def __init__(
        self, build: Builder, embedding: Embedding, norm: Norm, divisor: float = 1, cap: float | None = None
    ) -> None:
        config, share = build.config, build.share
        tokens = share.part(config.vocab_size)
        if config.tied:
            weight = dense(embedding.weight.narrow(0, tokens.first - embedding.tokens.first, tokens.held))
        else:
            with build.weights.only_if(share.is_last):
                weight = build.weights.declare_head(tokens, config.hidden_size)
        self._projection = Projection(weight, norm=norm)
        self._divisor, self._cap = divisor, cap
        self._widths, self._index = share.widths(config.vocab_size), share.index

    def logits(self, x: Tensor, context: Context, out: Tensor) -> None:
        """Only the first rank of the stage gets them."""
        if context.stage:
            context.stage.gather(partial(self._compute, x, context), self._widths, self._index, out)
        else:
            self._compute(x, context, out)

    def _compute(self, x: Tensor, context: Context, out: Tensor) -> None:
        project(x, self._projection, out, context.scratch)
        if self._divisor != 1:
            out.div_(self._divisor)
        if self._cap:
            cap_logits(out, self._cap)


class Output:
    """The projection after attention or a delta net. Each rank takes the results of its own heads."""

    def __init__(self, build: Builder, name: str, inputs: Side, bias: bool, added: bool) -> None:
        self._added, fused = added, added and build.share.tp == 1
        self.linear = build.linear({name: build.config.hidden_size}, inputs, bias, None, added=fused)

    def __call__(self, attended: Tensor, rows: Rows, context: Context, out: Tensor) -> None:
        def compute(into: Tensor) -> None:
            project_adapted(attended, self.linear.projection, into, context.scratch, rows.adapter_slots)

        context.sum(compute, out, self._added)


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
        spec, share, hidden = build.config.attention[layer], build.share, build.config.hidden_size
        heads, asking, kv_heads = share.heads(spec.heads), share.asking_heads(spec.heads), share.heads(spec.kv_heads)
        self.spec = replace(spec, heads=asking.held, kv_heads=kv_heads.held)
        key_and_value = f"{name}.k_proj", f"{name}.v_proj"
        qkv = {f"{name}.q_proj": asking * (spec.head_size * spec.form.query_step)}
        qkv |= dict.fromkeys(key_and_value[: spec.form.kv_parts], kv_heads * spec.head_size)
        if spec.kv_from is not None:
            build.weights.unused.update(key_and_value)
        self._qkv = build.linear(qkv, inputs or hidden, qkv_bias, norm)
        self.output = Output(build, f"{name}.o_proj", heads * spec.head_size, output_bias, added)
        self._kv_scales = build.kv_scales(name, layer)
        self._sinks = build.weights.declare({f"{name}.sinks": asking}) if sinks else None
        if share.interleave.rank:  # a sink counts once
            self._sinks = None
        self._gates = slice(2 * (heads.first - asking.first) + 1, 2 * (heads.first - asking.first + heads.held), 2)
        self._layer, self._qk_norm, self.width = layer, qk_norm, heads.held * spec.head_size
        self.linears = [self._qkv, self.output.linear]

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
            apply_gates(attended, qkv[:, self._gates], "sigmoid", attended)
        return attended

    def store(self, x: Tensor, context: Context) -> None:
        """Stores keys and values without attending, for tokens whose output is not needed."""
        c, whole, queries = context, self._qkv.projection, self.width * self.spec.form.query_step
        weight = whole.weight.view((slice(queries, None),))
        part = whole._replace(weight=weight, bias=None if whole.bias is None else whole.bias[queries:])
        kv = narrowed(c.qkv, len(x), weight.shape[0])
        project(x, part, kv, c.scratch)
        c.kv.store(self._layer, kv.view(len(x), -1, self.spec.head_size), self._qk_norm, self._kv_scales)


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
        inner, self._added, fused = build.share.part(spec.mlp_size), added, added and build.share.tp == 1
        stacked = {f"{name}.{module}": inner if len(gate_up) == 2 else inner + inner for module in gate_up}
        self._up = build.linear(stacked, hidden, bias, norm, spec.gate)
        self._down = build.linear({f"{name}.{down}": hidden}, inner, bias, None, added=fused)
        self.linears = [self._up, self._down]

    def output(self, rows: Rows, context: Context, out: Tensor) -> None:
        context.sum(partial(self.own_part, rows, context), out, self._added)

    def own_part(self, rows: Rows, context: Context, out: Tensor) -> None:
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
        hidden, (gate, up, down) = build.config.hidden_size, spec.mixture.matrices
        (held, inner), self._added, fused = build.share.experts(spec.mixture), added, added and build.share.tp == 1
        experts = [f"{name}.experts.{index}" for index in range(spec.mixture.experts)]
        router = router or Router(build.router(f"{name}.gate", len(experts), norm), Weighing(spec.mixture.renormalize))
        self._router, self._weighing = router.linear, router.weighing._replace(first_held=held.first)
        gate_up = [{f"{expert}.{gate}": inner, f"{expert}.{up}": inner} for expert in experts]
        downs = [{f"{expert}.{down}": hidden} for expert in experts]
        up_bias, down_bias = (f"{name}.experts.{each}_proj_bias" if bias else None for each in ("gate_up", "down"))
        self._up = build.experts(gate_up, held, hidden, up_bias, norm, spec.gate)
        self._down = build.experts(downs, held, inner, down_bias, None, added=fused)
        self.linears = [self._router, self._up, self._down]

    def output(self, rows: Rows, context: Context, out: Tensor) -> None:
        self.output_beside(lambda: None, rows, context, out)

    def output_beside(self, other: Callable[[], None], rows: Rows, context: Context, out: Tensor) -> None:
        """Also runs another block that reads x, before `out` is written."""
        context.sum(partial(self.own_part, other, rows, context), out, self._added)

    def own_part(self, other: Callable[[], None], rows: Rows, context: Context, out: Tensor) -> None:
        assert context.experts
        experts = Experts(self._router.projection, self._up.projection, self._down.projection, self._weighing)
        mix_experts(rows.residual, experts, context.experts, context.scratch, rows.live, rows.adapter_slots, out, other)


class MixtureWithSharedExpert(MixtureOfExperts):
    """Also adds shared_expert(h) of h = norm(x), times sigmoid(shared_expert_gate(h)) if it is gated.

    The spec's MLP is that expert.
    """

    def __init__(
        self, build: Builder, name: str, layer: int, norm: Norm, *, router: Router | None = None, gated: bool = True
    ) -> None:
        super().__init__(build, name, layer, norm, router=router)
        self._shared = MLP(build, f"{name}.shared_expert", layer, norm, added=False)
        self._gate = build.router(f"{name}.shared_expert_gate", 1, norm) if gated else None
        self.linears += self._shared.linears + ([self._gate] if self._gate else [])

    def own_part(self, other: Callable[[], None], rows: Rows, context: Context, out: Tensor) -> None:
        shared, gate = context.branch[: len(out)], narrowed(context.activated, len(out), 1)

        def run_shared() -> None:
            other()
            self._shared.own_part(rows, context, shared)
            if self._gate:
                project_adapted(rows.residual, self._gate.projection, gate, context.scratch, rows.adapter_slots)

        super().own_part(run_shared, rows, context, out)
        if self._gate:
            apply_gates(shared, gate[:, :, None].expand(-1, -1, out.shape[1]), "sigmoid", out, added=True)
        else:
            add_onto(out, shared)
