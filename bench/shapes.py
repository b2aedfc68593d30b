"""The configs of real models' shapes, and the names and shapes of the tensors in their checkpoints."""

from collections.abc import Iterator
from typing import Any

from bench.harness.arguments import FP8_BLOCKS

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
_GEMMA4_MOE = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "eos_token_id": 262143,
    "head_dim": 256,
    "num_key_value_heads": 8,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 262144,
    "torch_dtype": "bfloat16",
}
_QWEN35 = _QWEN3 | {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "eos_token_id": 248319,
    "head_dim": 256,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144,
    "rope_theta": 10000000,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_QWEN35_MOE = _QWEN35 | {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe_text",
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_QWEN3_VL = _QWEN3 | {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "model_type": "qwen3_vl_text",
    "max_position_embeddings": 262144,
    "rope_theta": 5000000,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5000000,
        "mrope_interleaved": True,
        "mrope_section": [24, 20, 20],
    },
    "vision_config": {
        "depth": 27,
        "hidden_size": 1152,
        "num_heads": 16,
        "intermediate_size": 4304,
        "hidden_act": "gelu_pytorch_tanh",
        "out_hidden_size": 4096,
        "deepstack_visual_indexes": [8, 16, 24],
        "num_position_embeddings": 48 * 48,
        "in_channels": 3,
        "patch_size": 16,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
    },
}
_QWEN2 = _QWEN3 | {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "vocab_size": 152064,
    "eos_token_id": 152063,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
}
_LLAMA3 = _QWEN3 | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "eos_token_id": 128255,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "eos_token_id": 201087,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "attention_bias": True,
    "sliding_window": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "torch_dtype": "bfloat16",
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}
_W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 128},
        }
    },
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": _QWEN3 | dict(zip(_SIZES, (28, 1024, 16, 3072, True), strict=True)),
    "qwen3-8b": _QWEN3 | dict(zip(_SIZES, (36, 4096, 32, 12288, False), strict=True)),
    "qwen3-30b-a3b": _QWEN3_MOE | dict(zip(_SIZES, (48, 2048, 32, 6144, False), strict=True)),
    "qwen3-vl-8b": _QWEN3_VL | dict(zip(_SIZES, (36, 4096, 32, 12288, False), strict=True)),
    "qwen3.5-9b": _QWEN35 | dict(zip(_SIZES, (32, 4096, 16, 12288, False), strict=True)),
    "qwen3.5-35b-a3b": _QWEN35_MOE | dict(zip(_SIZES, (40, 2048, 16, 512, False), strict=True)),
    "qwen2.5-7b": _QWEN2 | dict(zip(_SIZES, (28, 3584, 28, 18944, False), strict=True)),
    "llama-3.2-1b": _LLAMA3 | dict(zip(_SIZES, (16, 2048, 32, 8192, True), strict=True)),
    "llama-3.3-70b": _LLAMA3 | dict(zip(_SIZES, (80, 8192, 64, 28672, False), strict=True)) | {"head_dim": 128},
    "gemma-3-27b": _GEMMA3 | dict(zip(_SIZES, (62, 5376, 32, 21504, True), strict=True)),
    "gemma-4-26b-a4b": _GEMMA4_MOE | dict(zip(_SIZES, (30, 2816, 16, 2112, True), strict=True)),
    "gpt-oss-20b": _GPT_OSS | dict(zip(_SIZES, (24, 2880, 64, 2880, False), strict=True)) | {"num_local_experts": 32},
    "gpt-oss-120b": _GPT_OSS | dict(zip(_SIZES, (36, 2880, 64, 2880, False), strict=True)) | {"num_local_experts": 128},
}
SHAPES["qwen3.5-35b-a3b-fp8"] = SHAPES["qwen3.5-35b-a3b"] | {"quantization_config": FP8_BLOCKS}
SHAPES["qwen3-8b-w4a16"] = SHAPES["qwen3-8b"] | {"quantization_config": _W4A16}
SHAPES["qwen3.5-27b-w4a16"] = (
    _QWEN35
    | dict(zip(_SIZES, (64, 5120, 24, 17408, False), strict=True))
    | {"linear_num_value_heads": 48}
    | {"quantization_config": _W4A16 | {"ignore": ["lm_head", r"re:.*\.in_proj_[ab]$", r"re:.*visual\."]}}
)

# The endings of the names of the matrices that FP8 and W4A16 checkpoints quantise.
QUANTIZED = ("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")
# The special tokens of a shape with a tower, by their keys in the config. Their ids are the last ones before EOS.
VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_LAYERS_PER_SHARD = 4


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
        **({} if config["model_type"] in ("llama", "qwen2") else dict.fromkeys(_HEAD_NORMS, (size,))),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
    }
    if config["model_type"].startswith("gemma"):
        layer |= dict.fromkeys(["pre_feedforward_layernorm", "post_feedforward_layernorm"], (hidden,))
    if "num_experts" not in config:
        return layer | _mlp_shapes("mlp", hidden, config["intermediate_size"])
    layer["mlp.gate"] = (config["num_experts"], hidden)
    for expert in range(config["num_experts"]):
        layer |= _mlp_shapes(f"mlp.experts.{expert}", hidden, config["moe_intermediate_size"])
    return layer


def _gemma4_tensors(config: dict[str, Any], index: int) -> dict[str, tuple[int, ...]]:
    """Every sixth layer and the last see all tokens, with other heads and no v_proj. The experts are stacked."""
    hidden, experts, inner = config["hidden_size"], config["num_experts"], config["moe_intermediate_size"]
    dense = {key: value for key, value in config.items() if key != "num_experts"}
    if index % 6 == 5 or index == config["num_hidden_layers"] - 1:
        heads = {"head_dim": config["global_head_dim"], "num_key_value_heads": config["num_global_key_value_heads"]}
        del (modules := layer_shapes(dense | heads))["self_attn.v_proj"]
    else:
        modules = layer_shapes(dense)
    norms = ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
    modules |= dict.fromkeys(norms, (hidden,)) | {"router.proj": (experts, hidden)}
    return _weights_of(modules) | {
        "router.scale": (hidden,),
        "router.per_expert_scale": (experts,),
        "experts.gate_up_proj": (experts, 2 * inner, hidden),
        "experts.down_proj": (experts, hidden, inner),
        "layer_scalar": (1,),
    }


def _qwen35_tensors(config: dict[str, Any], index: int) -> dict[str, tuple[int, ...]]:
    """Every fourth layer has attention, whose queries come with gates. The others have a delta net."""
    hidden, modules, heads = config["hidden_size"], layer_shapes(config), config["linear_num_value_heads"]
    if shared := config.get("shared_expert_intermediate_size"):
        modules |= _mlp_shapes("mlp.shared_expert", hidden, shared) | {"mlp.shared_expert_gate": (1, hidden)}
    if index % 4 == 3:
        return _weights_of(modules | {"self_attn.q_proj": (2 * modules["self_attn.q_proj"][0], hidden)})
    values = heads * config["linear_value_head_dim"]
    convolved = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    rows = {"in_proj_qkv": convolved, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
    own: dict[str, tuple[int, ...]] = {name: (count, hidden) for name, count in rows.items()}
    own |= {"conv1d": (convolved, 1, 4), "norm": (values // heads,), "out_proj": (hidden, values)}
    tensors = _weights_of(own) | {"A_log": (heads,), "dt_bias": (heads,)}
    rest = {name: shape for name, shape in modules.items() if not name.startswith("self_attn.")}
    return _weights_of(rest) | {f"linear_attn.{name}": shape for name, shape in tensors.items()}


def _gpt_oss_tensors(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Every matrix has a bias. The experts are stacked, and have their inputs before their outputs."""
    hidden, experts, inner = config["hidden_size"], config["num_local_experts"], config["intermediate_size"]
    modules = {
        name: shape for name, shape in layer_shapes(config).items() if not name.startswith(("mlp", *_HEAD_NORMS))
    }
    modules["mlp.router"] = (experts, hidden)
    tensors = _weights_of(modules) | {f"{name}.bias": shape[:1] for name, shape in modules.items() if len(shape) == 2}
    for name, (inputs, outputs) in {"gate_up_proj": (hidden, 2 * inner), "down_proj": (inner, hidden)}.items():
        tensors |= {f"mlp.experts.{name}": (experts, inputs, outputs), f"mlp.experts.{name}_bias": (experts, outputs)}
    return tensors | {"self_attn.sinks": (config["num_attention_heads"],)}


def _tower_tensors(vision: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Every module but the table of positions has a bias. DeepStack's mergers normalise after merging."""
    hidden, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    merged = hidden * vision["spatial_merge_size"] ** 2
    block = {"norm1": (hidden,), "attn.qkv": (3 * hidden, hidden), "attn.proj": (hidden, hidden)}
    block |= {"norm2": (hidden,), "mlp.linear_fc1": (inner, hidden), "mlp.linear_fc2": (hidden, inner)}
    merger = {"norm": (merged,), "linear_fc1": (merged, merged), "linear_fc2": (vision["out_hidden_size"], merged)}
    parts = {f"blocks.{i}": block for i in range(vision["depth"])} | {"merger": merger | {"norm": (hidden,)}}
    parts |= {f"deepstack_merger_list.{i}": merger for i in range(len(vision["deepstack_visual_indexes"]))}
    modules = {f"{part}.{name}": shape for part, own in parts.items() for name, shape in own.items()}
    modules["patch_embed.proj"] = (hidden, vision["in_channels"], vision["temporal_patch_size"], patch, patch)
    biases = {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    return _weights_of(modules | {"pos_embed": (vision["num_position_embeddings"], hidden)}) | biases


def _weights_of(modules: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    return {f"{name}.weight": shape for name, shape in modules.items()}


def _layer_tensors(config: dict[str, Any], index: int) -> dict[str, tuple[int, ...]]:
    if config["model_type"] == "gemma4_text":
        return _gemma4_tensors(config, index)
    if config["model_type"] == "gpt_oss":
        return _gpt_oss_tensors(config)
    return _qwen35_tensors(config, index) if _is_qwen35(config) else _weights_of(layer_shapes(config))


def has_experts(config: dict[str, Any]) -> bool:
    return "num_experts" in config or "num_local_experts" in config


def _is_qwen35(config: dict[str, Any]) -> bool:
    return bool(config["model_type"].startswith("qwen3_5"))


def _is_nested(config: dict[str, Any]) -> bool:
    return _is_qwen35(config) or "vision_config" in config


def as_published(config: dict[str, Any]) -> dict[str, Any]:
    """Nests the decoder's config as in a whole checkpoint. Qwen3.5 gets no tower, but vLLM loads no other form."""
    if not _is_nested(config):
        return config
    outer = {key: config[key] for key in ("architectures", "tie_word_embeddings")}
    if "vision_config" in config:
        first = config["vocab_size"] - 1 - len(VISION_TOKENS)
        outer |= {key: token for token, key in enumerate(VISION_TOKENS, first)}
        outer["vision_config"] = config["vision_config"]
    not_text = ("architectures", "quantization_config", "vision_config")
    text = {key: value for key, value in config.items() if key not in not_text}
    if quantization := config.get("quantization_config"):
        outer["quantization_config"] = quantization
    if quantization and quantization["quant_method"] == "fp8":
        names = (name for shapes in shard_shapes(config) for name in shapes if not name.endswith(QUANTIZED))
        kept = [name.removesuffix(".weight") for name in names if name.endswith(".weight") and "norm" not in name]
        outer["quantization_config"] = quantization | {"modules_to_not_convert": kept}
    return outer | {"model_type": config["model_type"].removesuffix("_text"), "text_config": text}


def shard_shapes(config: dict[str, Any]) -> Iterator[dict[str, tuple[int, ...]]]:
    """Yields the shapes of each file's tensors before they are quantised, except for Qwen2's biases."""
    hidden, model = config["hidden_size"], "model.language_model" if _is_nested(config) else "model"
    tables = [f"{model}.embed_tokens", *([] if config["tie_word_embeddings"] else ["lm_head"])]
    yield _weights_of({f"{model}.norm": (hidden,), **dict.fromkeys(tables, (config["vocab_size"], hidden))})
    layers = range(config["num_hidden_layers"])
    for first in layers[::_LAYERS_PER_SHARD]:
        part = layers[first : first + _LAYERS_PER_SHARD]
        yield {f"{model}.layers.{i}.{name}": shape for i in part for name, shape in _layer_tensors(config, i).items()}
    if "vision_config" in config:
        yield {f"model.visual.{name}": shape for name, shape in _tower_tensors(config["vision_config"]).items()}
