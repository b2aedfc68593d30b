"""lm-eval scores a real model through the server as it does through transformers, in fp32."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.checkpoints import SMOLLM
from tests.interop.clients import run
from tests.servers import command_server

pytestmark = pytest.mark.interop

TASKS = Path(__file__).with_name("tasks")
TOLERANCE = 2e-4  # nats, on sums over up to 90 tokens


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For the server and for transformers: by task, the answer to each of its requests."""
    folder = snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])

    def evaluate(backend, arguments):
        out = tmp_path_factory.mktemp(backend)
        flags = ["--model", backend, "--model_args", arguments, "--device=cpu", "--batch_size=4"]
        flags += ["--include_path=.", "--tasks=choose,read,write", "--log_samples", "--output_path", out]
        run("lm-eval", "run", *flags, cwd=TASKS, HF_DATASETS_CACHE=str(out / "cache"))
        return {path.name.split("_")[1]: answers(path) for path in out.glob("*/samples_*.jsonl")}

    with command_server(folder, "--device=cpu", "--dtype=float32", "--max-model-len=2048") as server:
        ours = evaluate("local-completions", f"model={folder},base_url={server.url}/v1/completions,num_concurrent=2")
    return ours, evaluate("hf", f"pretrained={folder},dtype=float32")


def answers(path):
    samples = sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda sample: sample["doc_id"])
    return [answer for sample in samples for [answer] in sample["resps"]]


def assert_close(ours, theirs, count):
    differences = [abs(float(a) - float(b)) for a, b in zip(ours, theirs, strict=True)]
    print(f"worst difference: {max(differences):.1e}")
    assert len(differences) == count and all(difference < TOLERANCE for difference in differences)


def test_choices_have_the_same_log_likelihoods(results):
    (ours, are_greedy), (theirs, should_be) = (zip(*result["choose"], strict=True) for result in results)
    assert_close(ours, theirs, 18)
    assert are_greedy == should_be and len(set(are_greedy)) == 2


def test_whole_texts_have_the_same_log_likelihoods(results):
    assert_close(*(result["read"] for result in results), 6)


def test_generated_answers_are_the_same(results):
    ours, theirs = (result["write"] for result in results)
    assert ours == theirs and len(ours) == 6 and "Paris" in ours[0]
