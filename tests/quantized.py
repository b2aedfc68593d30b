"""FP8 checkpoints in the published formats, and transformers made to round as FP8 does."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from tests.checkpoints import edit_json

FP8 = torch.float8_e4m3fn
# Blocks fit these exactly, so a GPU keeps them in FP8.
SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "moe_intermediate_size": 128}
SIZES |= {"shared_expert_intermediate_size": 128, "linear_key_head_dim": 64, "linear_num_value_heads": 4}
NEVER_QUANTIZED = (".gate.weight", "shared_expert_gate.weight", "in_proj_a.weight", "in_proj_b.weight")
NEVER_QUANTIZED += ("router.proj.weight", "feed_forward.router.weight")


def compressed(strategy, rounds_inputs=True, **scheme):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True, "dynamic": False} | scheme
    inputs = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True} if rounds_inputs else None
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": groups,
        "ignore": ["lm_head", r"re:.*(\.|expert_)gate$"],
    }


FORMATS = {
    "blocks": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "rows": compressed("channel"),
    "whole": {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
}


def read_all(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def rewrite(source, folder, tensors, **config):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", **config)
    return folder


def unstacked(tensors):
    """Yields views, with a module for each matrix of each expert, as quantisation tools store them."""
    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        if not module.endswith(".experts"):
            yield name, tensor
            continue
        matrices = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for index, expert in enumerate(tensor.mT if ".feed_forward." in name else tensor):  # Llama 4's are transposed
            for matrix, rows in zip(matrices, expert.chunk(len(matrices)), strict=True):
                yield f"{module}.{index}.{matrix}.weight", rows


def quantize_checkpoint(source, form, keep=(), scale_dtype=torch.float32):
    """Two folders beside the source: in FP8, and with the very values that those stand for."""
    exact = read_all(source)
    stored = dict(unstacked(exact))
    for name, weight in list(stored.items()):
        is_inner = ".layers." in name or "per_layer_model_projection" in name
        if weight.dim() != 2 or not is_inner or name.endswith((*NEVER_QUANTIZED, *keep)):
            continue
        rows, columns = weight.shape
        height, width = {"blocks": (128, 128), "rows": (1, columns), "whole": (rows, columns)}[form]
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0] / 448
        scales = scales.to(scale_dtype)
        spread = torch.kron(scales.float(), torch.ones(height, width))[:rows, :columns]
        stored[name] = (weight / spread).to(FP8)
        weight.copy_(stored[name].float() * spread)
        stored[name + ("_scale_inv" if form == "blocks" else "_scale")] = scales[0, 0] if form == "whole" else scales
        if form == "whole":
            stored[name.replace(".weight", ".input_scale")] = torch.tensor(0.01)
    config = json.loads(json.dumps(FORMATS[form]))
    return (
        rewrite(source, source.with_name(f"{source.name}-{form}"), stored, quantization_config=config),
        rewrite(source, source.with_name(f"{source.name}-{form}-exact"), exact),
    )


def round_inputs(reference):
    """Of every matrix in the layers that a hook can reach."""

    def hook(_, inputs):
        scales = inputs[0].abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448  # Llama 4's experts get zeros
        return (inputs[0] / scales).to(FP8).to(scales.dtype) * scales, *inputs[1:]

    for name, module in reference.model.named_modules():
        if name.endswith(("_proj", ".experts", "in_proj_qkv", "in_proj_z", "_input_gate", "_projection")):
            module.register_forward_pre_hook(hook)
    return reference


def round_kv(reference, scales=None):
    """`scales` is [layer, K/V, KV head]."""

    def attention(module, query, key, value, *args, **kwargs):
        both = torch.stack([key, value])
        scale = 1 if scales is None else scales[module.layer_idx, :, None, :, None, None]
        rounded = (both / scale).clamp(-448, 448).to(FP8).to(both.dtype) * scale
        return sdpa_attention_forward(module, query, *rounded, *args, **kwargs)

    transformers.AttentionInterface.register("fp8_kv", attention)
    AttentionMaskInterface.register("fp8_kv", sdpa_mask)
    reference.model.set_attn_implementation("fp8_kv")
    return reference
