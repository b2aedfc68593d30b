"""The metrics behind /metrics, under vLLM's names, and the periodic log line. They are plain numbers until scraped."""

import bisect
import itertools
import operator
import os
import resource
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from monoserve.core.memory_budget import MemoryBudget
from monoserve.core.outputs import FinishReason
from monoserve.core.speculation import DraftTally

_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160)
_FIRST_TOKEN_EDGES = (*_FIRST_TOKEN, 640, 2560)
# vLLM's buckets begin at 10 ms, and most inter-token gaps here are shorter.
_GAP_EDGES = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5)
_TOKEN_GAP_EDGES = (*_GAP_EDGES, 7.5, 10, 20, 40, 80)
_REQUEST_EDGES = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_READ_EDGES = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 5)
_DESCRIPTOR_EDGES = (1, 10, 20, 30, 50, 75, 100, 200, 400, 1000, 2000, 4000, 10000, 20000, 50000)
_HTTP_SHORT = (0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 7.5, 10, 30, 60)
_HTTP_EDGES = (*_HTTP_SHORT, 120, 300, 900)  # vLLM's buckets end at 60 s
_FETCH_STAGES = ("waiting_to_start", "in_progress", "completed_waiting")
_SLEEP_STATES = {"awake": None, "weights_offloaded": 1, "discard_all": 2}
_DESCRIPTORS = "/proc/self/fd"
# Computed once, because a start time that varied would look like a restart.
_BOOTED = round(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME))


class Histogram:
    """A lock-free histogram that can record a value many times at once, as a step does for hundreds of streams."""

    def __init__(self, edges: Sequence[float]) -> None:
        self.edges = edges
        self.total = 0.0
        self._counts = [0] * (len(edges) + 1)

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self.edges, value)] += times
        self.total += value * times

    def add(self, other: "Histogram") -> None:
        self._counts = list(map(operator.add, self._counts, other._counts))
        self.total += other.total

    def buckets(self) -> list[tuple[str, int]]:
        """Returns Prometheus's cumulative buckets: each upper edge, with the number of values up to that edge."""
        edges = [*(str(float(edge)) for edge in self.edges), "+Inf"]
        return list(zip(edges, itertools.accumulate(self._counts), strict=True))


class Load(NamedTuple):
    running: int
    waiting: int
    kv_usage: float
    preemptions: int
    fetch_stages: tuple[int, int, int] = (0, 0, 0)
    hidden_usage: float = 0


class AdapterLoad(NamedTuple):
    slots: int
    running: set[str]
    waiting: set[str]


@dataclass
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    fetched_tokens: int = 0
    generation_tokens: int = 0
    encoded_images: int = 0
    cache_queries: int = 0
    cache_hits: int = 0
    external_queries: int = 0
    flops: int = 0
    read_bytes: int = 0
    write_bytes: int = 0


@dataclass
class Transfers:
    leased_blocks: int = 0
    quarantined_blocks: int = 0
    failed_reads: int = 0
    unconfirmed_reads: int = 0
    declined_reads: int = 0
    expired_leases: int = 0
    late_releases: int = 0
    local_prefills: int = 0


@dataclass
class TierPages:
    capacity: int = 0
    held: int = 0
    stored: int = 0
    recalled: int = 0


@dataclass
class Saves:
    tokens: int = 0
    failures: int = 0


class Metrics:
    def __init__(
        self,
        model_name: str,
        max_model_len: int,
        cache_config: Mapping[str, object],
        peak_rates: tuple[float, float],
        load: Callable[[], Load],
    ) -> None:
        self.load = load
        self.budget = MemoryBudget()
        self.adapter_load: Callable[[], AdapterLoad] | None = None
        self.drafts: DraftTally | None = None
        self.peak_flops, self.peak_bandwidth = peak_rates  # of one GPU
        self.num_gpus = 1
        self.totals = Totals()
        self.transfers = Transfers()
        self.host_tier, self.saves = TierPages(), Saves()
        self.finished = dict.fromkeys(get_args(FinishReason), 0)
        self.queue_refusals = 0
        self.sleep_level: int | None = None
        self.is_deferring = False  # requests are waiting for a wake, and not for capacity
        self.sleep_seconds = {name: Histogram((0.01, 0.1, 1, 10, 30, 60, 120, 300, 600)) for name in ("sleep", "wake")}
        self._labels = {"model_name": model_name, "engine": "0"}
        self._cache_config = {"engine": "0"} | {name: str(value) for name, value in cache_config.items()}
        self._http = defaultdict[tuple[str, str, int], Histogram](lambda: Histogram(_HTTP_EDGES))
        self._histograms: list[tuple[str, str, Histogram]] = []

        lengths = tuple(n for power in range(10) for m in (1, 2, 5) if (n := m * 10**power) <= max_model_len)
        add, seconds = self._add_histogram, _REQUEST_EDGES
        self.first_token = add("time_to_first_token_seconds", "From arrival to the first token", _FIRST_TOKEN_EDGES)
        self.token_gap = add("inter_token_latency_seconds", "Between two chunks of a request", _TOKEN_GAP_EDGES)
        self.mean_gap = add("request_time_per_output_token_seconds", "A request's mean token gap", _TOKEN_GAP_EDGES)
        self.request_time = add("e2e_request_latency_seconds", "From arrival to the end", seconds)
        self.queue_time = add("request_queue_time_seconds", "From arrival to the first step", seconds)
        self.inference_time = add("request_inference_time_seconds", "From the first step to the last token", seconds)
        self.prefill_time = add("request_prefill_time_seconds", "From the first step to the first token", seconds)
        self.decode_time = add("request_decode_time_seconds", "From the first token to the last", seconds)
        self.prompt_length = add("request_prompt_tokens", "Tokens in a request's prompt", lengths)
        self.computed_length = add("request_prefill_kv_computed_tokens", "Uncached prompt tokens", lengths)
        self.output_length = add("request_generation_tokens", "Tokens in a request's output", lengths)
        self.longest_choice = add("request_max_num_generation_tokens", "Tokens in the longest choice", lengths)
        self.max_tokens = add("request_params_max_tokens", "A request's max_tokens", lengths)
        self.choices = add("request_params_n", "Choices requested for a prompt", (1, 2, 5, 10, 20))
        self.preemptions = add("request_num_preemptions", "Preemptions of a request", (1, 2, 3, 4, 5, 10, 20))
        self.step_tokens = add("iteration_tokens", "Tokens in a step", (1, *(2**power for power in range(3, 15))))
        self.loop_lag = add("event_loop_lag_seconds", "How late a timer fires while there is work", _GAP_EDGES)
        self.post_time = add("nixl_post_time_seconds", "Time to post a read to NIXL", _READ_EDGES)
        self.read_time = add("nixl_xfer_time_seconds", "Time from posting a read until it ends", _READ_EDGES)
        self.read_bytes = add(
            "nixl_bytes_transferred", "Bytes in a read", tuple(2**power for power in range(11, 34, 2))
        )
        self.descriptors = add("nixl_num_descriptors", "Contiguous memory ranges in a read", _DESCRIPTOR_EDGES)

    def count_http(self, method: str, route: str, status: int, seconds: float) -> None:
        """Records an HTTP request. `method` and `route` become labels, so a client must not be free to choose them."""
        self._http[method, route, status].observe(seconds)

    def exposition(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        if self.adapter_load:
            yield _adapters_info(self.adapter_load())
        yield from self._counters()
        if self.drafts:
            yield from self._speculation(self.drafts)
        yield from self._transfers()
        yield from self._tier_and_saves()
        yield from self._http_requests()
        yield from process_metrics()
        for name, about, histogram in self._histograms:
            family = HistogramMetricFamily(f"vllm:{name}", about, labels=list(self._labels))
            family.add_metric(list(self._labels.values()), histogram.buckets(), histogram.total)
            yield family
        family = HistogramMetricFamily(
            "vllm:sleep_mode_operation_duration_seconds", "Time of a sleep or a wake", labels=["operation"]
        )
        for operation, histogram in self.sleep_seconds.items():
            family.add_metric([operation], histogram.buckets(), histogram.total)
        yield family

    def _gauges(self) -> Iterator[Metric]:
        load = self.load()
        deferred = load.waiting if self.is_deferring else sum(load.fetch_stages)
        reasons = {"capacity": load.waiting - deferred, "deferred": deferred}
        states = {name: self.sleep_level == wanted for name, wanted in _SLEEP_STATES.items()}
        yield self._gauge("num_requests_running", "Requests that hold KV and take steps", load.running)
        yield self._gauge("num_requests_waiting", "Requests in the queue", load.waiting)
        yield self._gauge(
            "num_requests_waiting_by_reason", "Deferred ones wait for a wake or for KV", ("reason", reasons)
        )
        stages = dict(zip(_FETCH_STAGES, load.fetch_stages, strict=True))
        yield self._gauge(
            "num_requests_kv_fetch_by_stage", "Waiting requests whose KV is being loaded", ("stage", stages)
        )
        yield self._gauge("kv_cache_usage_perc", "The share of KV pages that are held, 0 to 1", load.kv_usage)
        yield self._gauge("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc", load.kv_usage)
        used = self.budget.used / self.budget.limit
        yield self._gauge("request_memory_usage_perc", "The share of the memory budget that is held, 0 to 1", used)
        yield self._gauge(
            "engine_sleep_state", "1 for the current state; all are 0 at level 0", ("sleep_state", states)
        )
        yield self._gauge("peak_flops_per_second", "The GPU's peak in 16-bit types; 0 if unknown", self.peak_flops)
        yield self._gauge("peak_memory_bytes_per_second", "The GPU's peak bandwidth; 0 if unknown", self.peak_bandwidth)
        info = Metric("vllm:cache_config_info", "The KV pool's settings, as labels", "gauge")
        info.add_sample(info.name, self._cache_config, 1)
        yield info

    def _counters(self) -> Iterator[Metric]:
        totals = self.totals
        sources = {
            "local_compute": totals.prompt_tokens - totals.cached_tokens - totals.fetched_tokens,
            "local_cache_hit": totals.cached_tokens,
            "external_kv_transfer": totals.fetched_tokens,
        }
        yield self._counter("prompt_tokens", "Prompt tokens, counted at the first output token", totals.prompt_tokens)
        yield self._counter("prompt_tokens_cached", "Prompt tokens from the prefix cache", totals.cached_tokens)
        yield self._counter("prompt_tokens_by_source", "Prompt tokens by the source of their KV", ("source", sources))
        yield self._counter("generation_tokens", "Tokens generated", totals.generation_tokens)
        yield self._counter("encoded_images", "Images that went through the tower", totals.encoded_images)
        yield self._counter("prefix_cache_queries", "Prompt tokens looked up", totals.cache_queries)
        yield self._counter("prefix_cache_hits", "Prompt tokens found", totals.cache_hits)
        yield self._counter(
            "external_prefix_cache_queries", "Prompt tokens looked up in peers and tiers", totals.external_queries
        )
        yield self._counter(
            "external_prefix_cache_hits", "Prompt tokens loaded from peers and tiers", totals.fetched_tokens
        )
        yield self._counter("num_preemptions", "Requests preempted for lack of KV pages", self.load().preemptions)
        yield self._counter("request_success", "Requests that have ended", ("finished_reason", self.finished))
        for name, about, total in (
            ("flops", "FLOPs that the steps needed", totals.flops),
            ("read_bytes", "Bytes that the steps had to read", totals.read_bytes),
            ("write_bytes", "Bytes that the steps had to write", totals.write_bytes),
        ):
            yield self._counter(f"estimated_{name}_per_gpu", about, total / self.num_gpus)
        refusals = Metric("vllm:admission_rejections", "Requests refused because the server was full", "counter")
        counts = {"max_num_queued_reqs": self.queue_refusals, "request_memory_bytes": self.budget.num_refusals}
        for reason, count in counts.items():
            labels = {"model_name": self._labels["model_name"], "reason": reason}
            refusals.add_sample(f"{refusals.name}_total", labels, count)
        yield refusals

    def _speculation(self, tally: DraftTally) -> Iterator[Metric]:
        def counter(name: str, about: str, value: int | list[int]) -> Metric:
            series = value if isinstance(value, int) else ("position", {str(i): n for i, n in enumerate(value)})
            return self._counter(f"spec_decode_num_{name}", about, series)

        yield counter("drafts", "Times that a request had drafts in a step", tally.drafted[0])
        yield counter("draft_tokens", "Tokens drafted", sum(tally.drafted))
        yield counter("verified_tokens", "Draft tokens verified, which is all of them", sum(tally.drafted))
        yield counter("accepted_tokens", "Draft tokens accepted", sum(tally.accepted))
        yield counter("verified_tokens_per_pos", "Draft tokens verified, by position", tally.drafted)
        yield counter("accepted_tokens_per_pos", "Draft tokens accepted, by position", tally.accepted)

    def _transfers(self) -> Iterator[Metric]:
        gauge, counter, now = self._gauge, self._counter, self.transfers
        yield gauge("nixl_leased_blocks", "Pages held for consumers, counted once for each lease", now.leased_blocks)
        yield gauge("nixl_quarantined_blocks", "Pages that an abandoned read may still write", now.quarantined_blocks)
        yield counter("nixl_num_failed_transfers", "Prompts whose KV could not be read", now.failed_reads)
        yield counter(
            "nixl_num_declined_expired_reads", "Reads declined because the lease had ended", now.declined_reads
        )
        yield counter("nixl_num_failed_notifications", "Reads that the producer did not confirm", now.unconfirmed_reads)
        yield counter("nixl_num_kv_expired_reqs", "Leases that ran out", now.expired_leases)
        yield counter("nixl_num_notifications_after_expiry", "Releases of a lease that had ended", now.late_releases)
        yield counter("nixl_num_local_prefills", "Long prompts that no prefill peer took", now.local_prefills)

    def _tier_and_saves(self) -> Iterator[Metric]:
        gauge, counter, tier, saves = self._gauge, self._counter, self.host_tier, self.saves
        yield gauge("kv_offload_capacity_blocks", "Pages that the host tier can hold", tier.capacity)
        yield gauge("kv_offload_cached_blocks", "Pages in the host tier", tier.held)
        yield counter("kv_offload_stored_blocks", "Pages copied to the host tier", tier.stored)
        yield counter("kv_offload_recalled_blocks", "Pages loaded from the host tier", tier.recalled)
        yield gauge(
            "hidden_states_pool_usage_perc", "The share of the pinned pool in use, 0 to 1", self.load().hidden_usage
        )
        yield counter("hidden_states_saved_tokens", "Tokens whose hidden states were saved", saves.tokens)
        yield counter("hidden_states_failed_requests", "Requests whose states could not be saved", saves.failures)

    def _http_requests(self) -> Iterator[Metric]:
        """Yields the series of vLLM's HTTP server. Its `status` is a class, such as 4xx, so `code` adds the number."""
        model_name, labels = self._labels["model_name"], ["model_name", "method", "handler", "status", "code"]
        counts = CounterMetricFamily("http_requests", "HTTP requests that have ended", labels=labels)
        times = HistogramMetricFamily("http_request_duration_seconds", "From the headers to the end", labels=labels)
        overall = Histogram(_HTTP_EDGES)
        for (method, route, status), histogram in self._http.items():
            values, buckets = [model_name, method, route, f"{status // 100}xx", str(status)], histogram.buckets()
            counts.add_metric(values, buckets[-1][1])
            times.add_metric(values, buckets, histogram.total)
            overall.add(histogram)
        summed = HistogramMetricFamily("http_request_duration_highr_seconds", "Of all routes", labels=labels[:1])
        summed.add_metric([model_name], overall.buckets(), overall.total)
        yield from (counts, times, summed)

    def _gauge(self, name: str, about: str, value: float | tuple[str, Mapping[str, float]]) -> Metric:
        return self._fill(Metric(f"vllm:{name}", about, "gauge"), "", value)

    def _counter(self, name: str, about: str, value: float | tuple[str, Mapping[str, float]]) -> Metric:
        return self._fill(Metric(f"vllm:{name}", about, "counter"), "_total", value)

    def _fill(self, family: Metric, suffix: str, value: float | tuple[str, Mapping[str, float]]) -> Metric:
        """Adds samples to a metric.

        `value` is a number, or an extra label's name with a number for each label value.
        """
        series = (
            [({value[0]: key}, each) for key, each in value[1].items()] if isinstance(value, tuple) else [({}, value)]
        )
        for labels, number in series:
            family.add_sample(family.name + suffix, self._labels | labels, float(number))
        return family

    def _add_histogram(self, name: str, about: str, edges: tuple[float, ...]) -> Histogram:
        self._histograms.append((name, about, histogram := Histogram(edges)))
        return histogram


def log_line(metrics: Metrics, before: Totals, seconds: float, drafts_before: DraftTally | None = None) -> str:
    """Returns the line that a busy server logs: its load, and its rates over the `seconds` since `before`."""
    now, load = metrics.totals, metrics.load()
    gpu_seconds = seconds * metrics.num_gpus
    flops = (now.flops - before.flops) / gpu_seconds
    bandwidth = (now.read_bytes + now.write_bytes - before.read_bytes - before.write_bytes) / gpu_seconds
    hits, queries = now.cache_hits - before.cache_hits, now.cache_queries - before.cache_queries
    parts = [
        f"{load.running} running, {load.waiting} waiting",
        f"{(now.prompt_tokens - before.prompt_tokens) / seconds:,.0f} prompt and "
        f"{(now.generation_tokens - before.generation_tokens) / seconds:,.0f} output tokens/s",
        f"KV {load.kv_usage:.0%}, prefix hits {hits / max(queries, 1):.0%}",
        f"MFU {flops / metrics.peak_flops:.1%}" if metrics.peak_flops else f"{flops / 1e9:,.1f} GFLOP/s",
        f"bandwidth {bandwidth / metrics.peak_bandwidth:.0%}"
        if metrics.peak_bandwidth
        else f"{bandwidth / 1e9:.1f} GB/s",
    ]
    if (drafts := metrics.drafts) and drafts_before:
        drafted = sum(drafts.drafted) - sum(drafts_before.drafted)
        accepted = sum(drafts.accepted) - sum(drafts_before.accepted)
        parts.append(f"drafts accepted {accepted / drafted:.0%} of {drafted:,}" if drafted else "no drafts")
    return " | ".join(parts)


def _adapters_info(load: AdapterLoad) -> Metric:
    """Returns the gauge of adapters in use.

    Its value is the time, because vLLM keeps stale series and routers therefore read the newest.
    """
    info = Metric("vllm:lora_requests_info", "The adapters in use, as labels; the value is the time", "gauge")
    names = {"running_lora_adapters": load.running, "waiting_lora_adapters": load.waiting}
    labels = {"max_lora": str(load.slots)} | {label: ",".join(sorted(each)) for label, each in names.items()}
    info.add_sample(info.name, labels, time.time())
    return info


def _read_status() -> tuple[float, int, int]:
    """Returns the process's start time in seconds since boot, its virtual bytes and its resident bytes."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    ticks, virtual, pages = map(int, fields[19:22])
    return ticks / os.sysconf("SC_CLK_TCK"), virtual, pages * resource.getpagesize()


def process_metrics() -> Iterator[Metric]:
    """Yields the standard `process_*` series.

    prometheus_client has them too, but it lists the open descriptors to count them, which blocks the event loop for
    7 ms at 5,000 connections.
    """
    yield CounterMetricFamily("process_cpu_seconds", "CPU time of all threads", time.process_time())
    yield GaugeMetricFamily(
        "process_max_fds", "The limit on descriptors", resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    )
    try:
        started, virtual, resident = _read_status()
        descriptors = os.stat(_DESCRIPTORS).st_size or len(os.listdir(_DESCRIPTORS))  # the size is 0 before Linux 6.2
    except OSError:  # for example when the process has run out of descriptors
        return
    yield GaugeMetricFamily("process_start_time_seconds", "Since the Unix epoch", _BOOTED + started)
    yield GaugeMetricFamily("process_virtual_memory_bytes", "Address space in use", virtual)
    yield GaugeMetricFamily("process_resident_memory_bytes", "Host memory in use", resident)
    yield GaugeMetricFamily("process_open_fds", "Open descriptors", descriptors)
