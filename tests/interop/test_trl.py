"""TRL's GRPO trains a real model in each of its modes, and measures how far our logprobs are from its own."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.checkpoints import SMOLLM
from tests.interop.clients import run
from tests.operate.trainer import LOOPBACK, init_info
from tests.servers import command_server

pytestmark = pytest.mark.interop

SCRIPT = Path(__file__).with_name("grpo_run.py")
TOLERANCE = 1e-3
SERVER = ["--device=cpu", "--max-model-len=256", "--logprobs-mode=processed_logprobs"]


@pytest.fixture
def folder():
    return snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture
def train(folder, tmp_path, monkeypatch):
    for name, value in (LOOPBACK | {"CUDA_VISIBLE_DEVICES": "", "VLLM_HOST_IP": ""}).items():
        monkeypatch.setenv(name, value)

    def train(lora_rank=0, learning_rate=2e-4, **options):
        options = json.dumps(options | {"learning_rate": learning_rate})
        measured = json.loads(run("python", SCRIPT, folder, str(lora_rank), options, cwd=tmp_path).splitlines()[-1])
        print(measured)
        assert len(measured["differences"]) == 3 and max(measured["differences"]) < TOLERANCE
        assert min(measured["moves"]) > 20 * TOLERANCE

    return train


def test_colocated(train):
    train(vllm_mode="colocate", vllm_enable_sleep_mode=True, vllm_max_model_length=256)


def test_server_mode(train, folder):
    with command_server(folder, *SERVER, "--weight-transfer-config", '{"backend": "nccl"}') as server:
        train(vllm_mode="server", vllm_server_base_url=server.url, vllm_group_port=init_info()["master_port"])
        assert server.post("/weight_info", None)["weight_version"] == "3"


def test_server_mode_with_an_adapter_that_is_sent_as_files(train, folder):
    with command_server(folder, *SERVER, "--enable-lora", "--max-loras=2", "--allow-runtime-lora-updating") as server:
        train(lora_rank=4, learning_rate=4e-3, vllm_mode="server", vllm_server_base_url=server.url)
        assert server.post("/v1/models", None)["data"][-1]["id"] == "trl-policy-v3"
