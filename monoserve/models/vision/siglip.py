"""SigLIP's encoder, which sees square tiles, and the two towers that add a projector to it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from monoserve.core.settings import Count
from monoserve.models.rope import Positive
from monoserve.models.vision.layers import MLP, Activation, Activations, Attention, Block, LayerNorm, Linear, Store
from monoserve.models.vision.tower import Indices, Output, PatchEmbedding, Terms, Tower, TowerSpec, Width
from monoserve_kernels.vision.patches import PatchForm
from monoserve_kernels.vision.pool import Pooling, pool_rows

_Projector = Callable[[Tensor, Activations], Tensor]


class _Siglip(TowerSpec, frozen=True, kw_only=True):
    intermediate_size: Width = 3072
    num_hidden_layers: Count = 12
    image_size: Count = 224
    hidden_act: Activation = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.merge or self.image_size % (self.patch_size * self.merge):
            raise ValueError("its image_size must be a multiple of the pixels that a token stands for")

    @property
    def side(self) -> int:
        """The side of the table of positions."""
        return self.image_size // self.patch_size

    def _build(self, weights: Store, name: str, form: PatchForm, projector: _Projector) -> Tower:
        width, patch = self.hidden_size, self.patch_size
        embed = PatchEmbedding(
            form,
            Linear.declare(weights, {f"{name}.embeddings.patch_embedding": width}, 3, patch, patch),
            weights.declare({f"{name}.embeddings.position_embedding.weight": self.side**2}, width),
        )
        blocks = [self._block(weights, f"{name}.encoder.layers.{block}") for block in range(self.num_blocks)]
        norm = LayerNorm(weights, f"{name}.post_layernorm", width, self.layer_norm_eps)

        def project(state: Activations) -> Tensor:
            return projector(norm(state.residual, state.branch, plus=state.branch), state)

        scratch = max(form.width, 3 * width, self.intermediate_size, width + math.ceil(self.text_width / self.merge**2))
        return Tower(self, embed.positions.dtype, embed, blocks, [Output(self.num_blocks - 1, project)], scratch)

    def _block(self, weights: Store, name: str) -> Block:
        width, mlp = self.hidden_size, [f"{name}.mlp.fc1", f"{name}.mlp.fc2"]
        attention = Attention.declare(weights, f"{name}.self_attn", "out_proj", width, self.num_attention_heads)
        return Block(
            LayerNorm(weights, f"{name}.layer_norm1", width, self.layer_norm_eps),
            attention,
            LayerNorm(weights, f"{name}.layer_norm2", width, self.layer_norm_eps),
            MLP.declare(weights, mlp, width, self.intermediate_size, self.hidden_act),
        )


class Idefics3(_Siglip, frozen=True, kw_only=True):
    """SmolVLM's too. token = projection(its patches, side by side)."""

    hidden_size: Width = 1152
    num_attention_heads: Count = 16
    patch_size: Count = 32
    text_width: Width = 4096
    scale_factor: Count = 2

    @property
    def merge(self) -> int:
        return self.scale_factor

    def position_terms(self, y: Indices, x: Indices, height: int, width: int) -> Terms:
        return [(self._buckets(height)[y] * self.side + self._buckets(width)[x], 1.0)]

    def _buckets(self, count: int) -> Indices:
        """Returns the table's line for each of `count` lines of patches.

        The model was trained with float32's rounding here, which gives some lines their neighbour's embedding even
        where the counts are equal.
        """
        bounds = torch.arange(1 / self.side, 1, 1 / self.side)
        fractions = torch.arange(count) * torch.tensor(float(count)).reciprocal()
        return torch.bucketize(fractions, bounds, right=True).numpy()

    def build(self, weights: Store, mean: Sequence[float], std: Sequence[float]) -> Tower:
        merged, name = self.hidden_size * self.merge**2, "connector.modality_projection.proj"
        projection = Linear.declare(weights, {name: self.text_width}, merged, bias=False)

        def connect(x: Tensor, state: Activations) -> Tensor:
            tokens = x.view(-1, merged)
            return projection(tokens, *state.take(self.text_width, rows=len(tokens)))

        return self._build(weights, "vision_model", PatchForm(self.patch_size, tuple(mean), tuple(std)), connect)


class Gemma3(_Siglip, frozen=True, kw_only=True):
    """token = projection(rms_norm(the average of its patches))."""

    hidden_size: Width = 768
    num_attention_heads: Count = 12
    patch_size: Count = 16
    text_width: Width = 2304
    mm_tokens_per_image: Count = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.side // self.merge) ** 2 != self.mm_tokens_per_image:
            raise ValueError("its patches cannot be pooled to mm_tokens_per_image tokens")

    @property
    def merge(self) -> int:
        return self.side // math.isqrt(self.mm_tokens_per_image)

    @property
    def tile_size(self) -> int:
        return self.image_size

    def build(self, weights: Store, mean: Sequence[float], std: Sequence[float]) -> Tower:
        width, name = self.hidden_size, "multi_modal_projector"
        pooling = Pooling(self.layer_norm_eps, gain=weights.declare({f"{name}.mm_soft_emb_norm.weight": width}))
        projection = Linear(weights.declare({f"{name}.mm_input_projection_weight": width}, self.text_width))

        def project(x: Tensor, state: Activations) -> Tensor:
            pooled, out = state.take(width, self.text_width, rows=len(x) // self.merge**2)
            pool_rows(x, pooling, pooled)
            return projection(pooled, out)

        return self._build(weights, "vision_tower", PatchForm(self.patch_size, tuple(mean), tuple(std)), project)
