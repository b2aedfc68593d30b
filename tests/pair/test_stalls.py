"""Reads that really stall: over TCP, from a producer that has been stopped."""

import signal
import subprocess
from contextlib import suppress

import pytest

from tests.checkpoints import random_tokens
from tests.operate.traffic import in_background
from tests.pair.router import (
    BLOCKABLE,
    PATH,
    Blocker,
    Growth,
    ask,
    send_only,
    tokens,
    wait_for_metric,
    wait_until_quiet,
)
from tests.servers import wait_until

PROMPT = random_tokens(70)
QUARANTINED = "nixl_quarantined_blocks"


@pytest.fixture
def stall(spawn, start, monkeypatch):
    """Returns the producer, the consumer, and whatever `send` returned, once the read for that is under way."""
    monkeypatch.setenv("UCX_TLS", "tcp")

    def begin(send, blocks=16, timeout=1.5):
        producer = spawn(kv_role="producer", kv_lease_duration=3600)
        sizes = {"num_gpu_blocks_override": blocks, "kv_peer_timeout": timeout}
        consumer = start(prefill_peer=producer.url, remote_prefill_min_tokens=0, **sizes, **BLOCKABLE)
        tokens(consumer, ask(random_tokens(20, 1), 1))
        blocker, sent = Blocker(consumer, 16 * blocks - 1), send(consumer)
        wait_for_metric(consumer, "num_requests_waiting_by_reason capacity", 1)
        producer.process.send_signal(signal.SIGSTOP)
        blocker.leave()
        wait_for_metric(consumer, "num_requests_kv_fetch_by_stage in_progress", 1)
        return producer, consumer, sent

    return begin


def complete(consumer):
    return in_background(tokens, consumer, ask(PROMPT))


def check_cache_outlasts(consumer, reference, late_write, length):
    """Caches a prompt in every page that can be had, lets `late_write` happen, and uses that cache."""
    prompt = random_tokens(length, 7)
    expected = reference.greedy(prompt, 2)
    assert tokens(consumer, ask(prompt, 2)) == expected
    pool = consumer.model.engine.executor._worker.model.context.kv.pool
    cached = list(consumer.model.engine.scheduler.cache.pool.cached)
    before, growth = pool[cached].clone(), Growth(consumer)
    late_write()
    assert pool[cached].equal(before)
    assert tokens(consumer, ask(prompt, 2)) == expected
    assert growth["prefix_cache_hits_total"] == (length - 1) // 16 * 16


def test_a_late_read_is_recomputed_and_lands_in_pages_that_nobody_uses(stall, reference):
    producer, consumer, reply = stall(complete)
    assert reply.result() == reference.greedy(PROMPT, 6)
    metrics = consumer.metrics()
    assert (metrics[QUARANTINED], metrics["kv_cache_usage_perc"]) == (5, 5 / 16)
    assert metrics["nixl_num_failed_transfers_total"] == 1

    def resume():
        growth = Growth(consumer)
        producer.process.send_signal(signal.SIGCONT)
        wait_until_quiet(producer, consumer)
        assert growth["nixl_bytes_transferred_count"] == 1

    check_cache_outlasts(consumer, reference, resume, 11 * 16 - 2)
    growth, seeds = Growth(consumer), iter(range(10, 10**6))
    wait_until(lambda: tokens(consumer, ask(random_tokens(70, next(seeds)), 1)) and growth.fetched)


def test_a_client_that_leaves_mid_read_frees_its_pages_only_when_the_read_ends(stall):
    producer, consumer, connection = stall(lambda consumer: send_only(consumer, ask(PROMPT)), timeout=3600)
    connection.close()
    wait_for_metric(consumer, QUARANTINED, 5)
    metrics = consumer.metrics()
    assert (metrics["kv_cache_usage_perc"], metrics["num_requests_waiting"]) == (5 / 16, 0)
    producer.process.send_signal(signal.SIGCONT)
    wait_until_quiet(producer, consumer)
    assert consumer.post(PATH, ask(PROMPT))["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_a_producer_that_dies_mid_read_fails_the_read_at_once(stall, reference):
    producer, consumer, reply = stall(complete, timeout=3600)
    producer.process.kill()
    assert reply.result() == reference.greedy(PROMPT, 6)
    wait_until_quiet(consumer)


@pytest.mark.parametrize("cause", ["starvation", "sleep"])
def test_stuck_reads_are_ended_when_their_pages_are_needed(stall, reference, cause):
    blocks = 8 if cause == "starvation" else 16
    producer, consumer, reply = stall(complete, blocks)
    if cause == "sleep":
        consumer.post("/sleep")
        consumer.post("/wake_up")
    assert reply.result() == reference.greedy(PROMPT, 6)
    wait_until_quiet(consumer)

    def resume():
        producer.process.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):  # UCX usually aborts it, for having lost its reader
            producer.process.wait(2)

    check_cache_outlasts(consumer, reference, resume, blocks * 16 - 2)


def test_a_producer_sleeps_though_its_consumer_is_stopped(spawn, start, caplog):
    producer = start(kv_role="producer", kv_peer_timeout=0.5)
    consumer = spawn(prefill_peer=producer.url, remote_prefill_min_tokens=0)
    tokens(consumer, ask(PROMPT))
    consumer.process.send_signal(signal.SIGSTOP)
    producer.post("/sleep")
    assert "has not let go of the KV pool" in caplog.text
    assert caplog.text.count("The consumer at 127.0.0.1 has opened a link") == 1
    wait_until(lambda: "The link to the consumer at 127.0.0.1 has ended" in caplog.text)
    producer.post("/wake_up")
    consumer.process.send_signal(signal.SIGCONT)
    growth, seeds = Growth(consumer), iter(range(10, 10**6))
    wait_until(lambda: tokens(consumer, ask(random_tokens(70, next(seeds)), 1)) and growth.fetched)
