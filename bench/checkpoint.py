"""Writes a checkpoint of random weights in a real model's shape, which any server can load."""

import argparse
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import save_file
from torch import Tensor

from bench.harness.arguments import positive
from bench.harness.script import words
from bench.shapes import QUANTIZED, SHAPES, VISION_TOKENS, as_published, shard_shapes
from monoserve_kernels.formats.packed import Int4, Mxfp4
from monoserve_kernels.fp8 import quantized

_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ': ' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_IMAGE_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':' }}"
    "{% if message.content is string %}{{ ' ' + message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ ' ' + part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_QWEN2_BIASES = ("q_proj", "k_proj", "v_proj")
_WRITERS = 4  # each holds a shard in memory


def write_tokenizer(folder: Path, vocab_size: int, *, merges: bool = False, images: bool = False) -> None:
    """Writes a tokenizer with 256 byte tokens. The last id is EOS, and the others are a space and a short word.

    Without merges, any text is encoded as its bytes. With them, a word's text is encoded as that word's token, as the
    chat workloads need. With `images`, the ids before EOS are `VISION_TOKENS`, and the chat template takes images.
    """
    special = [*(VISION_TOKENS.values() if images else ()), "<|end|>"]
    spellings, ids = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), range(256, vocab_size - len(special))
    spellings += [f"Ġ{word}" for word in (words(len(ids)) if merges else map("{:x}".format, ids))]
    pairs = [(word[:-1], word[-1]) for word in spellings[256:]] if merges else []
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({text: token for token, text in enumerate(spellings)}, pairs)
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = _IMAGE_TEMPLATE if images else _CHAT_TEMPLATE
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _write_processor(folder: Path, vision: dict[str, Any]) -> None:
    """Writes the settings that Qwen3-VL is published with. The two "edges" are counts of pixels."""
    config = {
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
        "patch_size": vision["patch_size"],
        "temporal_patch_size": vision["temporal_patch_size"],
        "merge_size": vision["spatial_merge_size"],
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(config, indent=1))


def write_head_config(folder: Path, target: dict[str, Any]) -> None:
    """Writes the config of an EAGLE-3 head in the default shape of `speculators`, for --load-format dummy."""
    layer = {key: value for key, value in target.items() if key != "quantization_config"}
    layer |= {"model_type": "llama", "num_hidden_layers": 1}
    config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer, "draft_vocab_size": 32000}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"norm_before_residual": True}))


def _paired(codes: Tensor) -> Tensor:
    """Puts two 4-bit codes in each byte, with the first in the low bits."""
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _encoded(name: str, values: Tensor, quantization: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the tensors that an FP8 or a W4A16 checkpoint has for a matrix."""
    if quantization["quant_method"] == "fp8":
        rounded, scales = quantized(values, quantization["weight_block_size"])
        return {name: rounded, f"{name}_scale_inv": scales}
    [group] = quantization["config_groups"].values()
    codes, scales, *_ = Int4(group["weights"]["group_size"]).encode(values)
    words = _paired(codes).view(torch.int32)
    return {f"{name}_packed": words, f"{name}_scale": scales, f"{name}_shape": torch.tensor(values.shape)}


def _in_mxfp4(name: str, experts: Iterable[Tensor]) -> dict[str, Tensor]:
    """Returns gpt-oss's tensors for a layer's experts, which are rounded one at a time to need little memory."""
    encoded = ((_paired(codes), scales) for codes, scales, *_ in map(Mxfp4().encode, experts))
    pairs, scales = map(torch.stack, zip(*encoded, strict=True))
    return {f"{name}_blocks": pairs.view(*scales.shape, -1), f"{name}_scales": scales}


def _random_shard(config: dict[str, Any], shapes: dict[str, tuple[int, ...]], seed: int) -> dict[str, Tensor]:
    device, quantization = "cuda" if torch.cuda.is_available() else "cpu", config.get("quantization_config") or {}
    generator, is_mxfp4 = torch.Generator(device).manual_seed(seed), quantization.get("quant_method") == "mxfp4"

    def normal(shape: tuple[int, ...], mean: float) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, 0.02, generator=generator)

    def tensors_for(name: str, shape: tuple[int, ...]) -> dict[str, Tensor]:
        if is_mxfp4 and len(shape) == 3:  # as floats, they would be [experts, inputs, outputs]
            return _in_mxfp4(name, (normal((shape[2], shape[1]), 0) for _ in range(shape[0])))
        # A bias of mean 1 would outweigh the tokens, and send them all to the same experts.
        is_gain = len(shape) == 1 and not name.endswith((".bias", ".sinks"))
        values, module = normal(shape, 1 if is_gain else 0), name.removesuffix(".weight")
        if config["model_type"] == "gemma4_text" and module.endswith("k_norm"):  # nothing else scales its scores
            values *= shape[0] ** -0.5
        if name.endswith("A_log"):  # a state then remembers for tens of tokens
            values -= 5
        is_quantized = quantization and not is_mxfp4 and name.endswith(QUANTIZED)
        tensors = _encoded(name, values, quantization) if is_quantized else {name: values}
        if config["model_type"] == "qwen2" and module.endswith(_QWEN2_BIASES):
            tensors[f"{module}.bias"] = normal(shape[:1], 0)
        return tensors

    return {name: tensor.cpu() for each in shapes.items() for name, tensor in tensors_for(*each).items()}


def write_checkpoint(
    folder: Path, config: dict[str, Any], *, weights: bool = True, seed: int = 0, merges: bool = False
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(as_published(config), indent=1))
    write_tokenizer(folder, config["vocab_size"], merges=merges, images="vision_config" in config)
    if "vision_config" in config:
        _write_processor(folder, config["vision_config"])
    if not weights:
        return
    shards, weight_map = list(shard_shapes(config)), dict[str, str]()

    def write_shard(number: int) -> int:
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        tensors = _random_shard(config, shards[number], seed * len(shards) + number)
        save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map.update(dict.fromkeys(tensors, file))
        return sum(tensor.nbytes for tensor in tensors.values())

    with ThreadPoolExecutor(_WRITERS) as writers:
        total = sum(writers.map(write_shard, range(len(shards))))
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1, sort_keys=True))


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no-weights", action="store_true", help="for --load-format dummy")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--context", type=positive, help="in tokens; every workload fits 77000 at --stretch 2")
    args = parser.parse_args(arguments)
    if args.folder.exists() and any(args.folder.iterdir()):
        parser.error(f"{args.folder} is not empty, and might hold a real model; name a new folder")
    config = SHAPES[args.shape] | ({"max_position_embeddings": args.context} if args.context else {})
    write_checkpoint(args.folder, config, weights=not args.no_weights, seed=args.seed, merges=True)
