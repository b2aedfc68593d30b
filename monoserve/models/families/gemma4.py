"""Gemma 4's decoder. Most layers slide, and the others have wider heads. Each block has a norm on both sides.

The 26B model runs experts beside each MLP. The E models give each layer an embedding of its own, and their last layers
read the KV of earlier ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.core.settings import Count
from monoserve.models.context import Context, Rows, narrowed
from monoserve.models.decoder import Decoder, Layer
from monoserve.models.families.gemma3 import embedding_scale
from monoserve.models.family import Family, InSpecs, read_sliding_layers
from monoserve.models.feed_forward import FeedForwardSpec, Mixture
from monoserve.models.layer_state import AttentionSpec
from monoserve.models.layers import MLP, Attention, Embedding, LMHead, MixtureOfExperts, Router, declare_qk_norm
from monoserve.models.linear import Builder, Linear
from monoserve.models.raw_config import RawConfig, convert
from monoserve.models.rope import Positive, Rope
from monoserve_kernels.experts.routing import Weighing
from monoserve_kernels.products.gate import apply_gates
from monoserve_kernels.products.layer_inputs import blend_inputs
from monoserve_kernels.products.norm import Join, rms_norm
from monoserve_kernels.products.project import project_adapted
from monoserve_kernels.products.projection import Norm

Natural = Annotated[int, Meta(ge=0)]


class EmbeddingForEachLayer(Embedding):
    """Also computes each layer's input, (norm(projection(x) / sqrt(hidden)) + scale * table[token]) / sqrt(2).

    The token of an image takes the table's row for padding.
    """

    def __init__(self, build: Builder, width: int, padding: int) -> None:
        config, hidden = build.config, build.config.hidden_size
        super().__init__(build, embedding_scale(build, hidden))
        total, self._table_scale, self._padding = config.num_layers * width, embedding_scale(build, width), padding
        with build.weights.only_if(build.share.is_first):
            self._table = build.weights.declare({"model.embed_tokens_per_layer.weight": config.vocab_size}, total)
            self._projection = build.linear({"model.per_layer_model_projection": total}, hidden, False, None)
        # Dividing a norm's input by sqrt(hidden) is the same as multiplying its epsilon by hidden.
        self._norm = build.norm("model.per_layer_projection_norm", width)._replace(eps=config.norm_eps * hidden)

    def embed(self, tokens: Tensor, rows: Rows, context: Context) -> None:
        assert rows.layer_inputs is not None
        super().embed(tokens, rows, context)
        projected = narrowed(context.activated, len(tokens), self._table.shape[1])
        project_adapted(rows.residual, self._projection.projection, projected, context.scratch, rows.adapter_slots)
        images = (context.kv.images.places, self._padding) if context.kv.images else ()
        blend_inputs(projected, self._norm, self._table, tokens, self._table_scale, rows.layer_inputs, *images)


class InputBlock:
    """Computes projection(gelu(gate(x)) * the layer's input). The layer applies `norm` to that."""

    def __init__(self, build: Builder, name: str, layer: int) -> None:
        hidden, width = build.config.hidden_size, build.config.feed_forward[layer].layer_input_size
        self._gate = build.linear({f"{name}.per_layer_input_gate": width}, hidden, False, None)
        self._projection = build.linear({f"{name}.per_layer_projection": hidden}, width, False, None)
        self._from_end = layer - build.config.num_layers
        self.norm, self.linears = build.norm(f"{name}.post_per_layer_input_norm"), [self._gate, self._projection]

    def output(self, rows: Rows, context: Context, out: Tensor) -> None:
        assert rows.layer_inputs is not None
        own = rows.layer_inputs[self._from_end]
        gated = narrowed(context.activated, *own.shape)
        project_adapted(rows.residual, self._gate.projection, gated, context.scratch, rows.adapter_slots)
        apply_gates(own, gated[:, None], "gelu", gated)
        project_adapted(gated, self._projection.projection, out, context.scratch, rows.adapter_slots)


class ExpertsBesideMLP:
    """Makes norm(y) + norm(experts(norm(x))) of the MLP's output y. The router has a norm of x to itself."""

    def __init__(self, build: Builder, name: str, layer: int, count: int) -> None:
        hidden, declare = build.config.hidden_size, build.weights.declare
        norm = Norm(declare({f"{name}.router.scale": hidden}), build.config.norm_eps)
        weighing = Weighing(True, logit_scale=hidden**-0.5, gains=declare({f"{name}.router.per_expert_scale": count}))
        router = Router(build.router(f"{name}.router.proj", count, norm), weighing)
        before = build.norm(f"{name}.pre_feedforward_layernorm_2")
        self._experts = MixtureOfExperts(build, name, layer, before, router=router, added=False)
        self._after_mlp, self._after = (build.norm(f"{name}.post_feedforward_layernorm_{n}") for n in (1, 2))
        self.linears = self._experts.linears

    def join(self, mlp: MLP | MixtureOfExperts, rows: Rows, context: Context, y: Tensor) -> Join:
        """Runs both blocks, and leaves their norms and their sum to the norm that follows."""
        routed = context.scratch.normed[: len(y)]
        self._experts.output_beside(lambda: mlp.output(rows, context, y), rows, context, routed)
        return Join(self._after_mlp, routed, self._after)


@dataclass
class Gemma4Layer(Layer):
    """x += norm(attention(norm(x)))
    x += norm(mlp(norm(x))), where experts may join the MLP
    x += norm(input_block(x)), in the E models
    x *= scalar
    """

    after_attention: Norm
    after_mlp: Norm
    experts: ExpertsBesideMLP | None
    input_block: InputBlock | None
    scalar: Tensor

    def finish(self, attended: Tensor, rows: Rows, context: Context) -> None:
        x, branch, join = rows.residual, context.branch[: len(attended)], None
        self.attention.output(attended, rows, context, out=branch)
        rms_norm(branch, self.after_attention, x, added=True)
        if self.experts:
            join = self.experts.join(self.mlp, rows, context, branch)
        else:
            self.mlp.output(rows, context, out=branch)
        rms_norm(branch, self.after_mlp, x, added=True, factor=None if self.input_block else self.scalar, join=join)
        if self.input_block:
            self.input_block.output(rows, context, out=branch)
            rms_norm(branch, self.input_block.norm, x, added=True, factor=self.scalar)

    @property
    def linears(self) -> list[Linear]:
        return super().linears + [each for block in (self.experts, self.input_block) if block for each in block.linears]


class _Heads(Struct, frozen=True, forbid_unknown_fields=True):
    """What `per_layer_config` may change in a layer."""

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class _Fixed(Struct):
    """The keys that have these values in every generative release of Gemma 4. Other values are refused."""

    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal["vision"] | None = None  # "all" is for embedding models
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class Gemma4(Family, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True
    sliding_window: Count = 512
    attention_bias: bool = False
    final_logit_softcapping: Positive | None = None
    pad_token_id: Natural | None = 0
    use_bidirectional_attention: InSpecs[str | None] = None
    rope_local_base_freq: InSpecs[Positive] = 1e4
    attention_k_eq_v: InSpecs[bool] = False
    # Published configs give the full layers' heads in the first two keys, and transformers saves them in the third.
    global_head_dim: InSpecs[Count] = 512
    num_global_key_value_heads: InSpecs[Count | None] = None
    per_layer_config: InSpecs[dict[str, _Heads] | None] = None
    num_kv_shared_layers: InSpecs[Natural] = 0
    use_double_wide_mlp: InSpecs[bool] = False
    hidden_size_per_layer_input: InSpecs[Natural] = 256
    enable_moe_block: InSpecs[bool] = False
    num_experts: InSpecs[Count | None] = None
    top_k_experts: InSpecs[Count | None] = None
    moe_intermediate_size: InSpecs[Count | None] = None

    default_rope_theta = 1e6
    default_partial_rotary_factor = 1.0

    @classmethod
    def read(cls, raw: RawConfig, path: Path) -> Self:
        convert(raw, _Fixed, "this kind of Gemma 4 is not supported")
        rope = raw["rope_parameters"]
        if "rope_type" not in rope:
            rope = {"rope_type": "proportional", "partial_rotary_factor": 0.25} | rope
        if rope["rope_type"] != "proportional" and rope.get("partial_rotary_factor", 1) != 1:
            raise StartupError(f"{path} has a partial_rotary_factor, for which Gemma 4 needs proportional rope")
        return super().read(raw | {"rope_parameters": rope}, path)

    def sliding_layers(self) -> Sequence[int]:
        last = self.num_hidden_layers - 1  # which never slides
        return read_sliding_layers(self.layer_types, last, lambda layer: (layer + 1) % 6 != 0)

    def attention_specs(self, rope: Rope) -> list[AttentionSpec]:
        local, specs = Rope("default", self.rope_local_base_freq, self.max_position_embeddings), list[AttentionSpec]()
        for layer, (spec, heads) in enumerate(zip(super().attention_specs(rope), self._heads(), strict=True)):
            spec = replace(
                spec,
                kv_heads=heads.num_key_value_heads or spec.kv_heads,
                head_size=heads.head_dim or spec.head_size,
                scale=1.0,
                rope=local if spec.window else rope,
                norms_values=True,
                keys_as_values=self.attention_k_eq_v and not spec.window,
                sees_images_whole=bool(self.use_bidirectional_attention and spec.window),
            )
            specs.append(_sharing(spec, specs) if self._shares_kv(layer) else spec)
        return specs

    def _heads(self) -> list[_Heads]:
        layers, sliding = range(self.num_hidden_layers), self.sliding_layers()
        if self.per_layer_config is None:
            full = _Heads(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
            return [_Heads() if layer in sliding else full for layer in layers]
        given = {key.lstrip("0") or "0": heads for key, heads in self.per_layer_config.items()}
        if unknown := given.keys() - set(map(str, layers)):
            raise StartupError(f"per_layer_config has the key {min(unknown)!r}, which is no layer's number")
        return [given.get(str(layer), _Heads()) for layer in layers]

    def _shares_kv(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def feed_forward_specs(self) -> list[FeedForwardSpec]:
        mixture = None
        if self.enable_moe_block:
            if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
                raise StartupError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
            mixture = Mixture(self.num_experts, self.top_k_experts, self.moe_intermediate_size, renormalize=True)
        usual = FeedForwardSpec(self.intermediate_size, mixture, "gelu", self.hidden_size_per_layer_input)
        sharing = replace(usual, mlp_size=2 * usual.mlp_size) if self.use_double_wide_mlp else usual
        return [sharing if self._shares_kv(layer) else usual for layer in range(self.num_hidden_layers)]

    def model(self, build: Builder) -> Decoder:
        width, scale = self.hidden_size_per_layer_input, embedding_scale(build, self.hidden_size)
        embedding = EmbeddingForEachLayer(build, width, self.pad_token_id or 0) if width else Embedding(build, scale)
        layers = self.layers(build)
        head = LMHead(build, embedding, build.norm("model.norm"), cap=self.final_logit_softcapping)
        return Decoder(embedding, layers, head, build.linears)

    def layer(self, build: Builder, name: str, index: int) -> Layer:
        spec = build.config.feed_forward[index]
        attention = Attention(
            build,
            f"{name}.self_attn",
            index,
            build.norm(f"{name}.input_layernorm"),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=declare_qk_norm(build, f"{name}.self_attn", index),
            added=False,
        )
        return Gemma4Layer(
            attention,
            MLP(build, f"{name}.mlp", index, build.norm(f"{name}.pre_feedforward_layernorm"), added=False),
            after_attention=build.norm(f"{name}.post_attention_layernorm"),
            after_mlp=build.norm(f"{name}.post_feedforward_layernorm"),
            experts=ExpertsBesideMLP(build, name, index, spec.mixture.experts) if spec.mixture else None,
            input_block=InputBlock(build, name, index) if spec.layer_input_size else None,
            scalar=build.weights.declare({f"{name}.layer_scalar": 1}),
        )


def _sharing(spec: AttentionSpec, earlier: list[AttentionSpec]) -> AttentionSpec:
    """Has a layer read the KV of the last earlier layer of its kind that stores any."""
    stored = [layer for layer, each in enumerate(earlier) if each.kv_from is None and each.window == spec.window]
    if not stored or earlier[stored[-1]] != spec:
        raise StartupError(
            f"num_kv_shared_layers has layer {len(earlier)} share the KV of an earlier layer of its type and with its "
            "heads, but there is none. An assistant checkpoint, which reads another model's KV, is not supported"
        )
    return replace(spec, kv_from=stored[-1])


class Gemma4Unified(Gemma4, frozen=True, kw_only=True):
    """The 12B model. Its decoder is the same, with other defaults."""

    sliding_window: Count = 1024
    use_bidirectional_attention: InSpecs[str | None] = "vision"
    hidden_size_per_layer_input: InSpecs[Natural] = 0


ARCHITECTURES = {
    "Gemma4ForCausalLM": Gemma4.read,
    "Gemma4ForConditionalGeneration": Gemma4.read,
    "Gemma4UnifiedForCausalLM": Gemma4Unified.read,
    "Gemma4UnifiedForConditionalGeneration": Gemma4Unified.read,
}
