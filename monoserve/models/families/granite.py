"""Granite: Llama with multipliers on the embedding, the attention scores, each block's output and the logits."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.core.settings import Count
from monoserve.models.context import Context, Rows
from monoserve.models.decoder import Decoder, Layer
from monoserve.models.families.llama import Llama
from monoserve.models.layer_state import AttentionSpec
from monoserve.models.layers import MLP, Attention, Embedding, LMHead
from monoserve.models.linear import Builder
from monoserve.models.raw_config import RawConfig, convert
from monoserve.models.rope import Positive, Rope


@dataclass
class GraniteLayer(Layer):
    multiplier: float

    def finish(self, attended: Tensor, rows: Rows, context: Context) -> None:
        branch = context.branch[: len(attended)]
        self.attention.output(attended, rows, context, out=branch)
        rows.residual.add_(branch, alpha=self.multiplier)
        self.mlp.output(rows, context, out=branch)
        rows.residual.add_(branch, alpha=self.multiplier)


class Granite(Llama, frozen=True, kw_only=True):
    embedding_multiplier: float = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0

    def attention_specs(self, rope: Rope) -> list[AttentionSpec]:
        return [replace(spec, scale=self.attention_multiplier) for spec in super().attention_specs(rope)]

    def model(self, build: Builder) -> Decoder:
        embedding, layers = Embedding(build, scale=self.embedding_multiplier), self.layers(build)
        head = LMHead(build, embedding, build.norm("model.norm"), divisor=self.logits_scaling)
        return Decoder(embedding, layers, head, build.linears)

    def layer(self, build: Builder, name: str, index: int) -> Layer:
        norm, bias = build.norm(f"{name}.input_layernorm"), self.attention_bias
        attention = Attention(build, f"{name}.self_attn", index, norm, qkv_bias=bias, output_bias=bias, added=False)
        return GraniteLayer(attention, self.mlp(build, name, index), self.residual_multiplier)

    def mlp(self, build: Builder, name: str, index: int) -> MLP:
        norm = build.norm(f"{name}.post_attention_layernorm")
        return MLP(build, f"{name}.mlp", index, norm, bias=self.mlp_bias, added=False)


class DenseGraniteHybrid(Granite, frozen=True, kw_only=True):
    @classmethod
    def read(cls, raw: RawConfig, path: Path) -> Self:
        """Accepts the Granite 4 models that declare the hybrid architecture and use only its attention and its MLP."""
        kinds = convert(raw.get("layer_types") or ["mamba"], list[str], "layer_types is not usable")
        if "mamba" in kinds or "linear_attention" in kinds:
            raise StartupError(f"Granite with Mamba layers is not supported; see the layer_types of {path}")
        if raw.get("num_local_experts") != 0:
            raise StartupError(f"Granite with experts is not supported; the num_local_experts of {path} is not 0")
        if raw.get("position_embedding_type") != "rope":
            raise StartupError(f"Granite with NoPE is not supported; the position_embedding_type of {path} is not rope")
        size = convert(raw.get("shared_intermediate_size", 1024), Count, "shared_intermediate_size is not usable")
        return super().read(raw | {"intermediate_size": size}, path)

    def mlp(self, build: Builder, name: str, index: int) -> MLP:
        norm, name = build.norm(f"{name}.post_attention_layernorm"), f"{name}.shared_mlp"
        return MLP(build, name, index, norm, added=False, gate_up=("input_linear",), down="output_linear")


ARCHITECTURES = {"GraniteForCausalLM": Granite.read, "GraniteMoeHybridForCausalLM": DenseGraniteHybrid.read}
