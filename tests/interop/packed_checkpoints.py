"""Has a real quantisation tool write checkpoints, and decode them again. It runs in the tools' environment.

The arguments are the tool, a dense Qwen2, a Qwen3.5 with experts, and a folder. Each checkpoint in that folder has a
subfolder `exact`, in which the weights are those that the tool's own code makes of the files.
"""

import copy
import functools
import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file


def write_exact(folder, source, marker, decode):
    """`decode` takes the tensors of a module that has the tensor `marker`, and returns its weight."""
    tensors = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    modules = [name.removesuffix(f".{marker}") for name in tensors if name.endswith(f".{marker}")]
    assert modules
    for module in modules:
        names = [name for name in tensors if name.rpartition(".")[0] == module and not name.endswith(".bias")]
        tensors[f"{module}.weight"] = decode({name.rpartition(".")[2]: tensors.pop(name) for name in names})
    shutil.copytree(source, folder / "exact", ignore=shutil.ignore_patterns("model*"))
    save_file({name: each.float().contiguous() for name, each in tensors.items()}, folder / "exact/model.safetensors")
    for file in source.glob("tokenizer*"):
        shutil.copy(file, folder)


def decode_awq(own):
    from awq.utils.packing_utils import dequantize_gemm

    return dequantize_gemm(own["qweight"], own["qzeros"], own["scales"].float(), 4, 64).T


def autoawq(dense, _, out):
    from awq import AutoAWQForCausalLM
    from awq.quantize.quantizer import AwqQuantizer

    class Rounder(AwqQuantizer):
        quantize = AwqQuantizer.pack  # its search for scales fails with transformers 5, and changes no layout

    model = AutoAWQForCausalLM.from_pretrained(str(dense), torch_dtype=torch.float16)
    settings = {"q_group_size": 64, "modules_to_not_convert": ["o_proj"]}
    model.quantize(
        None, settings, calib_data=torch.randint(399, (4, 32)).tolist(), max_calib_seq_len=32, quantizer_cls=Rounder
    )
    model.save_quantized(str(out / "awq"))
    write_exact(out / "awq", dense, "qweight", decode_awq)


def auto_round(dense, sparse, out):
    from auto_round import AutoRound
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    def decode(own):
        inputs, outputs = 8 * len(own["qweight"]), own["qweight"].shape[1]
        linear = QuantLinear(4, inputs // len(own["scales"]), inputs, outputs, False).float()
        linear.load_state_dict(own, strict=False)  # without g_idx, with which it takes only square matrices
        return linear(torch.eye(inputs)).T

    finer = {"model.layers.0.self_attn.k_proj": {"group_size": 32}, "model.layers.0.mlp.down_proj": {"bits": 16}}
    for name, source, settings in [
        ("gptq", sparse, {"group_size": 64}),
        ("gptq-zeros", dense, {"sym": False, "layer_config": finer}),
        ("awq", dense, {"group_size": 64}),
    ]:
        is_awq = name == "awq"
        rounder = AutoRound(str(source), iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
        rounder.quantize_and_save(str(out / "saved"), format="auto_awq" if is_awq else "auto_gptq")
        next((out / "saved").rglob("config.json")).parent.rename(out / name)
        shutil.rmtree(out / "saved", ignore_errors=True)
        write_exact(out / name, source, "qweight", decode_awq if is_awq else decode)


def compressed_tensors(dense, _, out):
    from compressed_tensors import BaseCompressor, ModelCompressor, quantization
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def calibrate(module, args):
        """Takes each group's range, as llm-compressor's plainest observer does."""
        groups = module.weight.unflatten(1, (module.weight_scale.shape[1], -1))
        low, high = groups.amin(2), groups.amax(2)
        if (factor := getattr(module, "weight_global_scale", None)) is not None:
            factor.copy_(generate_gparam(low.min(), high.max()))
        scales, zeros = calculate_qparams(low, high, args, factor)
        module.weight_scale.copy_(scales)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.copy_(zeros)
        if hasattr(module, "input_global_scale"):
            module.input_global_scale.fill_(1)

    def decode(own, storage, scheme):
        if "weight_global_scale" in own:  # its `decompress` makes these two calls in bfloat16, which would round
            rows, pairs = own["weight_packed"].shape
            codes = unpack_fp4_from_uint8(own["weight_packed"], rows, 2 * pairs, torch.float32)
            scales, factor = own["weight_scale"].float(), own["weight_global_scale"]
            return quantization.dequantize(codes, scales, args=scheme.weights, global_scale=factor)
        own = {suffix: each.float() if each.dtype == torch.bfloat16 else each for suffix, each in own.items()}
        return BaseCompressor.get_value_from_registry(storage).decompress(own, scheme)["weight"]

    presets = {"w4a16": "W4A16", "w4a16-zeros": "W4A16_ASYM", "nvfp4": "NVFP4", "mxfp4": "MXFP4A16", "fp8-rows": None}
    by_row = quantization.QuantizationArgs(type="float", strategy="channel")
    for name, preset in presets.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(dense)
        scheme = quantization.QuantizationScheme(targets=["Linear"], weights=by_row)
        scheme = quantization.preset_name_to_scheme(preset, ["Linear"]) if preset else scheme
        ignore = ["lm_head"] if name == "w4a16" else []
        config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignore)
        quantization.apply_quantization_config(model, config)
        for module in model.modules():
            if hasattr(module, "quantization_scheme"):
                calibrate(module, scheme.weights)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(out / name)
        compressor.update_config(str(out / name))
        storage = json.loads((out / name / "config.json").read_text())["quantization_config"]["format"]

        write_exact(out / name, dense, "weight_scale", functools.partial(decode, storage=storage, scheme=scheme))


def modelopt(dense, sparse, out):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def decode(own):
        values, scales = own["weight"], own["weight_scale"]
        if values.dtype != torch.uint8:
            blocks = {"block_sizes": {-1: 128, -2: 128}, "scale": scales[:, 0, :, 0]} if scales.dim() else {}
            return FP8QTensor(values.shape, torch.float32, values).dequantize(**{"scale": scales} | blocks)
        packed = NVFP4QTensor((len(values), 2 * values.shape[1]), torch.float32, values)
        return packed.dequantize(scale=scales, double_scale=own["weight_scale_2"], block_sizes={-1: 16})

    mixed = copy.deepcopy(mtq.W4A16_NVFP4_CFG)
    nvfp4 = next(each["cfg"] for each in mixed["quant_cfg"] if each["quantizer_name"] == "*weight_quantizer")
    mixed["quant_cfg"].append({"quantizer_name": "lm_head.weight_quantizer", "cfg": nvfp4})
    for module in ("*self_attn.?_proj", "*in_proj_qkv", "*in_proj_z", "*out_proj"):
        fp8 = {"num_bits": (4, 3), "axis": None}
        mixed["quant_cfg"] += [{"quantizer_name": f"{module}.{of}_quantizer", "cfg": fp8} for of in ("weight", "input")]
    for name, source, settings in [
        ("modelopt", dense, mtq.W4A16_NVFP4_CFG),
        ("modelopt-fp8-blocks", dense, mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG),
        ("modelopt-mixed", sparse, mixed),
    ]:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
        mtq.quantize(model, settings, lambda model: model(torch.randint(399, (2, 32))))
        export_hf_checkpoint(model, export_dir=out / name)
        write_exact(out / name, source, "weight_scale", decode)


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
