"""Llama 4's tower, which sees square tiles with a class token after the patches of each."""

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta
from torch import Tensor

from monoserve.core.settings import Count
from monoserve.models.rope import Positive
from monoserve.models.vision.layers import MLP, Activations, Attention, Block, LayerNorm, Linear, Store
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
from monoserve_kernels.vision.patches import PatchForm

_EPS = 1e-5  # transformers ignores the config's norm_eps, as it does its hidden_act


class Llama4(TowerSpec, frozen=True, kw_only=True):
    hidden_size: Width = 768
    intermediate_size: Width = 5632
    num_hidden_layers: Count = 34
    num_attention_heads: Count = 16
    patch_size: Count = 14
    text_width: Width = 5120
    image_size: Count = 448
    pixel_shuffle_ratio: Annotated[float, Meta(gt=0, le=1)] = 0.5
    projector_output_dim: Width = 4096
    rope_parameters: AxialRope = AxialRope()
    rope_theta: Positive = 10000

    has_class_token: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.merge * self.pixel_shuffle_ratio != 1 or self.image_size % (self.patch_size * self.merge):
            raise ValueError("its pixel_shuffle_ratio must divide a tile's patches into whole tokens")

    @property
    def merge(self) -> int:
        return round(1 / self.pixel_shuffle_ratio)

    @property
    def tile_size(self) -> int:
        return self.image_size

    @property
    def rope_base(self) -> float:
        return self.rope_parameters.rope_theta or self.rope_theta

    def position_terms(self, y: Indices, x: Indices, height: int, width: int) -> Terms:
        return [(np.minimum(y * width + x, height * width), 1.0)]

    def rope_positions(self, y: Indices, x: Indices) -> tuple[Indices, Indices]:
        """Patches count from 1, and the class token is not turned."""
        is_patch = y < self.image_size // self.patch_size
        return np.where(is_patch, x + 1, 0), np.where(is_patch, y + 1, 0)

    def build(self, weights: Store, mean: Sequence[float], std: Sequence[float]) -> Tower:
        width, inner, name = self.hidden_size, self.projector_output_dim, "vision_model"
        count, group = (self.image_size // self.patch_size) ** 2, self.merge**2
        form = PatchForm(self.patch_size, tuple(mean), tuple(std))
        embed_patches = PatchEmbedding(
            form,
            Linear.declare(weights, {f"{name}.patch_embedding.linear": width}, form.width, bias=False),
            weights.declare({f"{name}.positional_embedding_vlm": count + 1}, width),
        )
        class_embedding = weights.declare({f"{name}.class_embedding": width})
        first_norm = LayerNorm(weights, f"{name}.layernorm_pre", width, _EPS)
        blocks = [self._block(weights, f"{name}.model.layers.{block}") for block in range(self.num_blocks)]
        last_norm, adapter = LayerNorm(weights, f"{name}.layernorm_post", width, _EPS), f"{name}.vision_adapter.mlp"
        fc1 = Linear.declare(weights, {f"{adapter}.fc1": inner}, group * width, bias=False, activation="gelu")
        fc2 = Linear.declare(weights, {f"{adapter}.fc2": inner}, inner, bias=False, activation="gelu")
        projection = Linear.declare(weights, {"multi_modal_projector.linear_1": self.text_width}, inner, bias=False)

        def embed(patches: Patches, state: Activations) -> None:
            embed_patches(patches, state)
            state.branch[count :: count + group] = class_embedding  # all tiles have the same number of rows
            first_norm(state.residual, state.residual, plus=state.branch)
            state.branch.zero_()

        def project(state: Activations) -> Tensor:
            tokens = last_norm(state.residual, state.branch, plus=state.branch).view(-1, group * width)
            first, second, out = state.take(inner, inner, self.text_width, rows=len(tokens))
            return projection(fc2(fc1(tokens, first), second), out)

        scratch = max(form.width, 3 * width, self.intermediate_size, math.ceil((2 * inner + self.text_width) / group))
        return Tower(self, class_embedding.dtype, embed, blocks, [Output(self.num_blocks - 1, project)], scratch)

    def _block(self, weights: Store, name: str) -> Block:
        width, mlp = self.hidden_size, [f"{name}.mlp.fc1", f"{name}.mlp.fc2"]
        attention = Attention.declare(
            weights, f"{name}.self_attn", "o_proj", width, self.num_attention_heads, rope_distance=1
        )
        return Block(
            LayerNorm(weights, f"{name}.input_layernorm", width, _EPS),
            attention,
            LayerNorm(weights, f"{name}.post_attention_layernorm", width, _EPS),
            MLP.declare(weights, mlp, width, self.intermediate_size, "gelu"),
        )
