"""Real ranks against transformers: over gloo on a CPU, and over NCCL with graphs on a GPU."""

from contextlib import closing
from itertools import chain

import pytest
import torch

from tests.checkpoints import Reference, random_tokens
from tests.engines import load, run, score
from tests.ranks.sizes import on_cpu, on_gpu, sizes

# The ranks share one GPU, on which every collective takes milliseconds, so those cases are few. They have mark.gpu.
CASES = [
    *(on_cpu(kind, each) for kind in ("dense", "experts", "recurrent", "4-bit") for each in ("tp2", "pp2", "tp2 dcp2")),
    on_cpu("dense", "tp4 pp2 dcp4"),
    on_cpu("dense", "pp4"),
    on_cpu("experts", "tp2 pp2 dcp2 ep"),
    on_cpu("recurrent", "tp2 pp3 dcp2"),
    on_cpu("4-bit", "tp2 pp2 dcp2"),
    # The families whose layers differ in what they divide.
    on_cpu("Qwen3_5MoeText", "tp2 dcp2 ep"),
    on_cpu("GptOss", "tp2 dcp2"),
    on_cpu("Llama4Text", "tp2 dcp2 ep"),
    on_cpu("Gemma4Text", "tp2 pp2"),
    on_cpu("GraniteMoeHybrid", "tp2"),
    on_gpu("dense", "tp2"),
    on_gpu("dense", "pp4"),
    on_gpu("experts", "tp2 pp2 dcp2 ep"),
    on_gpu("recurrent", "tp2 pp2 dcp2"),
    on_gpu("4-bit", "tp4 dcp2"),
    on_gpu("GptOss", "tp2 dcp2"),
]
RECURRENT_BLOCKS = 20  # beside the room for one state
SMALL = {"max_num_batched_tokens": 40, "max_num_seqs": 6}


@pytest.mark.parametrize(("kind", "divided", "device"), CASES)
def test_a_crowd_with_hits_and_preemption(models, kind, divided, device):
    settings = sizes(divided)
    dcp = settings.get("decode_context_parallel_size", 1)
    folder, reference = models(kind, settings["tensor_parallel_size"] // dcp if dcp > 1 else 2)
    shared, lengths = random_tokens(75), (1, 14, 15, 30, 31, 47)
    crowd = [{"prompt": random_tokens(n, n), "max_tokens": 36, "logprobs": 0} for n in lengths]
    crowd[1] |= {"prompt_logprobs": 0}
    hits = [{"prompt": shared + random_tokens(n, n), "max_tokens": 3, "logprobs": 0} for n in (1, 9, 20)]
    blocks = (RECURRENT_BLOCKS if kind in ("recurrent", "Qwen3_5MoeText") else 12) // dcp
    with closing(load(folder, device=device, num_gpu_blocks_override=blocks, **SMALL, **settings)) as served:
        rounds = crowd, hits[:1], hits[1:]
        outputs = run(served.engine, *rounds)
        preemptions = served.engine.scheduler.table.num_preemptions
        assert served.engine.executor._worker.graphs[False].decode.covers(1) == (device == "cuda")
    assert preemptions and all(each.num_cached for each in outputs[-1])
    for job, output in zip(chain(*rounds), chain(*outputs), strict=True):
        text, entries = job["prompt"] + output.tokens, output.prompt_logprobs + output.logprobs
        assert output.tokens == reference.logprobs(text)[len(job["prompt"]) - 1 : -1].argmax(-1).tolist()
        got = torch.tensor([entry.logprob for entry in entries])
        torch.testing.assert_close(got, reference.score(text)[-len(got) :], atol=2e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("divided", ["tp4 dcp2"])
def test_in_bfloat16_the_error_is_at_most_twice_that_of_transformers(models, divided):
    folder, reference = models("dense")
    with closing(load(folder, device="cuda", dtype="bfloat16", max_num_seqs=4, **sizes(divided))) as served:
        texts, ours = score(served.engine, [random_tokens(n, n) for n in (150, 200, 90)], max_tokens=4)
    exact, theirs = (torch.cat(list(map(each.score, texts))) for each in (reference, Reference(folder, torch.bfloat16)))
    print(errors := [float((each - exact).abs().mean()) for each in (ours, theirs)])
    assert errors[0] <= 2 * errors[1]
