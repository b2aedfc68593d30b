"""What /metrics and the log say after traffic whose every token is known."""

import asyncio
import http.client
import json
import logging
import math
import os
import re
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
from prometheus_client import ProcessCollector
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache

from monoserve.core.speculation import DraftTally
from monoserve.device.peaks import peak_rates
from monoserve.engine import meter
from monoserve.observe.metrics import Histogram, Load, Metrics, Totals, log_line, process_metrics
from tests.checkpoints import EOS, Reference, make_checkpoint, random_tokens
from tests.servers import thread_server, wait_until

PROMPT = random_tokens(40)  # two full blocks, and half of a third


@pytest.fixture
def server(tiny):
    with thread_server(tiny) as server:
        yield server


def body(prompt=PROMPT, max_tokens=8, **fields):
    return {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True} | fields


def complete(server, *arguments, **fields):
    return server.post("/v1/completions", body(*arguments, **fields))


def send(server, *arguments, **fields):
    """Does not wait for the reply."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", json.dumps(body(*arguments, **fields)))
    return closing(connection)


def choices(connection):
    return json.load(connection.getresponse())["choices"]


def expect(server, **wanted):
    """A dict stands for the values of a metric's own label. Returns all the metrics."""
    found, flat = server.metrics(), {}
    for name, value in wanted.items():
        flat |= {f"{name} {key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    assert {name: found[name] for name in flat} == flat
    return found


def ended(**counts):
    return {"stop": 0, "length": 0, "abort": 0, "error": 0} | counts


def reach(server, name, value):
    wait_until(lambda: server.metrics()[name] == value)


def families(server):
    with server.open("/metrics") as response:
        found = text_string_to_metric_families(response.read().decode())
    return {family.name.removeprefix("vllm:"): family for family in found if family.name.startswith("vllm:")}


class Ration:
    """Lets an engine plan only as many steps as are `left`. It stays busy meanwhile, so no test races a request."""

    def __init__(self, server, steps):
        self.left = steps
        self._plan, server.model.engine.plan = server.model.engine.plan, self._rationed

    def lift(self):
        self.left = math.inf

    def _rationed(self):
        if self.left and (plan := self._plan()):
            self.left -= 1
            return plan
        return None


def test_tokens_and_prefix_hits(server):
    complete(server)
    usage = complete(server, [*PROMPT, 1, 2, 3], 5, stream=True, stream_options={"include_usage": True})[-1]["usage"]
    assert usage["prompt_tokens_details"] == {"cached_tokens": 32}
    expect(
        server,
        prompt_tokens_total=83,
        prompt_tokens_cached_total=32,
        prompt_tokens_by_source_total={"local_compute": 51, "local_cache_hit": 32},
        prefix_cache_queries_total=83,
        prefix_cache_hits_total=32,
        generation_tokens_total=13,
        request_success_total=ended(length=2),
        request_prompt_tokens_sum=83,
        request_prompt_tokens_bucket={"20.0": 0, "50.0": 2},
        request_prefill_kv_computed_tokens_sum=51,
        request_prefill_kv_computed_tokens_bucket={"10.0": 0, "20.0": 1, "50.0": 2},
        request_generation_tokens_sum=13,
        request_generation_tokens_bucket={"2.0": 0, "5.0": 1, "10.0": 2},
        iteration_tokens_count=13,
        iteration_tokens_sum=51 + 11,  # a request's last token is never computed on
        iteration_tokens_bucket={"1.0": 11, "8.0": 11, "16.0": 12, "64.0": 13},
        num_requests_running=0,
        kv_cache_usage_perc=0,
    )


def test_nothing_is_looked_up_without_a_prefix_cache(tiny):
    with thread_server(tiny, enable_prefix_caching=False) as server:
        complete(server)
        complete(server)
        expect(server, prompt_tokens_total=80, prompt_tokens_cached_total=0, prefix_cache_queries_total=0)


def test_a_refused_request_counts_nowhere(server):
    before = families(server)
    assert server.refusal("/v1/completions", body(max_tokens=5000))[0] == 400
    assert families(server) == before


def test_a_prompt_that_is_only_scored(server):
    complete(server, max_tokens=0, echo=True, logprobs=1)
    expect(
        server,
        prompt_tokens_total=40,
        generation_tokens_total=0,
        inter_token_latency_seconds_count=0,
        request_time_per_output_token_seconds_count=0,
        request_success_total=ended(length=1),
    )


def test_each_choice_is_a_request(server):
    complete(server, [PROMPT, random_tokens(20, seed=1)], 4, n=3, temperature=1)
    expect(
        server,
        request_success_total=ended(length=6),
        prompt_tokens_total=3 * (40 + 20),
        prompt_tokens_cached_total=2 * (32 + 16),  # the first choice computes the prompt for the others
        generation_tokens_total=24,
        time_to_first_token_seconds_count=6,
        inter_token_latency_seconds_count=18,
        request_params_n_count=2,
        request_params_n_sum=6,
        request_max_num_generation_tokens_count=2,
        request_max_num_generation_tokens_sum=8,
    )


def test_the_longest_choice(server):
    sampling = {"n": 4, "temperature": 1, "seed": 1, "stop_token_ids": list(range(100))}
    reply = complete(server, max_tokens=50, return_token_ids=True, **sampling)
    lengths = [len(choice["token_ids"]) for choice in reply["choices"]]
    assert min(lengths) < max(lengths)
    expect(server, request_max_num_generation_tokens_sum=max(lengths), request_generation_tokens_sum=sum(lengths))


def test_the_times_add_up(tiny):
    with thread_server(tiny, max_num_batched_tokens=16, max_num_seqs=4) as server:  # so that they start in turn
        complete(server, [random_tokens(20, seed) for seed in range(3)], 9)
        found = expect(
            server,
            time_to_first_token_seconds_count=3,
            inter_token_latency_seconds_count=3 * (9 - 1),
            request_time_per_output_token_seconds_count=3,
            e2e_request_latency_seconds_count=3,
            **{f"request_{part}_time_seconds_count": 3 for part in ("queue", "prefill", "decode", "inference")},
        )
    queue, prefill, decode, inference = (
        found[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode", "inference")
    )
    assert min(queue, prefill, decode) > 0
    assert found["time_to_first_token_seconds_sum"] == pytest.approx(queue + prefill)
    assert found["inter_token_latency_seconds_sum"] == pytest.approx(decode)
    assert found["request_time_per_output_token_seconds_sum"] == pytest.approx(decode / 8)
    assert inference == pytest.approx(prefill + decode)
    assert found["e2e_request_latency_seconds_sum"] >= queue + inference


@pytest.mark.parametrize("stop", [{"stop_token_ids": [300]}, {"ignore_eos": False}])
def test_a_stop_token(server, stop):
    token = stop.get("stop_token_ids", [EOS])[0]
    complete(server, max_tokens=100, min_tokens=3, logit_bias={token: 100}, **stop)
    expect(server, request_success_total=ended(stop=1), generation_tokens_total=4, request_params_max_tokens_sum=100)


def test_a_stop_string(server):
    Ration(server, 3)  # or the engine might make another token before the text is read
    reply = complete(server, max_tokens=100, logit_bias={0x12C: 100}, stop=" 12c" * 3)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 3)
    expect(server, request_success_total=ended(stop=1), generation_tokens_total=3, request_generation_tokens_sum=3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("repeats", "reason"), [(3, "stop"), (4, "length")])
def test_a_request_with_a_stop_string_at_max_tokens_counts_as_its_reply_says(server, stream, repeats, reason):
    reply = complete(server, max_tokens=3, logit_bias={0x12C: 100}, stop=" 12c" * repeats, stream=stream)
    assert (reply[-1] if stream else reply)["choices"][0]["finish_reason"] == reason
    expect(server, request_success_total=ended(**{reason: 1}), e2e_request_latency_seconds_count=1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_is_an_abort(server, stream):
    Ration(server, 3)
    with send(server, stream=stream):
        reach(server, "generation_tokens_total", 3)
    reach(server, "num_requests_running", 0)
    expect(
        server,
        request_success_total=ended(abort=1),
        request_generation_tokens_sum=3,
        inter_token_latency_seconds_count=2,
        e2e_request_latency_seconds_count=1,
        kv_cache_usage_perc=0,
    )


def test_an_operator_aborts_one_that_runs_and_one_that_waits(server):
    Ration(server, 3)
    with send(server) as running:
        reach(server, "generation_tokens_total", 3)
        with send(server, [1, 2]) as waiting:
            reach(server, "num_requests_waiting", 1)
            server.post("/abort_requests", {})
            assert [choices(each)[0]["finish_reason"] for each in (running, waiting)] == ["abort", "abort"]
    expect(
        server,
        request_success_total=ended(abort=2),
        e2e_request_latency_seconds_count=2,
        request_prompt_tokens_sum=42,
        prompt_tokens_total=40,
        request_queue_time_seconds_count=1,
        time_to_first_token_seconds_count=1,
        request_decode_time_seconds_count=1,
        num_requests_running=0,
        num_requests_waiting=0,
    )


def test_a_request_that_the_engine_fails_is_an_error(server):
    Ration(server, 3)
    with send(server) as connection:
        reach(server, "generation_tokens_total", 3)
        server.model.engine.plan = lambda: 1 / 0
        assert connection.getresponse().status == 503
    expect(server, request_success_total=ended(error=1))


def test_a_preempted_request_counts_its_tokens_once(tiny):
    # Each needs three of the four blocks in the end, so the second gives way, once.
    with thread_server(tiny, num_gpu_blocks_override=4) as server:
        complete(server, [random_tokens(10, seed) for seed in range(2)], 36)
        expect(
            server,
            num_preemptions_total=1,
            request_num_preemptions_sum=1,
            request_num_preemptions_count=2,
            prompt_tokens_total=20,
            prefix_cache_queries_total=20,
            prefix_cache_hits_total=0,
            generation_tokens_total=72,
            request_queue_time_seconds_count=2,
            time_to_first_token_seconds_count=2,
            inter_token_latency_seconds_count=70,
        )


AWAKE = {"awake": 1, "weights_offloaded": 0, "discard_all": 0}


@pytest.mark.parametrize(
    ("halt", "keeps_kv", "state"),
    [
        ("/pause?clear_cache=false", True, "awake"),
        ("/pause", False, "awake"),
        ("/sleep?level=0", True, None),
        ("/sleep?level=1", False, "weights_offloaded"),
        ("/sleep?level=2", False, "discard_all"),
    ],
)
def test_the_gauges_while_halted(tiny, halt, keeps_kv, state):
    sleeps = halt.startswith("/sleep")
    with thread_server(tiny, max_num_seqs=2, num_gpu_blocks_override=64) as server:
        ration = Ration(server, 3)
        with send(server, [random_tokens(40, seed) for seed in range(3)]) as connection:
            reach(server, "generation_tokens_total", 6)
            expect(
                server,
                num_requests_running=2,
                num_requests_waiting=1,
                num_requests_waiting_by_reason={"capacity": 1, "deferred": 0},
                kv_cache_usage_perc=6 / 64,
                gpu_cache_usage_perc=6 / 64,
                engine_sleep_state=AWAKE,
            )
            server.post(halt)
            ration.lift()
            running = 2 * keeps_kv
            expect(
                server,
                num_requests_running=running,
                num_requests_waiting=3 - running,
                num_requests_waiting_by_reason={"capacity": 0, "deferred": 3 - running},
                kv_cache_usage_perc=3 * running / 64,
                engine_sleep_state={name: name == state for name in AWAKE},
                sleep_mode_operation_duration_seconds_count={"sleep": sleeps, "wake": 0},
            )
            server.post("/wake_up" if sleeps else "/resume")
            assert len(choices(connection)) == 3
        expect(
            server,
            num_requests_running=0,
            num_requests_waiting=0,
            kv_cache_usage_perc=0,
            engine_sleep_state=AWAKE,
            sleep_mode_operation_duration_seconds_count={"sleep": sleeps, "wake": sleeps},
            prompt_tokens_total=120,
            generation_tokens_total=24,
            num_preemptions_total=0,
            request_num_preemptions_sum=2 - running,
        )


def test_a_server_that_is_half_awake_still_defers(server):
    server.post("/sleep?level=1")
    with send(server) as connection:
        reach(server, "num_requests_waiting", 1)
        server.post("/wake_up?tags=weights")
        expect(server, engine_sleep_state={"awake": 0}, num_requests_waiting_by_reason={"capacity": 0, "deferred": 1})
        server.post("/wake_up?tags=kv_cache")
        assert choices(connection)[0]["finish_reason"] == "length"
    expect(server, engine_sleep_state=AWAKE)


def test_labels_and_that_no_key_is_needed(tiny):
    name = 'a "quoted" \\ name'
    settings = {"block_size": 32, "num_gpu_blocks_override": 40, "gpu_memory_utilization": 0.5}
    with thread_server(tiny, served_model_name=[name, "other"], api_key=["secret"], **settings) as server:
        assert server.refusal("/v1/completions", body())[0] == 401
        found = families(server)
    [info] = found.pop("cache_config_info").samples
    assert info.value == 1
    assert info.labels == {
        "engine": "0",
        "block_size": "32",
        "num_gpu_blocks": "40",
        "cache_dtype": "auto",
        "enable_prefix_caching": "True",
        "gpu_memory_utilization": "0.5",
    }
    assert found.pop("sleep_mode_operation_duration_seconds").samples[-1].labels == {"operation": "wake"}
    assert [(sample.labels, sample.value) for sample in found.pop("admission_rejections").samples] == [
        ({"model_name": name, "reason": reason}, 0) for reason in ("max_num_queued_reqs", "request_memory_bytes")
    ]
    labels = [sample.labels for family in found.values() for sample in family.samples]
    assert {(each["model_name"], each["engine"]) for each in labels} == {(name, "0")}


GAPS = ".001 .0025 .005 .0075 .01 .025 .05 .075 .1 .15 .2 .3 .4 .5 .75 1 2.5 5"
EDGES = {
    "time_to_first_token_seconds": ".001 .005 .01 .02 .04 .06 .08 .1 .25 .5 .75 1 2.5 5 7.5 10 20 40 80 160 640 2560",
    "inter_token_latency_seconds|request_time_per_output_token_seconds": f"{GAPS} 7.5 10 20 40 80",
    "e2e_request_latency_seconds|request_(queue|inference|prefill|decode)_time_seconds": (
        ".3 .5 .8 1 1.5 2 2.5 5 10 15 20 30 40 50 60 120 240 480 960 1920 7680"
    ),
    "request_(prompt|generation|max_num_generation|params_max|prefill_kv_computed)_tokens": (
        "1 2 5 10 20 50 100 200 500 1000"
    ),
    "iteration_tokens": "1 8 16 32 64 128 256 512 1024 2048 4096 8192 16384",
    "request_params_n": "1 2 5 10 20",
    "request_num_preemptions": "1 2 3 4 5 10 20",
    "sleep_mode_operation_duration_seconds": ".01 .1 1 10 30 60 120 300 600",
    "event_loop_lag_seconds": GAPS,
    "nixl_(post|xfer)_time_seconds": ".0005 .001 .0025 .005 .01 .025 .05 .075 .1 .2 .3 .5 .75 1 5",
    "nixl_bytes_transferred": " ".join(str(2048 * 4**power) for power in range(12)),
    "nixl_num_descriptors": "1 10 20 30 50 75 100 200 400 1000 2000 4000 10000 20000 50000",
}


def test_bucket_edges(server):
    """Histograms of vLLM's and of ours can be summed only where `le` is the same text."""
    histograms = {name: family for name, family in families(server).items() if family.type == "histogram"}
    assert len(histograms) == 22
    for name, family in histograms.items():
        [edges] = [edges for pattern, edges in EDGES.items() if re.fullmatch(pattern, name)]
        found = dict.fromkeys(sample.labels["le"] for sample in family.samples if "le" in sample.labels)
        assert list(found) == [*(str(float(edge)) for edge in edges.split()), "+Inf"], name


def test_the_manual_lists_every_metric(tiny):
    manual = (Path(__file__).parent.parent / "docs/metrics.md").read_text()
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", manual, re.MULTILINE)))
    with thread_server(tiny, spec_method="ngram") as server:
        served = [name + "_total" * (family.type == "counter") for name, family in families(server).items()]
        with server.open("/metrics") as response:
            served += re.findall(r"# TYPE (http_\w+)", response.read().decode())
    assert sorted(listed) == sorted(served)


def test_the_process_series_are_the_usual_ones(monkeypatch):
    def values(families):
        return {(family.type, sample.name): sample.value for family in families for sample in family.samples}

    usual = values(ProcessCollector(registry=None).collect())
    if os.stat("/proc/self/fd").st_size:  # this kernel counts descriptors, so they need no listing
        monkeypatch.delattr(os, "listdir")
    ours = values(process_metrics())
    monkeypatch.undo()
    assert ours == pytest.approx(usual, rel=0.05, abs=3)
    assert ours["gauge", "process_start_time_seconds"] == pytest.approx(
        usual["gauge", "process_start_time_seconds"], abs=3
    )


def test_a_bucket_includes_its_upper_edge():
    histogram = Histogram((1, 2))
    for value, times in [(1, 1), (1.5, 3), (2, 1), (9, 2), (1e9, 0)]:
        histogram.observe(value, times)
    assert (histogram.buckets(), histogram.total) == ([("1.0", 1), ("2.0", 5), ("+Inf", 7)], 25.5)


def counted_flops(model, tokens, past=None):
    """Of one pass of transformers, by module, and the KV that it leaves."""
    model.set_attn_implementation("eager")  # the counter does not know the CPU's fused attention
    past = past or DynamicCache()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.tensor([tokens]), None, None, past)  # by position: its name depends on the release
    return {name.partition(".")[2]: sum(ops.values()) for name, ops in counter.get_flop_counts().items()}, past


def needed_flops(model, tokens, past=None, *, scored=False):
    """What torch counts, less the masked part of attention and the logits that nobody reads."""
    new, old = len(tokens), past.get_seq_length() if past else 0
    flops, past = counted_flops(model, tokens, past)
    layers = [f"model.layers.{index}" for index in range(model.config.num_hidden_layers)]
    projections = sum(flops[f"{layer}.self_attn.{part}_proj"] for layer in layers for part in "qkvo")
    attention = sum(flops[f"{layer}.self_attn"] for layer in layers) - projections
    masked = attention * (new - 1) // (2 * (old + new))
    ending = flops[f"{layers[-1]}.self_attn.o_proj"] + flops[f"{layers[-1]}.mlp"] + flops["lm_head"]
    unread = 0 if scored else ending * (new - 1) // new
    return sum(flops[layer] for layer in layers) + flops["lm_head"] - masked - unread, past


SHAPES = [{}, {"architecture": "Qwen3", "head_dim": 32, "num_hidden_layers": 3, "tie_word_embeddings": True}]


@pytest.mark.parametrize("shape", SHAPES, ids=["llama", "qwen3"])
def test_flops_against_torchs_count(tmp_path, shape):
    model = Reference(make_checkpoint(tmp_path, **shape)).model
    with thread_server(tmp_path) as server:

        def estimated(*arguments, **fields):
            before = server.metrics()["estimated_flops_per_gpu_total"]
            complete(server, *arguments, **fields)
            return server.metrics()["estimated_flops_per_gpu_total"] - before

        prefill, past = needed_flops(model, PROMPT)
        decode = sum(needed_flops(model, [0], past)[0] for _ in range(3))
        assert estimated(max_tokens=4) == prefill + decode
        _, cached = counted_flops(model, PROMPT[:32])
        assert estimated(max_tokens=1) == needed_flops(model, PROMPT[32:], cached)[0]
        together = [random_tokens(length, seed=length) for length in (1, 7, 30)]
        assert estimated(together, 1) == sum(needed_flops(model, prompt)[0] for prompt in together)
        assert estimated(max_tokens=1, prompt_logprobs=0) == needed_flops(model, PROMPT, scored=True)[0]


@pytest.mark.parametrize(("shape", "dtype"), [(SHAPES[0], "float32"), (SHAPES[1], "bfloat16")], ids=["llama", "qwen3"])
def test_bytes_against_the_checkpoints_size(tmp_path, shape, dtype):
    model = Reference(make_checkpoint(tmp_path, stored=getattr(torch, dtype), **shape), getattr(torch, dtype)).model
    tensors = {name: t for path in tmp_path.glob("*.safetensors") for name, t in load_file(path).items()}
    if "lm_head.weight" in tensors:  # then the embedding is only looked up in
        del tensors["model.embed_tokens.weight"]
    weights = sum(tensor.nbytes for tensor in tensors.values() if tensor.dim() == 2)
    kv = sum(layer.keys.nbytes + layer.values.nbytes for layer in counted_flops(model, [0])[1].layers)  # of one token
    with thread_server(tmp_path, dtype=dtype) as server:
        complete(server, [0], 5)
        found = server.metrics()
    read, written = (found[f"estimated_{way}_bytes_per_gpu_total"] for way in ("read", "write"))
    activations = written - 5 * kv  # each is written once and read once
    assert 0 < activations < 0.02 * read
    assert read - activations == 5 * weights + (1 + 2 + 3 + 4 + 5) * kv


def test_a_cpu_has_no_peaks(server):
    expect(server, peak_flops_per_second=0, peak_memory_bytes_per_second=0)


@pytest.mark.gpu
def test_a_cards_peaks_are_plausible():
    flops, bandwidth = peak_rates(torch.device("cuda"))
    assert 1e13 < flops < 1e16
    assert 1e11 < bandwidth < 2e13


def test_lag_sees_a_blocked_loop(server):
    engine = server.model.engine

    def block_until_seen():
        buckets = dict(engine.meter.metrics.loop_lag.buckets())
        if buckets["0.2"] == buckets["+Inf"]:
            time.sleep(0.3)

    def is_seen():
        found = server.metrics()
        return found["event_loop_lag_seconds_count"] > found["event_loop_lag_seconds_bucket 0.2"]

    Ration(server, 0)
    with send(server):
        wait_until(lambda: server.metrics()["event_loop_lag_seconds_bucket 0.025"])  # the timer's own 50 ms are no lag
        engine.plan = block_until_seen
        wait_until(is_seen)
    assert server.metrics()["event_loop_lag_seconds_sum"] > 0.2


@pytest.fixture
def lines(monkeypatch, caplog):
    """Gives the lines logged so far. They come every 20 ms."""
    monkeypatch.setattr(meter, "LOG_EVERY_S", 0.02)
    caplog.set_level(logging.INFO, meter.log.name)
    return lambda: [record.getMessage() for record in caplog.records if record.name == meter.log.name]


def test_an_idle_server_sets_no_timer_and_logs_nothing(lines, server, monkeypatch):
    timers, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: timers.append(seconds) or sleep(seconds))
    time.sleep(0.2)
    assert lines() == []
    ration = Ration(server, 0)
    with send(server) as connection:
        wait_until(lambda: lines() and server.metrics()["event_loop_lag_seconds_count"])
        ration.lift()
        choices(connection)
    ticks, logged = server.metrics()["event_loop_lag_seconds_count"], len(lines())
    assert any(timers)
    timers.clear()
    time.sleep(0.3)
    assert not any(timers)
    # Those that were already set fire once more.
    assert server.metrics()["event_loop_lag_seconds_count"] <= ticks + 1
    assert len(lines()) <= logged + 1


def test_a_busy_server_logs_again_and_again(lines, server):
    metrics = server.model.engine.meter.metrics
    metrics.peak_flops, metrics.peak_bandwidth = 1e6, 1e6
    Ration(server, 3)
    stalled = "1 running, 0 waiting | 0 prompt and 0 output tokens/s | KV 1%, prefix hits 0% | MFU 0.0% | bandwidth 0%"
    with send(server):
        reach(server, "generation_tokens_total", 3)
        wait_until(lambda: lines().count(stalled) >= 3)
    assert any(re.search(r"MFU [1-9][\d.]*% \| bandwidth [1-9]\d*%", line) for line in lines())


def test_the_log_includes_the_first_step_after_a_rest(lines, server):
    complete(server)
    wait_until(lines)
    time.sleep(0.1)  # for the last line about it
    Ration(server, 1)
    with send(server):
        reach(server, "generation_tokens_total", 9)
        logged = len(lines())
        wait_until(lambda: len(lines()) > logged)
    assert sum("prefix hits 80%" in line for line in lines()) == 1


def test_disable_log_stats_stops_the_log_and_not_the_metrics(lines, tiny):
    with thread_server(tiny, disable_log_stats=True) as server:
        Ration(server, 3)
        with send(server):
            wait_until(lambda: server.metrics()["event_loop_lag_seconds_count"] >= 3)
            reach(server, "generation_tokens_total", 3)
    assert lines() == []


@pytest.mark.parametrize(
    ("peaks", "ending"),
    [
        ((1e13, 1e11), "MFU 15.0% | bandwidth 40%"),
        ((0, 1e11), "1,500.0 GFLOP/s | bandwidth 40%"),
        ((0, 0), "1,500.0 GFLOP/s | 40.0 GB/s"),
    ],
)
def test_the_line_has_the_rates_since_the_last(peaks, ending):
    metrics = Metrics("m", 100, {}, peaks, lambda: Load(running=3, waiting=2, kv_usage=0.25, preemptions=0))
    added = {"prompt_tokens": 20_000, "generation_tokens": 500, "cache_queries": 400, "cache_hits": 300}
    added |= {"flops": 15 * 10**12, "read_bytes": 3 * 10**11, "write_bytes": 10**11}
    metrics.totals = Totals(**{name: 2 * value + 1000 for name, value in added.items()})
    before = Totals(**{name: value + 1000 for name, value in added.items()})
    beginning = "3 running, 2 waiting | 2,000 prompt and 50 output tokens/s | KV 25%, prefix hits 75%"
    assert log_line(metrics, before, 10) == f"{beginning} | {ending}"
    metrics.drafts = DraftTally([1100, 1000], [700, 450])
    assert log_line(metrics, before, 10, DraftTally([100, 0], [150, 0])).endswith(" | drafts accepted 50% of 2,000")
    assert log_line(metrics, before, 10, metrics.drafts).endswith(" | no drafts")
