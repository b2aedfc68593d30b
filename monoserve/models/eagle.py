"""An EAGLE-3 head in the format of `speculators`.

From the target's hidden states at token i, and from token i + 1, the head drafts token i + 2. For further draft tokens,
the head's own output takes the place of the target's hidden states.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.core.settings import Count
from monoserve.models.config import ModelConfig
from monoserve.models.context import Context, Rows
from monoserve.models.decoder import Layer
from monoserve.models.families.qwen3 import Qwen3
from monoserve.models.family import read_sliding_layers
from monoserve.models.layers import MLP, Attention, declare_qk_norm
from monoserve.models.linear import Builder
from monoserve.models.names import EMBEDDING, HEAD
from monoserve.models.raw_config import RawConfig, convert
from monoserve.models.registry import parse_config
from monoserve.models.weights import Weights
from monoserve_kernels.copy_rows import copy_rows
from monoserve_kernels.formats.dense import dense
from monoserve_kernels.products.norm import rms_norm
from monoserve_kernels.products.project import project
from monoserve_kernels.products.projection import Projection


class _Proposal(Struct):
    speculative_tokens: Count | None = None


class _About(Struct):
    proposal_methods: list[_Proposal] = []


class _Fields(Struct):
    transformer_layer_config: dict[str, Any]
    draft_vocab_size: Count = 32000
    eagle_aux_hidden_state_layer_ids: Annotated[list[int], Meta(min_length=1)] | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    speculators_config: _About | None = None


@dataclass(frozen=True)
class EagleConfig:
    layers: ModelConfig  # with the draft vocabulary's size
    target_layers: tuple[int, ...]  # the layers whose hidden states the head takes, in rising order
    depth: int | None  # the number of draft tokens that the head was trained for
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool


def parse_eagle_config(raw: RawConfig, path: Path, target: ModelConfig) -> EagleConfig:
    fields = convert(raw, _Fields, f"{path} is not usable")
    given = {"model_type": "qwen3"} | fields.transformer_layer_config | {"architectures": None}
    if given["model_type"] not in ("llama", "qwen3"):
        raise StartupError(f"{path} has layers of the type {given['model_type']}; a head's are llama or qwen3")
    layers, last = parse_config(given | {"layer_types": None}, {}, path), target.num_layers
    for name in ("hidden_size", "vocab_size"):
        if (own := getattr(layers, name)) != (wanted := getattr(target, name)):
            raise StartupError(f"{path} is for another model: its {name} is {own}, and the served one's {wanted}")
    ids = fields.eagle_aux_hidden_state_layer_ids or [2, last // 2, last - 3]
    if len(set(ids)) < len(ids) or not 0 <= min(ids) <= max(ids) <= last:
        raise StartupError(f"{path} takes the states of layers {ids}; they must differ, and run from 0 to {last}")
    # Only `layer_types` decides which of a head's layers slide, whatever their model type.
    window = convert(given.get("sliding_window") or 0, int)
    sliding = read_sliding_layers(given.get("layer_types"), layers.num_layers, lambda layer: False) if window else ()
    attention = tuple(replace(spec, window=window if i in sliding else None) for i, spec in enumerate(layers.attention))
    proposals = fields.speculators_config.proposal_methods if fields.speculators_config else []
    return EagleConfig(
        replace(layers, attention=attention, vocab_size=fields.draft_vocab_size),
        tuple(sorted(ids)),
        proposals[0].speculative_tokens if proposals else None,
        *(fields.norm_before_residual, fields.norm_before_fc, fields.fc_norm, fields.norm_output),
    )


def _declare_layer(build: Builder, index: int) -> Layer:
    """Declares a Llama or Qwen3 layer. The first one attends over a token and a state that the head has normalised."""
    config, name = build.config, f"model.layers.{index}"
    bias, mlp_bias = bool(config.options["attention_bias"]), bool(config.options.get("mlp_bias"))
    attention = Attention(
        build,
        f"{name}.self_attn",
        index,
        build.norm(f"{name}.input_layernorm") if index else None,
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=declare_qk_norm(build, f"{name}.self_attn", index) if isinstance(config.family, Qwen3) else None,
        inputs=None if index else 2 * config.hidden_size,
    )
    norm = build.norm(f"{name}.post_attention_layernorm")
    return Layer(attention, MLP(build, f"{name}.mlp", index, norm, bias=mlp_bias))


class EagleHead:
    """Names its weights as a decoder does: each name in the file, except the LM head's, gains the prefix `model.`."""

    def __init__(self, config: EagleConfig, weights: Weights, embedding: Tensor, has_embedding: bool) -> None:
        """Declares the weights. `embedding` is the target's, and is used if the head's file has none."""
        build, hidden, count = Builder(config.layers, weights), config.layers.hidden_size, len(config.target_layers)
        self.config = config
        self._embedding = weights.declare({EMBEDDING: len(embedding)}, hidden) if has_embedding else embedding
        self._state_norms = [build.norm(f"model.fc_norm.{i}") if config.fc_norm else None for i in range(count)]
        self._stack_norm = build.norm("model.input_norm", count * hidden) if config.norm_before_fc else None
        self._fc = build.linear({"model.fc": hidden}, count * hidden, bias=False, norm=None).projection
        self._token_norm = build.norm("model.layers.0.input_layernorm")
        self._hidden_norm = build.norm("model.layers.0.hidden_norm")
        self._layers = [_declare_layer(build, i) for i in range(config.layers.num_layers)]
        self._norm = build.norm("model.norm")
        self._head = weights.declare({HEAD: config.layers.vocab_size}, hidden)

    def blend(self, states: list[Tensor], wide: Tensor, context: Context) -> Tensor:
        """Projects the target's hidden states into `context.residual`. In every method, `wide` is flat scratch."""
        count, hidden = states[0].shape
        stacked = wide[: count * len(states) * hidden].view(count, -1)
        for state, norm, part in zip(states, self._state_norms, stacked.split(hidden, 1), strict=True):
            if norm:
                rms_norm(state, norm, part)
            else:
                copy_rows(part, state)
        if self._stack_norm:
            rms_norm(stacked, self._stack_norm, stacked)
        project(stacked, self._fc, context.residual[:count], context.scratch)
        return context.residual[:count]

    def store(self, tokens: Tensor, wide: Tensor, context: Context) -> None:
        """Stores the KV of these tokens, each paired with its state in `context.residual`, and skips the rest."""
        x = self._join(tokens, wide, context)
        for layer in self._layers[:-1]:
            x = self._run(layer, x, context, decoding=False)
        attention = self._layers[-1].attention
        assert isinstance(attention, Attention)
        attention.store(x, context)

    def logits(self, tokens: Tensor, wide: Tensor, context: Context, into: Tensor) -> Tensor:
        """Returns the logits for one token of each sequence. The next pass's states stay in `context.residual`."""
        x = self._join(tokens, wide, context)
        for layer in self._layers:
            x = self._run(layer, x, context, decoding=True)
        if self.config.norm_output:
            rms_norm(x, self._norm, x)
        head = Projection(dense(self._head), norm=None if self.config.norm_output else self._norm)
        project(x, head, into[: len(x)], context.scratch)
        return into[: len(x)]

    def _join(self, tokens: Tensor, wide: Tensor, context: Context) -> Tensor:
        """Returns the first layer's input: each token's normalised embedding beside its normalised state."""
        residual = context.residual[: len(tokens)]
        joined = wide[: 2 * residual.numel()].view(len(tokens), -1)
        of_tokens, of_states = joined.chunk(2, 1)
        embedded = torch.index_select(self._embedding, 0, tokens, out=context.scratch.normed[: len(tokens)])
        rms_norm(embedded, self._token_norm, of_tokens)
        rms_norm(residual, self._hidden_norm, of_states)
        if self.config.norm_before_residual:
            rms_norm(residual, self._hidden_norm, residual)
        return joined

    def _run(self, layer: Layer, x: Tensor, context: Context, decoding: bool) -> Tensor:
        residual = context.residual[: len(x)]
        attended = layer.attend(Rows(x, None, None), context, decoding)
        layer.finish(attended, Rows(residual, None, None), context)
        return residual
