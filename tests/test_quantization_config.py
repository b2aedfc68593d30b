"""What a quantization_config says of each module, and the encodings that are refused before any weight is fetched."""

import json

import pytest
import torch

from monoserve.core.errors import StartupError
from monoserve.models.quantization import choose_quantization
from monoserve.models.quantization_config import read_quantization
from monoserve.models.registry import read_config
from monoserve.runner.build import _choose_dtype
from tests.checkpoints import edit_json
from tests.engines import load
from tests.four_bit import FORMS, compressed

AWQ, GPTQ, W4A16, MODELOPT = (FORMS[form][0] for form in ("awq", "gptq", "w4a16", "modelopt"))
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
MODULES = ["lm_head", *(f"model.layers.{name}" for name in ("1.self_attn.q_proj", "1.mlp.up_proj", "10.mlp.up_proj"))]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GPTQ | {"desc_act": True}, r"gptq in act-order \(desc_act\)"),
        (GPTQ | {"dynamic": {".*mlp": {"desc_act": True}}}, "act-order"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 8}}}, "gptq to 8 bits"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "no regex"),
        (GPTQ | {"bits": 3}, "gptq to 3 bits"),
        (GPTQ | {"bits": "four"}, "gptq, and its settings are not usable.*bits"),
        (GPTQ | {"group_size": 24}, "gptq in groups of 24"),
        (GPTQ | {"group_size": 0}, "gptq in groups of 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "gptq in the layout marlin"),
        (GPTQ | {"is_marlin_format": True}, "gptq in the layout marlin"),
        (GPTQ | {"format": "bitblas"}, "gptq in the layout bitblas"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype int16"),
        (AWQ | {"version": "GEMV"}, "awq in the layout GEMV"),
        (AWQ | {"backend": "llm-awq"}, "awq in the layout llm-awq"),
        (AWQ | {"bits": 8}, "awq to 8 bits"),
        (compressed("pack-quantized", group_size=32, actorder="group"), "act-order"),
        (compressed("pack-quantized", group_size=32, actorder=True), "act-order"),
        (compressed("pack-quantized", {"num_bits": 8}, group_size=32), "W4A8"),
        (compressed("pack-quantized", group_size=32, num_bits=8), "int8 by group"),
        (compressed("marlin-24", group_size=32), "in the format marlin-24"),
        (compressed("dense", type="float", group_size=32), "in the format dense"),
        (compressed("mxfp4-pack-quantized", type="float", group_size=64), "float4 by group"),
        (compressed("mxfp8-quantized", type="float", num_bits=8, group_size=32), "float8 by group"),
        (MODELOPT | {"group_size": 32}, "NVFP4 in groups of 32"),
        (MODELOPT | {"quant_algo": "W4A8_NVFP4_FP8"}, "modelopt to W4A8_NVFP4_FP8"),
        (MIXED | {"quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "modelopt to MXFP8"),
        (MIXED | {"quantized_layers": {"lm_head": {}}}, "not usable.*quant_algo"),
        ({"quant_method": "auto-round"}, "quantised with auto-round, which is not supported"),
        ({"group_size": 64, "bits": 4, "mode": "affine"}, "has no quant_method, as in a checkpoint for MLX"),
    ],
)
def test_other_encodings_are_refused_by_name_without_the_weights(editable, config, message):
    for file in editable.glob("model*"):
        file.unlink()
    with pytest.raises(StartupError, match=message):
        load(editable, hf_overrides={"quantization_config": config})


@pytest.mark.parametrize(
    ("config", "quantized"),
    [
        (AWQ, "0111"),
        (AWQ | {"zero_point": False}, "0111"),  # as AutoRound writes by default
        (AWQ | {"modules_to_not_convert": ["attn", "model.layers.10."]}, "0010"),
        (GPTQ | {"lm_head": True}, "1111"),
        (GPTQ | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}}, "0011"),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.down_proj"]]}, "0100"),
        (W4A16 | {"ignore": ["model.language_model.layers.1"]}, "0001"),
        (compressed("pack-quantized", targets=["re:.*mlp", "language_model.lm_head"], group_size=32), "1011"),
        (MODELOPT | {"exclude_modules": ["model.layers.*.self_attn", "model.language_model.layers.10.mlp*"]}, "0010"),
    ],
)
def test_which_modules_are_quantised(config, quantized):
    assert "".join(str(int(bool(read_quantization(config).codec_for(module)))) for module in MODULES) == quantized


def test_of_compressed_tensors_groups_the_more_specific_target_wins():
    targets = {32: "Linear", 64: "re:.*mlp", 128: "model.layers.10.mlp.up_proj"}
    groups = {
        str(size): compressed(None, targets=[target], group_size=size)["config_groups"]["0"]
        | {"format": W4A16["format"]}
        for size, target in targets.items()
    }
    quantization = read_quantization(W4A16 | {"format": "mixed-precision", "config_groups": groups})
    assert [quantization.codec_for(module).group for module in MODULES[1:]] == [32, 64, 128]


@pytest.mark.parametrize(
    ("name", "settings", "form"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": False, "sym": True}, "gptq"),
        ("quant_config.json", {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}, "awq"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}, "modelopt"),
    ],
)
def test_the_settings_may_lie_beside_config_json(editable, name, settings, form):
    (editable / name).write_text(json.dumps(settings))
    assert read_config(editable, {}).quantization == read_quantization(FORMS[form][0])


@pytest.mark.parametrize(
    ("config", "fitting"),
    [
        (AWQ, {"awq", "awq_marlin", "moe_wna16"}),
        (GPTQ, {"gptq", "gptq_marlin", "moe_wna16"}),
        (W4A16, {"compressed-tensors"}),
        (MODELOPT, {"modelopt", "modelopt_fp4"}),
    ],
)
def test_vllms_values_of_the_flag_are_taken_if_they_fit(config, fitting):
    quantization = read_quantization(config)
    for flag in {"awq", "gptq_marlin", "compressed-tensors", "modelopt_fp4", "mxfp4", "fp8"} - fitting:
        with pytest.raises(StartupError, match=f"--quantization {flag} does not fit .* {config['quant_method']}"):
            choose_quantization(quantization, flag)
    assert all(choose_quantization(quantization, flag) == quantization for flag in fitting)


@pytest.mark.parametrize(("config", "dtype"), [(AWQ, torch.bfloat16), (GPTQ, torch.bfloat16), (W4A16, torch.float16)])
def test_float16_is_not_believed_of_tools_that_always_write_it(editable, config, dtype):
    edit_json(editable / "config.json", dtype="float16", quantization_config=config)
    assert _choose_dtype("auto", read_config(editable, {}), torch.device("cuda")) == dtype
