"""The real `speculators` package generates its training data from a server started with vLLM's flags."""

import json
import os

import pytest

from tests.checkpoints import random_tokens
from tests.connectors.states import assert_file
from tests.interop.clients import run
from tests.servers import command_server

pytestmark = pytest.mark.interop

LAYERS = [0, 1, 2]
MAKE_DATASET = """
import json, sys
from datasets import Dataset

Dataset.from_dict({"input_ids": json.load(sys.stdin)}).with_format("torch").save_to_disk(sys.argv[1])
"""
ASK_FOR_A_CHAT = """
import json, sys
import openai
from speculators.data_generation.render_client import render_conversation
from speculators.data_generation.vllm_client import generate_hidden_states

messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello to you"}]
tokens = render_conversation(sys.argv[1], messages, add_generation_prompt=False)
client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="none")
path, _ = generate_hidden_states(client, "m", {"input_ids": tokens, "messages": messages})
print(json.dumps([path, tokens]))
"""


@pytest.fixture
def server(tiny, tmp_path):
    draft = {"hf_config": {"eagle_aux_hidden_state_layer_ids": LAYERS}}
    speculative = {"method": "extract_hidden_states", "num_speculative_tokens": 1, "draft_model_config": draft}
    transfer = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
    transfer["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path / "shared")}
    flags = ["--speculative-config", json.dumps(speculative), "--kv-transfer-config", json.dumps(transfer)]
    with command_server(tiny, "--device=cpu", "--served-model-name=m", *flags) as server:
        yield server


def test_its_command_takes_and_validates_every_file(server, reference, tmp_path):
    prompts = [random_tokens(length, seed=length % 3) for length in range(1, 1000, 37)]
    run("python", "-c", MAKE_DATASET, tmp_path / "data", given=json.dumps(prompts))
    flags = ["--endpoint", f"{server.url}/v1", "--preprocessed-data", tmp_path / "data", "--output", tmp_path / "out"]
    run("speculators", "generate-offline-data", *flags, "--validate-outputs", "--fail-on-error", "--max-retries=0")
    for index, prompt in enumerate(prompts):
        assert_file(tmp_path / f"out/hs_{index}.safetensors", reference, prompt, LAYERS)
    assert not os.listdir(tmp_path / "shared")


def test_its_clients_render_a_chat_and_get_its_states(server, reference):
    path, tokens = json.loads(run("python", "-c", ASK_FOR_A_CHAT, server.url).splitlines()[-1])
    assert_file(path, reference, tokens, LAYERS)
