"""EAGLE-3 heads from the real `speculators` package: the example's trained one, and random ones of every variant."""

import re
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from tests import engines
from tests.checkpoints import SMOLLM, VOCAB, Reference, random_tokens
from tests.interop.clients import run
from tests.speculation.drafts import record_drafts

pytestmark = pytest.mark.interop

EXAMPLE = Path(__file__).parents[2] / "examples/eagle3.py"
DEPTHS = 4
TOLERANCE = 2e-4
VARIANTS = {
    "llama": {},
    "qwen3": {"kind": "qwen3"},
    "norm_before_residual": {"norm_before_residual": True},
    "norm_before_fc": {"norm_before_fc": True},
    "fc_norm": {"fc_norm": True},
    "norm_output": {"norm_output": True},
    "two_llama_layers": {"layers": 2},
    "two_qwen3_layers": {"kind": "qwen3", "layers": 2, "norm_before_residual": True, "norm_output": True},
    "full_vocabulary": {"draft_vocab_size": VOCAB},
    "without_the_last_layer": {"target_layer_ids": [0, 1]},  # the others read it, as id 2
    "no_embeddings": {"embeddings": "absent"},
    "own_embeddings": {"embeddings": "own"},
    "fewer_kv_heads": {"sizes": {"num_key_value_heads": 1}},
    "more_kv_heads": {"sizes": {"num_key_value_heads": 4}},
    "wider_heads": {"sizes": {"head_dim": 32}},
    "biases": {"sizes": {"attention_bias": True}},
    "own_rope": {"sizes": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}},
    "defaults_of_its_train_command": {
        "window": 2048,
        "norm_before_residual": True,
        "norm_before_fc": True,
        "norm_output": True,
        "stored": torch.bfloat16,
    },
}


def continue_greedily(reference, prompts, count):
    texts = [{"prompt": prompt, "tokens": prompt + reference.greedy(prompt, count)} for prompt in prompts]
    return [text | {"states": reference.hidden_states(text["tokens"])} for text in texts]


def ask_speculators(scratch, target, heads, texts):
    """`heads` has the variant to make in each folder, or None for a head that is there."""
    heads = {str(folder): variant for folder, variant in heads.items()}
    torch.save({"target": str(target), "heads": heads, "texts": texts, "depths": DEPTHS}, scratch / "job.pt")
    run("python", Path(__file__).with_name("eagle3_heads.py"), scratch / "job.pt")


def assert_same_drafts(target, head, texts):
    """Returns the drafts that it compared."""
    config = {"method": "eagle3", "model": str(head), "num_speculative_tokens": DEPTHS, "adaptive": False}
    engine = engines.load(target, speculative_config=config, max_num_batched_tokens=32).engine
    jobs = [{"prompt": text["prompt"], "max_tokens": len(text["tokens"]) - len(text["prompt"])} for text in texts]
    with record_drafts(engine) as drafts:
        first, again = engines.run(engine, jobs, jobs)
    assert any(output.num_cached for output in again)
    for text, output in zip(texts * 2, first + again, strict=True):
        assert text["prompt"] + output.tokens == text["tokens"]

    expected, worst = torch.load(head / "drafts.pt"), 0
    for tokens, logits, depth in drafts:
        theirs = expected[tuple(tokens), depth]
        torch.testing.assert_close(logits, theirs, rtol=0, atol=TOLERANCE)
        worst = max(worst, (logits - theirs)[theirs.isfinite()].abs().max())
    print(f"worst difference: {worst:.1e} in {len(drafts)} drafts")
    assert {depth for *_, depth in drafts} == set(range(DEPTHS))
    return drafts


@pytest.fixture(scope="module")
def random_heads(tiny, reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    texts = continue_greedily(reference, [random_tokens(length, seed=length) for length in (1, 13, 45)], 12)
    ask_speculators(folder, tiny, {folder / name: variant for name, variant in VARIANTS.items()}, texts)
    return folder, texts


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_random_head_drafts_as_in_speculators(tiny, random_heads, variant):
    folder, texts = random_heads
    assert_same_drafts(tiny, folder / variant, texts)


@pytest.fixture(scope="module")
def smollm():
    return snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="module")
def example(smollm, tmp_path_factory):
    """The head's folder, and what the example printed."""
    head = tmp_path_factory.mktemp("example") / "head"
    flags = ["--model", smollm, "--monoserve", Path(sys.executable).with_name("monoserve")]
    flags += ["--prompts=96", "--max-tokens=48", "--held-out=12", "--epochs=4"]
    # Threads that spin while they wait make it many times slower when another job has one of the cores.
    return head, run("python", EXAMPLE, head, *flags, OMP_WAIT_POLICY="PASSIVE")


def test_the_example_trains_a_head_that_beats_chance(example):
    _, printed = example
    print(printed)

    def percentages(row):
        [line] = (line for line in printed.splitlines() if line.startswith(row))
        return [float(number) for number in re.findall(r"([\d.]+)%", line)]

    head, chance = percentages("EAGLE-3 head"), percentages("commonest token")
    assert head[0] > 3 * chance[0] > 0
    assert head[0] > head[1] > head[2] > chance[2]
    assert "12 of 12 answers are the same" in printed


def test_the_trained_head_drafts_as_in_speculators(smollm, example, tmp_path):
    (head, _), tokenizer = example, AutoTokenizer.from_pretrained(smollm)
    questions = ["Give me three facts about owls.", "Write an email to a friend about rivers."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    texts = continue_greedily(Reference(smollm), prompts, 24)
    ask_speculators(tmp_path, smollm, {head: None}, texts)
    drafts = assert_same_drafts(smollm, head, texts)
    # Random heads are almost never right, so this one must show what is drafted after accepted tokens.
    tokens = texts[0]["tokens"]
    right = [(len(before), depth) for before, _, depth in drafts if before == tokens[: len(before)]]
    assert any(depth >= 2 and (length + 1, 0) in right for length, depth in right)
