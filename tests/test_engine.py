"""The whole engine, on a CPU and, with graphs, on a GPU."""

import asyncio
import collections
import threading

import pytest
import torch

from bench.checkpoint import write_checkpoint
from bench.shapes import SHAPES
from monoserve.connectors import Connector
from monoserve.core.errors import EngineStopped, StartupError
from monoserve.device.memory import Arena
from monoserve.device.streams import Streams
from monoserve.engine.loops import SyncLoop, load_loop
from monoserve_kernels import launch as launching
from tests.checkpoints import EOS, Reference, random_tokens
from tests.engines import generate, load, run
from tests.loops import DeepLoop
from tests.lora.adapters import make_adapter
from tests.servers import wait_until

PROMPTS = [random_tokens(length, length) for length in (1, 2, 15, 16, 17, 33, 64, 70, 100, 150)]
MIXED = [
    {},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.8, "seed": 2**64 - 1, "top_k": 20, "top_p": 0.8, "min_p": 0.02, "logprobs": 3},
    {"repetition_penalty": 1.4, "frequency_penalty": 0.3, "presence_penalty": 0.5, "prompt_logprobs": 2},
    {"temperature": 1.2, "seed": -5, "logit_bias": {EOS: 4.5}, "ignore_eos": False, "min_tokens": 25},
]
JOBS = [{"prompt": prompt, "max_tokens": 60} | MIXED[i % 5] for i, prompt in enumerate(PROMPTS)]


@pytest.fixture(scope="module")
def alone(tiny):
    """Each job on an idle CPU engine, one step at a time, with no cache."""
    engine = load(tiny, engine_loop="sync", enable_prefix_caching=False).engine
    return [output for [output] in run(engine, *([job] for job in JOBS))]


def assert_same(output, expected):
    assert (output.tokens, output.finish_reason) == (expected.tokens, expected.finish_reason)
    entries = zip(output.prompt_logprobs + output.logprobs, expected.prompt_logprobs + expected.logprobs, strict=True)
    for got, want in entries:
        assert [got.logprob, *got.top_logprobs] == pytest.approx([want.logprob, *want.top_logprobs], abs=1e-4)


@pytest.mark.parametrize("loop", ["overlap", "tests.loops:DeepLoop"])  # tests/combinations has `sync`
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_batched_tokens": 13},
        {"num_gpu_blocks_override": 15, "max_num_batched_tokens": 40},
        {"num_gpu_blocks_override": 15, "enable_prefix_caching": False, "max_num_seqs": 4, "enforce_eager": True},
    ],
    ids=["crowd", "chunks", "preemption", "preemption-uncached-eager"],
)
def test_company_changes_no_output(tiny, reference, alone, device, loop, settings):
    engine = load(tiny, device=device, engine_loop=loop, **{"max_num_batched_tokens": 512} | settings).engine
    cold, warm = run(engine, JOBS, JOBS)
    for output, expected in zip(cold + warm, alone * 2, strict=True):
        assert_same(output, expected)
    assert cold[5].tokens == reference.greedy(PROMPTS[5], 60)
    assert (engine.scheduler.table.num_preemptions > 0) == ("num_gpu_blocks_override" in settings)
    if "num_gpu_blocks_override" not in settings:
        assert [output.num_cached for output in warm] == [0, 0, 0, 0, 16, 32, 48, 64, 0, 144]


def test_old_data_in_the_pool_changes_nothing(tiny, alone, device):
    engine = load(tiny, device=device, block_size=128, max_num_batched_tokens=512).engine
    engine.executor._streams.compute.run(lambda: engine.executor._worker.model.context.kv.pool.fill_(torch.nan))
    for output, expected in zip(run(engine, JOBS)[0], alone, strict=True):
        assert_same(output, expected)


def test_penalties_and_bias_follow_their_definitions(tiny, reference):
    prompt, bias = PROMPTS[4], {5: 1.5, PROMPTS[4][0]: 3.0}
    job = {"prompt": prompt, "max_tokens": 50}
    [[repeated, counted]] = run(
        load(tiny).engine,
        [
            job | {"repetition_penalty": 1.3},
            job | {"frequency_penalty": 0.2, "presence_penalty": -0.6, "logit_bias": bias, "logprobs": 0},
        ],
    )
    assert repeated.tokens == reference.greedy(prompt, 50, repetition_penalty=1.3) != reference.greedy(prompt, 50)
    for i, raw in enumerate(reference.logprobs(prompt + counted.tokens)[len(prompt) - 1 : -1]):
        assert counted.logprobs[i].logprob == pytest.approx(raw[counted.tokens[i]].item(), abs=1e-4)
        for token, value in bias.items():
            raw[token] += value
        for token, uses in collections.Counter(counted.tokens[:i]).items():
            raw[token] -= 0.2 * uses - 0.6
        assert counted.tokens[i] == raw.argmax()


def test_min_tokens_holds_off_every_stop_token(tiny):
    job = {"prompt": [1], "ignore_eos": False, "min_tokens": 4, "stop_token_ids": (9,), "logit_bias": {EOS: 90, 9: 100}}
    [[output]] = run(load(tiny).engine, [job])
    assert not {9, EOS} & set(output.tokens[:4])
    assert (output.tokens[4:], output.finish_reason) == ([9], "stop")


def test_more_changes_in_a_step_than_its_staging_was_made_for(tiny):
    jobs = [
        {"prompt": [1], "max_tokens": 1, "logit_bias": dict.fromkeys(range(EOS), -100) | {i: 100}} for i in range(256)
    ]
    [outputs] = run(load(tiny, max_num_seqs=256).engine, jobs)
    assert [output.tokens for output in outputs] == [[i] for i in range(256)]


def test_more_members_than_are_sampled_at_a_time(tiny, device):
    jobs = [{"prompt": [1 + i % 7], "max_tokens": 2 + (i < 30), "logit_bias": {i % EOS: 100}} for i in range(600)]
    jobs[550] = {"prompt": [1], "max_tokens": 2, "logprobs": 2}
    engine = load(tiny, device=device, max_num_seqs=600, num_gpu_blocks_override=600).engine
    outputs, [single] = run(engine, jobs, [jobs[550]])
    assert_same(outputs[550], single)
    for i in {*range(600)} - {550}:
        assert outputs[i].tokens == [i % EOS] * jobs[i]["max_tokens"]


def test_requests_without_a_seed_follow_the_servers(tiny):
    def texts(seed):
        return [o.tokens for o in run(load(tiny, seed=seed).engine, [{"prompt": [1], "temperature": 1.0}] * 2)[0]]

    first = texts(0)
    assert first[0] != first[1]
    assert texts(0) == first != texts(1)


def test_a_salt_keeps_caches_apart(tiny):
    rounds = [[{"prompt": PROMPTS[7], "cache_salt": salt}] for salt in ("", "a", "b", "a", "")]
    assert [output.num_cached for [output] in run(load(tiny).engine, *rounds)] == [0, 0, 0, 64, 64]


def test_prompt_logprobs_on_the_longest_prompt(tiny, reference, device):
    prompt = random_tokens(1024)
    engine = load(tiny, device=device, max_num_seqs=2, max_num_batched_tokens=1024).engine
    assert len(engine.executor._worker.model.logits) == 64
    [[output]] = run(engine, [{"prompt": prompt, "max_tokens": 0, "prompt_logprobs": 1}])
    assert (output.tokens, output.finish_reason) == ([], "length")
    ours = torch.tensor([entry.logprob for entry in output.prompt_logprobs])
    torch.testing.assert_close(ours, reference.score(prompt), atol=1e-4, rtol=0)


def test_nan_fails_one_request_and_leaves_nothing_in_the_cache(tiny, editable, reference, device):
    prefix, other = PROMPTS[8], PROMPTS[5]
    after_prefix, after_other = reference.greedy(prefix, 16), reference.greedy(other, 16)
    poison = min(set(range(EOS)) - {*prefix, *after_prefix, *other, *after_other})
    model = Reference(tiny).model
    model.get_input_embeddings().weight.data[poison] = torch.nan
    model.save_pretrained(editable, max_shard_size="150KB")
    engine = load(editable, device=device, max_num_batched_tokens=64).engine
    jobs = [{"prompt": [*prefix, poison, *prefix]}, {"prompt": other}, {"prompt": [3], "logit_bias": {poison: 100}}]
    (in_prompt, bystander, in_output), [after] = run(engine, jobs, [{"prompt": prefix}])
    assert (in_prompt.finish_reason, in_output.finish_reason) == ("error", "error")
    assert bystander.tokens == after_other
    assert (after.tokens, after.num_cached) == (after_prefix, 0)


@pytest.mark.parametrize(("policy", "order"), [("priority", [2, 3, 1, 0]), ("fcfs", [0, 1, 2, 3])])
def test_priorities(tiny, policy, order):
    engine, finished = load(tiny, scheduling_policy=policy, max_num_seqs=1).engine, []

    async def one(number, priority):
        await generate(engine, [1], priority)
        finished.append(number)

    async def main():
        tasks = [asyncio.create_task(one(*pair)) for pair in enumerate([5, 0, -1, -1])]
        async with engine.running():
            await asyncio.gather(*tasks)

    asyncio.run(main())
    assert finished == order


@pytest.mark.parametrize(("loop", "message"), [("IdleLoop", "stalled"), ("BrokenLoop", "broken on purpose")])
def test_a_dead_engine_fails_open_and_new_requests(tiny, loop, message):
    engine = load(tiny, engine_loop=f"tests.loops:{loop}", stall_timeout=0.2).engine
    for [error] in run(engine, JOBS[:1], JOBS[:1]):
        assert isinstance(error, EngineStopped)
        assert message in str(error)


@pytest.mark.parametrize("tokens", [13, 100])
def test_every_graphed_size_fits_the_buffers(tiny, tokens):
    """Only a GPU's start-up tries these, and a step's limit may be below the rows of the logits."""
    worker = load(tiny, max_num_batched_tokens=tokens, max_num_seqs=8).engine.executor._worker
    with torch.inference_mode():
        worker._try_sizes()
    assert not worker.model.state.table.num_computed.any()


def test_a_device_fault_stops_the_engine(tiny):
    engine = load(tiny).engine
    engine.executor._worker.graphs[False].decode._function = lambda size: 1 / 0

    async def main():
        async with engine.running():
            await generate(engine, [1])

    with pytest.raises(EngineStopped, match="ZeroDivisionError"):
        asyncio.run(main())


@pytest.mark.parametrize("settings", [{"kv_offload_gb": 1e-9}, {"enable_lora": True, "max_lora_rank": 1}])
def test_a_start_that_fails_late_gives_back_its_threads_and_memory(tiny, tmp_path, monkeypatch, device, settings):
    if settings.get("enable_lora"):  # its rank is too high, which shows only once the model is loaded
        settings = settings | {"lora_modules": [f"a={make_adapter(tmp_path / 'a', tiny)}"]}
    made, released, before = [], set(), set(threading.enumerate())
    make, release = Arena.__init__, Arena.release
    monkeypatch.setattr(Arena, "__init__", lambda self, *args: (made.append(self), make(self, *args))[1])
    monkeypatch.setattr(Arena, "release", lambda self: (released.add(self), release(self)))
    with pytest.raises(StartupError) as kept:
        load(tiny, device=device, **settings)
    wait_until(lambda: all(each.daemon for each in set(threading.enumerate()) - before))  # as tqdm's own is
    assert kept.value and made and released == set(made)


class Unclosable(Connector):
    closings = 0

    def close(self):
        Unclosable.closings += 1
        raise RuntimeError("stuck")


def test_connectors_are_all_closed_whatever_fails(tiny, monkeypatch):
    monkeypatch.setattr(Unclosable, "closings", 0)
    with pytest.raises(StartupError, match="nowhere:Class could not be loaded"):
        load(tiny, connector=[f"{__name__}:Unclosable", "nowhere:Class"])
    assert Unclosable.closings == 1
    model = load(tiny, connector=[f"{__name__}:Unclosable"] * 2)
    model.close()
    assert Unclosable.closings == 3 and {"weights", "kv_cache"} <= set(model.control.waiting_for)


def test_loops_load_by_name(tmp_path, monkeypatch):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(
        "[monoserve.engine_loops]\ndeep = tests.loops:DeepLoop\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert isinstance(load_loop("deep"), DeepLoop)
    assert isinstance(load_loop("sync"), SyncLoop)
    for name, message in [
        ("fast", "overlap, sync, deep"),
        ("nowhere:Loop", "PYTHONPATH"),
        ("builtins:dict", "def run"),
    ]:
        with pytest.raises(StartupError, match=message):
            load_loop(name)


def test_events_order_the_three_streams(device):
    streams, gate = Streams.on(torch.device(device)), threading.Event()
    x = torch.ones(1, device=device)

    def slowly_double():
        torch.cuda._sleep(200_000_000) if device == "cuda" else gate.wait()
        x.mul_(2)

    async def main():
        doubled = streams.compute.run(slowly_double)
        added = streams.transfer.run(lambda: x.add_(1), after=doubled)
        done = streams.copy.run(lambda: x.mul_(10), after=added)
        asyncio.get_running_loop().call_later(0.05, gate.set)  # reached only if waiting leaves the loop free
        await done.wait()

    assert x.item() == 1
    asyncio.run(main())
    assert x.item() == 30


@pytest.mark.gpu
def test_a_step_replays_its_graphs_and_neither_syncs_nor_compiles(tiny, alone, monkeypatch):
    import triton

    engine, counts = load(tiny, device="cuda", max_num_batched_tokens=100).engine, collections.Counter()
    launch, replay = engine.executor.launch, torch.cuda.CUDAGraph.replay

    def strict_launch(plan, *args, **kwargs):
        counts["graphs"] += 2 + bool(plan.num_scored)  # the forward pass, the sampler, and the prompts' logprobs
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(plan, *args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(engine.executor, "launch", strict_launch)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (counts.update(["replays"]), replay(graph)))
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **_: counts.update(["compiles"]))
    for output, expected in zip(run(engine, JOBS)[0], alone, strict=True):
        assert_same(output, expected)
    assert (counts["replays"], counts["compiles"]) == (counts["graphs"], 0)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [True, False])
def test_pdl_changes_no_bit_and_nothing_compiles_late(tmp_path, monkeypatch, graphs):
    """A kernel that read its inputs before they were whole would show here, since the steps are the same."""
    import triton

    write_checkpoint(tmp_path, SHAPES["qwen3-0.6b"] | {"num_hidden_layers": 4}, weights=False)
    job = {"max_tokens": 40, "logprobs": 2, "temperature": 1.0, "top_k": 50, "seed": 3}
    rounds = [
        [job | {"prompt": random_tokens(30 + 211 * i % 700, i), "max_tokens": 60 - i % 50} for i in range(size)]
        for size in (1, 2, 7, 150)
    ]
    rounds.append([job | {"prompt": random_tokens(length), "prompt_logprobs": 1} for length in (2, 7, 21, 45, 600)])
    settings = {"load_format": "dummy", "enforce_eager": not graphs, "enable_prefix_caching": False}
    settings |= {"block_size": 64, "num_gpu_blocks_override": 2000, "max_num_seqs": 200, "max_num_batched_tokens": 1000}
    outputs, compiled = [], []
    for has_pdl in (launching.has_pdl, lambda: False):
        monkeypatch.setattr(launching, "has_pdl", has_pdl)
        model = load(tmp_path, device="cuda", dtype="bfloat16", **settings)
        with monkeypatch.context() as patch:
            patch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **about: compiled.append(about["repr"]))
            outputs.append(run(model.engine, *rounds))
        model.close()
    assert outputs[0] == outputs[1]
    assert all(output.tokens for outputs_of_round in outputs[0] for output in outputs_of_round)
    assert not compiled


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [{}, {"speculative_config": {"method": "ngram", "adaptive": False}}], ids=bool)
def test_graphs_that_are_captured_late_change_no_bit(tiny, drafts):
    settings = {"device": "cuda", "dtype": "bfloat16", "load_format": "dummy"} | drafts
    early, late = (load(tiny, owns_process=each, **settings).engine for each in (False, True))
    jobs = [{"prompt": random_tokens(9 + 40 * i, i), "logprobs": 2, "prompt_logprobs": i % 2 or None} for i in range(6)]

    async def main():
        async with late.running():
            outputs = await asyncio.gather(*(generate(late, **job, max_tokens=20) for job in jobs))
            assert late.executor.lacks_graphs and not early.executor.lacks_graphs
            async with asyncio.timeout(60):
                while late.executor.lacks_graphs:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            return outputs

    assert [asyncio.run(main())] == run(early, [job | {"max_tokens": 20} for job in jobs])


@pytest.mark.gpu
def test_a_step_above_the_largest_graph(tiny, reference):
    prompts = [random_tokens(1000, seed) for seed in range(10)]
    engine = load(tiny, device="cuda", max_num_batched_tokens=16384, num_gpu_blocks_override=700).engine
    [outputs] = run(engine, [{"prompt": prompt, "max_tokens": 4} for prompt in prompts])
    assert [output.tokens for output in outputs] == [reference.greedy(prompt, 4) for prompt in prompts]
