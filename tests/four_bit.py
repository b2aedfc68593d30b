"""Packed checkpoints in each tool's layout, written without the tool. Other tests hold the codecs to the real tools."""

import copy
import math

import torch

from tests.checkpoints import make_checkpoint
from tests.quantized import FP8, NEVER_QUANTIZED, read_all, rewrite, unstacked

# Every matrix suits the packed formats, and some have a partial last group.
SIZES = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "moe_intermediate_size": 64}
SIZES |= {"shared_expert_intermediate_size": 96, "linear_num_value_heads": 4}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def compressed(storage, inputs=None, targets=("Linear",), **weights):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "symmetric": True} | weights
    group = {"targets": list(targets), "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": {"0": group}, "ignore": []}


def _words(codes, dtype=torch.int32, order=range(8)):
    """Packs along the last dimension, which is padded."""
    count = 2 * dtype.itemsize
    runs = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return sum(runs[..., source] << 4 * place for place, source in enumerate(order[:count])).to(dtype)


def _by_group(weight, group):
    """Returns each group's largest magnitude, and a function that repeats a value for each of the group's inputs."""
    group = weight.shape[1] if group == -1 else group
    largest = torch.nn.functional.max_pool1d(weight.abs(), group, ceil_mode=True)
    return largest, lambda values: values.float().repeat_interleave(group, 1)[:, : weight.shape[1]]


def _integers(weight, group, zeros, dtype=torch.float16):
    """Some zero points are at the ends of their range, which rounding a real weight seldom gives."""
    largest, spread = _by_group(weight, group)
    scales, points = (largest / 7.5).to(dtype), torch.full(largest.shape, 8)
    if zeros:
        points = torch.randint(6, 11, largest.shape)
        points[:2, 0] = torch.tensor(zeros)[: len(points)]
    codes = (weight / spread(scales) + spread(points)).round().clamp(0, 15).long()
    return codes, scales, points, (codes - spread(points)) * spread(scales)


def _floats(weight, scales):
    codes = ((weight / scales)[..., None] - _E2M1).abs().argmin(-1)
    return _words(codes, torch.uint8), _E2M1[codes] * scales


def awq(weight, group=64):
    (codes, scales, zeros, exact), order = _integers(weight, group, (0, 15)), (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": _words(codes.T, order=order), "qzeros": _words(zeros.T, order=order), "scales": scales.T}, exact


def gptq(weight, group=128, sym=True, offset=1):
    codes, scales, zeros, exact = _integers(weight, group, None if sym else (0, 15))
    inputs = torch.arange(weight.shape[1], dtype=torch.int32)
    tensors = {"qweight": _words(codes).T, "qzeros": _words(zeros.T) - offset * 0x11111111, "scales": scales.T}
    return tensors | {"g_idx": inputs * 0 if group == -1 else inputs // group}, exact


def w4a16(weight, group=32, sym=True):
    codes, scales, zeros, exact = _integers(weight, group, None if sym else (0, 15), torch.bfloat16)
    tensors = {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    return tensors | ({} if sym else {"weight_zero_point": _words(zeros.T).T}), exact


def nvfp4(weight, of_modelopt=False):
    largest, spread = _by_group(weight, 16)
    factor = largest.max() / 6 / 448
    scales = (largest / 6 / factor).to(FP8)
    words, exact = _floats(weight, spread(scales) * factor)
    if of_modelopt:
        return {"weight": words, "weight_scale": scales, "weight_scale_2": factor, "input_scale": factor * 2}, exact
    tensors = {"weight_packed": words, "weight_scale": scales, "weight_global_scale": 1 / factor[None]}
    return tensors | {"input_global_scale": torch.ones(1)}, exact


def mxfp4(weight):
    largest, spread = _by_group(weight, 32)
    exponents = (largest / 6).log2().ceil()
    words, exact = _floats(weight, spread(exponents.exp2()))
    return {"weight_packed": words, "weight_scale": (exponents + 127).to(torch.uint8)}, exact


def fp8(weight, block):
    block = [min(side, size) for side, size in zip(block, weight.shape, strict=True)]
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
    spread = torch.kron(scales, torch.ones(block))[: weight.shape[0], : weight.shape[1]]
    values = (weight / spread).to(FP8)
    return {"weight": values, "weight_scale": scales[0, 0] if scales.numel() == 1 else scales}, values.float() * spread


_FP4_INPUTS = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16, "dynamic": "local"}
_FP8 = {"type": "float", "num_bits": 8}
# Each has its quantization_config, and a function that gives a weight's tensors and the values that they stand for.
FORMS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "GEMM"}, awq),
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}, gptq),
    "gptq-zeros": (
        {"quant_method": "gptq", "group_size": 96, "sym": False, "desc_act": True, "static_groups": True},
        lambda weight: gptq(weight, 96, sym=False),
    ),
    "gptq-v2-rows": (
        {"quant_method": "gptq", "group_size": -1, "sym": False, "desc_act": True, "checkpoint_format": "gptq_v2"},
        lambda weight: gptq(weight, -1, sym=False, offset=0),
    ),
    "w4a16": (compressed("pack-quantized", group_size=32, actorder="weight"), w4a16),
    "w4a16-zeros": (
        compressed("pack-quantized", group_size=256, symmetric=False),
        lambda weight: w4a16(weight, 256, sym=False),
    ),
    "nvfp4": (
        compressed("nvfp4-pack-quantized", _FP4_INPUTS, type="float", strategy="tensor_group", group_size=16),
        nvfp4,
    ),
    "mxfp4": (compressed("mxfp4-pack-quantized", type="float", group_size=32), mxfp4),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, lambda weight: nvfp4(weight, of_modelopt=True)),
    "fp8-rows": (compressed("float-quantized", strategy="channel", **_FP8), lambda weight: fp8(weight, (1, math.inf))),
    "fp8-blocks": (
        compressed("float-quantized", strategy="block", block_structure=[128, 128], **_FP8),
        lambda weight: fp8(weight, (128, 128)),
    ),
}


def is_usual(module):
    """Returns whether the tools quantise a module unless they are told otherwise."""
    is_inner = ".layers." in module or "per_layer_model_projection" in module
    return is_inner and not f"{module}.weight".endswith(NEVER_QUANTIZED)


def with_head(module):
    return is_usual(module) or module == "lm_head"


def make_packable(folder, architecture="Llama", **options):
    sizes = SIZES | {"hidden_size_per_layer_input": 32, "shared_intermediate_size": 160}
    return make_checkpoint(folder, architecture, **sizes | {"num_experts": 5} | options)


def pack_checkpoint(source, form, chosen=is_usual, config=None, encode=None, parent=None):
    """Two folders, by default beside the source: packed, and with the very values that the packed ones stand for.

    `encode` takes a module's name and its weight, in place of the form's function.
    """
    torch.manual_seed(0)
    exact = {name: tensor.float() for name, tensor in read_all(source).items()}
    stored = dict(unstacked(exact))
    for name, weight in list(stored.items()):
        if weight.dim() == 2 and chosen(module := name.removesuffix(".weight")):
            tensors, values = encode(module, weight) if encode else FORMS[form][1](weight)
            stored.pop(name).copy_(values)
            stored |= {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}
    config, folder = copy.deepcopy(config or FORMS[form][0]), (parent or source.parent) / f"{source.name}-{form}"
    return rewrite(source, folder, stored, quantization_config=config), rewrite(source, folder / "exact", exact)


def held_packed(engine):
    """Returns the names of the weights that take fewer than 10 bits each on the device, with their sizes in bits."""
    matrices = {name: weight.matrix for name, weight in engine.store.weights.by_name.items()}
    bits = {name: 8 * sum(t.nbytes for t in each.tensors) / math.prod(each.shape) for name, each in matrices.items()}
    return {name: size for name, size in bits.items() if size < 10}
