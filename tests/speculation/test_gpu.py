"""What only a GPU shows: graphs, syncs, and kernels that overlap."""

import collections
import json

import pytest
import torch

from bench.checkpoint import write_checkpoint, write_head_config
from bench.shapes import SHAPES
from monoserve_kernels import launch as launching
from tests.checkpoints import make_checkpoint, random_tokens
from tests.engines import load, run
from tests.speculation.drafts import make_head, record_drafts
from tests.speculation.steps import make_drafter
from tests.test_models import check_half_precision

pytestmark = pytest.mark.gpu

METHODS = ["ngram", "draft_model", "eagle3"]
JOBS = [
    {"prompt": random_tokens(1 + 37 * i, i), "max_tokens": 30 + 3 * i, "seed": i, "logit_bias": {5: 6, 6: 6}} | params
    for i, params in enumerate([{}, {"temperature": 2, "top_k": 40}, {"frequency_penalty": 0.3, "logprobs": 2}] * 4)
]


@pytest.mark.parametrize("method", METHODS)
def test_drafting_and_verifying_are_graphs_that_neither_sync_nor_compile(tiny, tmp_path, monkeypatch, method):
    import triton

    config, counts = make_drafter(method, tiny, tmp_path / "drafter") | {"adaptive": False}, collections.Counter()
    on_cpu, engine = (
        load(tiny, device=device, max_num_seqs=8, max_num_batched_tokens=100, speculative_config=config).engine
        for device in ("cpu", "cuda")
    )
    [expected], launch, run_kernel = run(on_cpu, JOBS), engine.executor.launch, triton.JITFunction.run

    def strict_launch(*args, **kwargs):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(*args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def counted(kernel, *args, **kwargs):
        counts[kernel.__name__] += 1
        return run_kernel(kernel, *args, **kwargs)

    monkeypatch.setattr(engine.executor, "launch", strict_launch)
    monkeypatch.setattr(triton.JITFunction, "run", counted)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **_: counts.update(["compiles"]))
    assert [output.tokens for output in run(engine, JOBS)[0]] == [output.tokens for output in expected]
    assert set(counts) == {"_scatter"}
    tally = engine.scheduler.speculation.tally
    assert tally == on_cpu.scheduler.speculation.tally and 0 < sum(tally.accepted) < sum(tally.drafted)


@pytest.mark.parametrize(
    "layers", [{}, {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 60}]
)
def test_a_heads_logits_are_those_of_the_cpu(tiny, tmp_path, layers):
    head = make_head(tiny, tmp_path, layers=layers, eagle_aux_hidden_state_layer_ids=[0, 1, 2], norm_output=True)
    config, seen = {"model": str(head), "adaptive": False}, []
    for device in ("cpu", "cuda"):
        engine = load(tiny, device=device, max_num_seqs=8, enforce_eager=True, speculative_config=config).engine
        with record_drafts(engine) as drafts:
            run(engine, JOBS[:3])
        seen.append(torch.stack([logits for _, logits, _ in drafts]))
    torch.testing.assert_close(*seen, atol=1e-3, rtol=1e-3)


def test_verified_tokens_are_as_exact_as_transformers_in_bfloat16(tmp_path):
    sizes = {"hidden_size": 512, "num_attention_heads": 8, "head_dim": 128, "intermediate_size": 1024}
    folder = make_checkpoint(tmp_path, "Qwen3", torch.bfloat16, **sizes)
    prompts, config = [random_tokens(100 + 31 * i, i) for i in range(20)], {"model": str(folder), "adaptive": False}
    limits = {"max_num_seqs": 32, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 1024}
    check_half_precision(folder, "bfloat16", "cuda", prompts, speculative_config=config, **limits)


@pytest.mark.parametrize(
    ("method", "fp8"), [*((method, False) for method in METHODS), ("draft_model", True), ("eagle3", True)]
)
def test_pdl_changes_no_bit_and_no_draft(tmp_path, monkeypatch, method, fp8):
    """A kernel that read its inputs before they were whole would show here, since the steps are the same."""
    shape, target, drafter = (
        SHAPES["qwen3-0.6b"] | {"num_attention_heads": 32},
        tmp_path / "target",
        tmp_path / "drafter",
    )
    write_checkpoint(target, shape | {"num_hidden_layers": 8}, weights=False)
    if method == "eagle3":
        write_head_config(drafter, json.loads((target / "config.json").read_text()))
    else:
        write_checkpoint(drafter, shape | {"num_hidden_layers": 2}, weights=False)
    config = {"method": method, "adaptive": False} | ({} if method == "ngram" else {"model": str(drafter)})
    job = {"logprobs": 2, "temperature": 1.0, "seed": 3, "logit_bias": {5: 12, 6: 12}}
    rounds = [
        [job | {"prompt": random_tokens(30 + 211 * i % 700, i), "max_tokens": 60 - i % 50} for i in range(size)]
        for size in (1, 2, 7, 100)
    ]
    settings = {"load_format": "dummy", "enable_prefix_caching": False, "speculative_config": config}
    settings |= {"block_size": 64, "num_gpu_blocks_override": 1000, "max_num_seqs": 100, "max_num_batched_tokens": 512}
    if fp8:
        settings |= {"quantization": "fp8", "kv_cache_dtype": "fp8"}
        config |= {"quantization": "fp8"} if method == "draft_model" else {}
    results = []
    for has_pdl in (launching.has_pdl, lambda: False):
        monkeypatch.setattr(launching, "has_pdl", has_pdl)
        model = load(target, device="cuda", dtype="bfloat16", **settings)
        results.append((run(model.engine, *rounds), model.engine.scheduler.speculation.tally))
        model.close()
    assert results[0] == results[1]
    assert 0 < sum(results[0][1].accepted) < sum(results[0][1].drafted)
