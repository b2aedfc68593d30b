"""Gemma 4's tower, which sees a whole image, and the embedder that the unified models have in place of a tower."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from msgspec import field
from torch import Tensor

from monoserve.core.settings import Count
from monoserve.models.rope import Positive
from monoserve.models.vision.layers import Activations, LayerNorm, Linear, Store
from monoserve.models.vision.tower import (
    AxialRope,
    Indices,
    Output,
    PatchEmbedding,
    Patches,
    Terms,
    Tower,
    TowerSpec,
    Width,
)
from monoserve_kernels.products.activation import activate
from monoserve_kernels.products.norm import rms_norm
from monoserve_kernels.products.projection import Norm
from monoserve_kernels.vision.attention import attend_fully
from monoserve_kernels.vision.patches import PatchForm
from monoserve_kernels.vision.pool import Pooling, pool_rows
from monoserve_kernels.vision.rope import HeadNorms, rotate_heads


class Gemma4(TowerSpec, frozen=True, kw_only=True):
    hidden_size: Width = 768
    intermediate_size: Width = 3072
    num_hidden_layers: Count = 16
    num_attention_heads: Count = 12
    patch_size: Count = 16
    text_width: Width = 2304
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    pooling_kernel_size: Count = 3
    position_embedding_size: Count = 10240
    use_clipped_linears: bool = False
    standardize: bool = False
    rope_parameters: AxialRope = AxialRope()
    rope_theta: Positive = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_key_value_heads != self.num_attention_heads:
            raise ValueError("its num_key_value_heads must equal its num_attention_heads")

    @property
    def merge(self) -> int:
        return self.pooling_kernel_size

    @property
    def head_size(self) -> int:
        return self.head_dim

    @property
    def longest_side(self) -> int:
        return self.position_embedding_size * self.patch_side

    @property
    def block_weights(self) -> int:
        return self.hidden_size * (4 * self.num_attention_heads * self.head_dim + 3 * self.intermediate_size)

    @property
    def rope_base(self) -> float:
        return self.rope_parameters.rope_theta or self.rope_theta

    def rope_positions(self, y: Indices, x: Indices) -> tuple[Indices, Indices]:
        return x, y

    def position_terms(self, y: Indices, x: Indices, height: int, width: int) -> Terms:
        return [(x, 1.0), (self.position_embedding_size + y, 1.0)]

    def build(self, weights: Store, mean: Sequence[float], std: Sequence[float]) -> Tower:
        width, name = self.hidden_size, "vision_tower"
        # The tower first turns its input x into 2x - 1.
        centres = tuple(centre + spread / 2 for centre, spread in zip(mean, std, strict=True))
        form = PatchForm(self.patch_size, centres, tuple(spread / 2 for spread in std), channels_last=True)
        table = {f"{name}.patch_embedder.position_embedding_table": 2}
        embed_patches = PatchEmbedding(
            form,
            Linear.declare(weights, {f"{name}.patch_embedder.input_proj": width}, form.width, bias=False),
            weights.declare(table, self.position_embedding_size, width),
            terms=2,
        )

        def embed(patches: Patches, state: Activations) -> None:
            embed_patches(patches, state)
            state.residual.add_(state.branch)

        blocks = [_Block(self, weights, f"{name}.encoder.layers.{block}") for block in range(self.num_blocks)]
        pooling = Pooling(self.rms_norm_eps, math.sqrt(width))
        if self.standardize:
            shift, scale = (weights.declare({f"{name}.std_{part}": width}) for part in ("bias", "scale"))
            pooling = pooling._replace(shift=shift, scale=scale)
        output = Output(self.num_blocks - 1, _Projector(self, weights, "embed_vision", pooling))
        widest = max(3 * self.num_attention_heads * self.head_dim, 3 * self.intermediate_size) + width
        scratch = max(form.width, widest, width + math.ceil(self.text_width / self.merge**2))
        return Tower(self, embed_patches.positions.dtype, embed, blocks, [output], scratch)


class _Clipped:
    """Stacked linear layers. In the small models, each has bounds of its own for its input and for its output."""

    def __init__(self, spec: Gemma4, weights: Store, names: Sequence[str], outputs: int, inputs: int) -> None:
        self._linear = Linear.declare(weights, {f"{name}.linear": outputs for name in names}, inputs, bias=False)
        bounds = "input_min", "input_max", "output_min", "output_max"
        clipped = names if spec.use_clipped_linears else ()
        self._bounds = [weights.declare({f"{name}.{bound}": 1 for bound in bounds}).unbind() for name in clipped]

    def __call__(self, x: Tensor, out: Tensor, spare: Tensor) -> Tensor:
        """`spare` has the shape of `x`. For a single layer it may be `x` itself."""
        if not (count := len(self._bounds)):
            return self._linear(x, out)
        for bounds, weight, part in zip(
            self._bounds, self._linear.weight.chunk(count, 1), out.chunk(count, 1), strict=True
        ):
            torch.mm(torch.clamp(x, *bounds[:2], out=spare), weight, out=part).clamp_(*bounds[2:])
        return out


class _Block:
    """x += norm(attention(norm(x))), and then x += norm(mlp(norm(x))). All of x is in the residual."""

    def __init__(self, spec: Gemma4, weights: Store, name: str) -> None:
        width, inner, eps = spec.hidden_size, spec.intermediate_size, spec.rms_norm_eps
        attention, attended = f"{name}.self_attn", spec.num_attention_heads * spec.head_dim
        self._spec = spec
        self._qkv = _Clipped(spec, weights, [f"{attention}.{part}_proj" for part in "qkv"], attended, width)
        self._output = _Clipped(spec, weights, [f"{attention}.o_proj"], width, attended)
        self._gate_up = _Clipped(spec, weights, [f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"], inner, width)
        self._down = _Clipped(spec, weights, [f"{name}.mlp.down_proj"], width, inner)
        gains = weights.declare({f"{attention}.{part}_norm.weight": spec.head_dim for part in "qk"})
        self._head_norms = HeadNorms(gains, eps)
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            Norm(weights.declare({f"{name}.{place}_layernorm.weight": width}), eps)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def __call__(self, state: Activations) -> None:
        spec, residual, x = self._spec, state.residual, state.branch
        spare, qkv = state.take(spec.hidden_size, 3 * spec.num_attention_heads * spec.head_dim)
        rms_norm(residual, self._before_attention, x)
        heads = self._qkv(x, qkv, spare).view(len(x), 3, -1, spec.head_dim)
        rotate_heads(heads, state.turns, spec.head_dim // 4, self._head_norms)
        attend_fully(heads, state.items, 1.0)
        attended = heads[:, 0].flatten(1)
        rms_norm(self._output(attended, x, attended), self._after_attention, residual, added=True)

        spare, gate_up, activated = state.take(spec.hidden_size, 2 * spec.intermediate_size, spec.intermediate_size)
        rms_norm(residual, self._before_mlp, x)
        activate(self._gate_up(x, gate_up, spare), "gelu", activated)
        rms_norm(self._down(activated, x, activated), self._after_mlp, residual, added=True)


class _Projector:
    """token = projection(rms_norm(the average of its patches))."""

    def __init__(self, spec: TowerSpec, weights: Store, name: str, pooling: Pooling) -> None:
        outputs = {f"{name}.embedding_projection": spec.text_width}
        self._spec, self._pooling = spec, pooling
        self._projection = Linear.declare(weights, outputs, spec.hidden_size, bias=False)

    def __call__(self, state: Activations) -> Tensor:
        spec = self._spec
        pooled, out = state.take(spec.hidden_size, spec.text_width, rows=len(state.residual) // spec.merge**2)
        pool_rows(state.residual, self._pooling, pooled)
        return self._projection(pooled, out)


class Gemma4Unified(TowerSpec, frozen=True, kw_only=True):
    """x = norm(norm(projection(norm(patch))) + position), where a patch is all of a token's pixels.

    It has no transformer, and counts as one block that does nothing.
    """

    hidden_size: Width = field(default=3840, name="mm_embed_dim")
    patch_size: Count = 16
    text_width: Width = 2304
    pooling_kernel_size: Count = 3
    mm_posemb_size: Count = 1120
    rms_norm_eps: Positive = 1e-6
    # Its config has none of these three.
    num_hidden_layers: Literal[1] = 1
    num_attention_heads: Literal[0] = 0
    intermediate_size: Literal[0] = 0

    @property
    def merge(self) -> int:
        return 1

    @property
    def head_size(self) -> int:
        return 0

    @property
    def block_weights(self) -> int:
        return 0

    @property
    def patch_side(self) -> int:
        return self.patch_size * self.pooling_kernel_size

    @property
    def longest_side(self) -> int:
        return self.mm_posemb_size * self.patch_side

    def position_terms(self, y: Indices, x: Indices, height: int, width: int) -> Terms:
        return [(2 * x, 1.0), (2 * y + 1, 1.0)]

    def build(self, weights: Store, mean: Sequence[float], std: Sequence[float]) -> Tower:
        width, name, eps = self.hidden_size, "embed_vision", 1e-5
        form = PatchForm(self.patch_side, tuple(mean), tuple(std), channels_last=True)
        patch_norm = LayerNorm(weights, f"{name}.patch_ln1", form.width, eps)
        projection = Linear.declare(weights, {f"{name}.patch_dense": width}, form.width)
        projected_norm = LayerNorm(weights, f"{name}.patch_ln2", width, eps)
        positions = weights.declare({f"{name}.pos_embedding": self.mm_posemb_size}, 2, width)
        last_norm = LayerNorm(weights, f"{name}.pos_norm", width, eps)

        def embed(patches: Patches, state: Activations) -> None:
            x = patches.cut(form, state)
            x = projection(patch_norm(x, x), state.residual)
            last_norm(projected_norm(x, x), x, plus=patches.look_up(positions, 2, state.branch))

        output = Output(0, _Projector(self, weights, f"{name}.multimodal_embedder", Pooling(self.rms_norm_eps)))
        scratch = max(form.width, width + self.text_width)
        return Tower(self, positions.dtype, embed, [lambda state: None], [output], scratch)
