"""The real quantisation tools write checkpoints, and our codecs read them as the tools' own code does."""

from pathlib import Path

import pytest
import torch

from tests.checkpoints import Reference, make_checkpoint, random_tokens
from tests.engines import load, score
from tests.four_bit import held_packed
from tests.interop.clients import run
from tests.quantized import read_all

pytestmark = pytest.mark.interop

# For each tool, its checkpoints, with the number of weights that each quantises.
WRITTEN = {
    "autoawq": {"awq": 6},
    "auto_round": {"gptq": 31, "gptq-zeros": 6, "awq": 7},
    "compressed_tensors": {"w4a16": 7, "w4a16-zeros": 8, "nvfp4": 8, "mxfp4": 8, "fp8-rows": 8},
    "modelopt": {"modelopt": 7, "modelopt-fp8-blocks": 7, "modelopt-mixed": 32},
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    sizes = {"stored": torch.bfloat16, "hidden_size": 128, "num_hidden_layers": 1, "num_key_value_heads": 4}
    experts = {"num_experts": 3, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    experts |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    experts |= {"linear_num_value_heads": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    return (
        make_checkpoint(tmp_path_factory.mktemp("dense"), "Qwen2", **sizes, intermediate_size=256),
        make_checkpoint(tmp_path_factory.mktemp("sparse"), "Qwen3_5MoeText", **sizes | experts),
    )


@pytest.mark.parametrize("tool", WRITTEN)
def test_the_weights_and_the_logprobs_are_the_tools(tmp_path, with_packed, sources, tool):
    run("python", Path(__file__).with_name("packed_checkpoints.py"), tool, *sources, tmp_path, TORCHDYNAMO_DISABLE="1")
    for name, count in WRITTEN[tool].items():
        engine, exact = load(tmp_path / name).engine, read_all(tmp_path / name / "exact")
        assert len(held_packed(engine)) == count
        for weight in engine.store.weights.by_name.values():
            # A product with a global scale may be rounded in another order. Everything else is equal.
            error = 3e-7 if name.startswith(("nvfp4", "modelopt")) else 0
            torch.testing.assert_close(weight.matrix.dequantize(), exact[weight.name], rtol=error, atol=0)
        [text], ours = score(engine, [random_tokens(40)])
        torch.testing.assert_close(ours, Reference(tmp_path / name / "exact").score(text), atol=1e-4, rtol=0)
