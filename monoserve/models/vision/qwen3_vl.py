"""The tower of Qwen3-VL and Qwen3.5, which sees a whole image of any size."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from msgspec import field
from numpy.typing import NDArray
from torch import Tensor

from monoserve.core.settings import Count
from monoserve.models.rope import Positive
from monoserve.models.vision.layers import MLP, Activation, Activations, Attention, Block, LayerNorm, Linear, Store
from monoserve.models.vision.tower import AxialRope, Indices, Output, PatchEmbedding, Terms, Tower, TowerSpec, Width
from monoserve_kernels.vision.patches import PatchForm

_EPS = 1e-6


class Qwen3VL(TowerSpec, frozen=True, kw_only=True):
    hidden_size: Width = 1152
    intermediate_size: Width = 4304
    num_hidden_layers: Count = field(default=27, name="depth")
    num_attention_heads: Count = field(default=16, name="num_heads")
    patch_size: Count = 16
    text_width: Width = 4096
    hidden_act: Activation = "gelu_pytorch_tanh"
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    out_hidden_size: Width = 3584
    num_position_embeddings: Count = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)
    rope_parameters: AxialRope = AxialRope()
    rope_theta: Positive = 10000

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out_hidden_size != self.text_width:
            raise ValueError(f"its out_hidden_size must be the text model's hidden_size, {self.text_width}")
        if any(a >= b for a, b in itertools.pairwise([-1, *self.taps, self.num_blocks])):
            raise ValueError("its deepstack_visual_indexes must name blocks in ascending order")

    @property
    def taps(self) -> tuple[int, ...]:
        return self.deepstack_visual_indexes

    @property
    def outputs(self) -> int:
        return 1 + len(self.taps)

    @property
    def merge(self) -> int:
        return self.spatial_merge_size

    @property
    def rope_base(self) -> float:
        return self.rope_parameters.rope_theta or self.rope_theta

    def position_terms(self, y: Indices, x: Indices, height: int, width: int) -> Terms:
        """The table is a square, which is stretched over the image bilinearly."""
        side = math.isqrt(self.num_position_embeddings)
        corners = itertools.product(_neighbours(y, height, side), _neighbours(x, width, side))
        return [(row * side + column, down * across) for (row, down), (column, across) in corners]

    def build(self, weights: Store, mean: Sequence[float], std: Sequence[float]) -> Tower:
        width, patch, frames = self.hidden_size, self.patch_size, self.temporal_patch_size
        embed = PatchEmbedding(
            PatchForm(patch, tuple(mean), tuple(std), frames),
            Linear.declare(weights, {"visual.patch_embed.proj": width}, 3, frames, patch, patch),
            weights.declare({"visual.pos_embed.weight": self.num_position_embeddings}, width),
            terms=4,
        )
        blocks = [self._block(weights, f"visual.blocks.{block}") for block in range(self.num_blocks)]
        outputs = [Output(self.num_blocks - 1, _Merger(self, weights, "visual.merger", width))]
        for level, block in enumerate(self.taps):
            name = f"visual.deepstack_merger_list.{level}"
            outputs.append(Output(block, _Merger(self, weights, name, width * self.merge**2)))
        for_merger = 2 * width + math.ceil(self.text_width / self.merge**2)
        scratch = max(embed.form.width, 3 * width, self.intermediate_size, for_merger)
        return Tower(self, embed.positions.dtype, embed, blocks, outputs, scratch)

    def _block(self, weights: Store, name: str) -> Block:
        width, mlp = self.hidden_size, [f"{name}.mlp.linear_fc1", f"{name}.mlp.linear_fc2"]
        qkv = Linear.declare(weights, {f"{name}.attn.qkv": 3 * width}, width)
        output = Linear.declare(weights, {f"{name}.attn.proj": width}, width)
        return Block(
            LayerNorm(weights, f"{name}.norm1", width, _EPS),
            Attention(qkv, output, self.num_attention_heads, rope_distance=self.head_size // 2),
            LayerNorm(weights, f"{name}.norm2", width, _EPS),
            MLP.declare(weights, mlp, width, self.intermediate_size, self.hidden_act),
        )


class Qwen35(Qwen3VL, frozen=True, kw_only=True):
    @property
    def taps(self) -> tuple[int, ...]:
        """Qwen3.5 has no DeepStack, whatever its config says."""
        return ()


class _Merger:
    """token = fc2(gelu(fc1(norm(its patches)))). The norm takes either each patch or all of a token's."""

    def __init__(self, spec: Qwen3VL, weights: Store, name: str, norm_width: int) -> None:
        merged = spec.hidden_size * spec.merge**2
        self._norm = LayerNorm(weights, f"{name}.norm", norm_width, _EPS)
        self._up = Linear.declare(weights, {f"{name}.linear_fc1": merged}, merged, activation="gelu")
        self._down = Linear.declare(weights, {f"{name}.linear_fc2": spec.text_width}, merged)

    def __call__(self, state: Activations) -> Tensor:
        merged = self._up.width
        normed, inner, out = state.take(merged, merged, self._down.width, rows=state.residual.numel() // merged)
        return self._down(self._up(self._norm(state.residual, normed, plus=state.branch), inner), out)


def _neighbours(index: Indices, count: int, side: int) -> list[tuple[Indices, NDArray[np.float32]]]:
    """Returns the table's two nearest lines with their shares, when the ends of `count` lines meet those of `side`."""
    exact = (index * (side - 1)).astype(np.float32) / np.float32(max(count - 1, 1))
    below, share = exact.astype(np.int64), exact - np.floor(exact)
    return [(below, 1 - share), (np.minimum(below + 1, side - 1), share)]
