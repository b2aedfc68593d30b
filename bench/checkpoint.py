"""Writes a bf16 checkpoint of random weights in a real model's shape, which any server can load."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import save_file

_QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151936,
    "eos_token_id": 151935,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "hidden_act": "silu",
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "torch_dtype": "bfloat16",
}
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "tie_word_embeddings")
_QWEN3_MOE = _QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_GEMMA3 = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "vocab_size": 262208,
    "eos_token_id": 262207,
    "head_dim": 128,
    "num_key_value_heads": 16,
    "query_pre_attn_scalar": 168,
    "sliding_window": 1024,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": _QWEN3 | dict(zip(_SIZES, (28, 1024, 16, 3072, True), strict=True)),
    "qwen3-8b": _QWEN3 | dict(zip(_SIZES, (36, 4096, 32, 12288, False), strict=True)),
    "qwen3-30b-a3b": _QWEN3_MOE | dict(zip(_SIZES, (48, 2048, 32, 6144, False), strict=True)),
    "gemma-3-27b": _GEMMA3 | dict(zip(_SIZES, (62, 5376, 32, 21504, True), strict=True)),
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ': ' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_LAYERS_PER_SHARD = 10


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Writes a tokenizer that encodes text as 256 byte tokens. The last id is EOS, and the others are short words."""
    spellings = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spellings += [f"Ġ{token:x}" for token in range(256, vocab_size - 1)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: token for token, text in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": _CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_head_config(folder: Path, target: dict[str, Any]) -> None:
    """Writes the config of an EAGLE-3 head in the default shape of `speculators`, for --load-format dummy."""
    layer = target | {"model_type": "llama", "num_hidden_layers": 1}
    config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer, "draft_vocab_size": 32000}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"norm_before_residual": True}))


def _mlp_shapes(name: str, hidden: int, inner: int) -> dict[str, tuple[int, ...]]:
    into = (inner, hidden)
    return {f"{name}.gate_proj": into, f"{name}.up_proj": into, f"{name}.down_proj": (hidden, inner)}


def layer_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each weight of a layer, by its module's name. All layers are alike, with experts or not."""
    hidden, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.q_norm": (size,),
        "self_attn.k_norm": (size,),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
    }
    if config["model_type"] == "gemma3_text":
        layer |= dict.fromkeys(["pre_feedforward_layernorm", "post_feedforward_layernorm"], (hidden,))
    if "num_experts" not in config:
        return layer | _mlp_shapes("mlp", hidden, config["intermediate_size"])
    layer["mlp.gate"] = (config["num_experts"], hidden)
    for expert in range(config["num_experts"]):
        layer |= _mlp_shapes(f"mlp.experts.{expert}", hidden, config["moe_intermediate_size"])
    return layer


def _shards(config: dict[str, Any]) -> Iterator[dict[str, tuple[int, ...]]]:
    hidden, layer = config["hidden_size"], layer_shapes(config)
    tables = ["model.embed_tokens"] if config["tie_word_embeddings"] else ["model.embed_tokens", "lm_head"]
    yield {"model.norm": (hidden,), **dict.fromkeys(tables, (config["vocab_size"], hidden))}
    layers = range(config["num_hidden_layers"])
    for first in layers[::_LAYERS_PER_SHARD]:
        part = layers[first : first + _LAYERS_PER_SHARD]
        yield {f"model.layers.{index}.{name}": shape for index in part for name, shape in layer.items()}


def write_checkpoint(folder: Path, config: dict[str, Any], *, weights: bool = True, seed: int = 0) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    write_tokenizer(folder, config["vocab_size"])
    if not weights:
        return
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(seed)
    shards, weight_map, total = list(_shards(config)), dict[str, str](), 0
    for number, shapes in enumerate(shards, 1):
        file, tensors = f"model-{number:05}-of-{len(shards):05}.safetensors", {}
        for name, shape in shapes.items():
            tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
            tensors[f"{name}.weight"] = tensor.normal_(1 if len(shape) == 1 else 0, 0.02, generator=generator).cpu()
            total += tensor.nbytes
        save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no-weights", action="store_true", help="for --load-format dummy")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    if args.folder.exists() and any(args.folder.iterdir()):
        parser.error(f"{args.folder} is not empty, and might hold a real model; name a new folder")
    write_checkpoint(args.folder, SHAPES[args.shape], weights=not args.no_weights, seed=args.seed)
