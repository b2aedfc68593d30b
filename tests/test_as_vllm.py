"""`import monoserve.as_vllm`. It changes the process's imports, so each use has a process of its own."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import importlib.metadata, json, sys
import monoserve
assert importlib.metadata.version("vllm") == "0.99.0"  # monoserve alone hides nothing

import monoserve.as_vllm
import vllm
from safetensors.torch import load_file
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

assert importlib.metadata.version("vllm") == vllm.__version__ == "0.26.0"
assert all(getattr(vllm.outputs, name) is getattr(monoserve, name) for name in monoserve.__all__ if name != "LLM")
assert not hasattr(vllm, "installed")
for line in ("from vllm import ModelRegistry", "import vllm.installed", "from vllm.lora.request import Other"):
    try:
        exec(line)
    except ImportError as error:
        assert f"{line.split()[-1]}; docs/training.md" in str(error), error
    else:
        raise AssertionError(line)

try:
    from vllm.sampling_params import GuidedDecodingParams
except ImportError as error:
    assert "StructuredOutputsParams" in str(error), error
else:
    raise AssertionError

from pathlib import Path
llm = LLM(sys.argv[1], device="cpu", num_gpu_blocks_override=8, distributed_executor_backend="external_launcher")
assert llm.llm_engine.model_config.max_model_len == 512
for path in ("tokenizer", "model_config.hf_config", "model_executor.driver_worker.model_runner.model"):
    try:
        eval(f"llm.llm_engine.{path}")
    except AttributeError as error:
        assert "get_tokenizer()" in str(error) and "update_weights()" in str(error), error
    else:
        raise AssertionError(path)
llm.reset_mm_cache()
weights = (pair for file in Path(sys.argv[2]).glob("*.safetensors") for pair in load_file(file).items())
llm.llm_engine.model_executor.driver_worker.model_runner.reload_weights(weights_iterator=weights)
[output] = llm.generate({"prompt_token_ids": [5, 6, 7]}, SamplingParams(temperature=0, max_tokens=6, ignore_eos=True))
print(list(output.outputs[0].token_ids))
"""


@pytest.fixture
def run(tmp_path):
    """Runs a script where a package called vllm is installed."""
    files = ["vllm/__init__.py", "vllm/installed.py", "vllm-0.99.0.dist-info/METADATA"]
    for name, text in zip(files, ["", "", "Name: vllm\nVersion: 0.99.0\n"], strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    return lambda *words: subprocess.run(
        [sys.executable, "-c", *words], env=environment, capture_output=True, text=True
    )


def test_a_vllm_script_runs_after_one_line_even_beside_an_installed_vllm(run, tiny, trained, trained_reference):
    done = run(SCRIPT, tiny, trained)
    assert done.stdout == f"{trained_reference.greedy([5, 6, 7], 6)}\n", done.stderr


def test_the_line_is_refused_after_vllm_has_been_imported(run):
    assert "ImportError: vllm has been imported already" in run("import vllm, monoserve.as_vllm").stderr
