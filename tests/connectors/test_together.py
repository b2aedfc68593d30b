"""NIXL, the host tier, events and extraction in one server."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

from tests.checkpoints import random_tokens
from tests.connectors.states import UNSAVED, WITH_OUTPUT, assert_saves, path_of
from tests.connectors.subscriber import EVENTS, Subscriber, actual_caches
from tests.pair.router import PATH, TO_PRODUCER, ask, prefill_body, send_only, wait_until_quiet
from tests.servers import wait_until

LAYERS = (0, 2)
COUNT = 200
NEW_TOKENS = 24


def multi_connector(folder):
    saving = {"shared_storage_path": folder, "use_synchronization_lock": False}
    listed = [
        {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_connector_extra_config": {"kv_lease_duration": 2}},
        {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": {"cpu_bytes_to_use": 80 * 8192}},
        {"kv_connector": "ExampleHiddenStatesConnector", "kv_connector_extra_config": saving},
    ]
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": {"connectors": listed}}


def test_all_four_with_aborts_end_with_no_page_held(start, spawn, stack, folder, reference, device):
    peer = spawn(kv_role="both", kv_lease_duration=2, device=device)
    server = start(
        device=device,
        kv_transfer_config=multi_connector(str(folder)),
        hidden_states_layers=LAYERS,
        kv_events_config=EVENTS,
        prefill_peer=peer.url,
        remote_prefill_min_tokens=60,
        num_gpu_blocks_override=32,
        max_num_batched_tokens=48,
        engine_loop="tests.loops:SlowLoop",
    )
    subscriber, rng, files = Subscriber(server, stack), random.Random(0), []
    prompts = [random_tokens(length, seed) for seed in range(12) for length in (40, 96, 130)]
    expected = [reference.greedy(prompt, NEW_TOKENS) for prompt in prompts]

    def send(number, kind, leaves_after_s):
        body, asked = ask(prompts[number], NEW_TOKENS), server
        if kind == "prefill request":
            prefill = prefill_body(body) | {"kv_transfer_params": TO_PRODUCER | UNSAVED["kv_transfer_params"]}
            body, asked = body | {"kv_transfer_params": server.post(PATH, prefill)["kv_transfer_params"]}, peer
        else:
            body |= {"saved": {}, "with output": WITH_OUTPUT, "unsaved": UNSAVED}[kind]
        if leaves_after_s is not None:
            connection = send_only(asked, body | {"max_tokens": 300})
            time.sleep(leaves_after_s)
            connection.close()
            return
        if kind in ("saved", "with output"):
            reply, _ = assert_saves(server, body, reference, LAYERS)
            files.append(os.path.basename(path_of(reply)))
        else:
            reply = asked.post(PATH, body)
        assert reply["choices"][0]["token_ids"] == expected[number]

    kinds = ["saved", "with output", "unsaved", "unsaved", "unsaved", "prefill request"]
    jobs = [
        (rng.randrange(len(prompts)), rng.choice(kinds), rng.uniform(0, 0.3) if rng.random() < 0.3 else None)
        for _ in range(COUNT)
    ]
    with ThreadPoolExecutor(8) as threads:
        sent = [threads.submit(send, *job) for job in jobs]
        sent[COUNT // 2].result()
        server.post("/sleep?level=1")
        server.post("/wake_up")
        for each in sent:
            each.result()
    wait_until_quiet(server, peer)
    wait_until(lambda: sorted(os.listdir(folder)) == sorted(files))

    pool, metrics = server.model.engine.scheduler.cache.pool, server.metrics()
    assert not any(pool.holders) and sorted([*pool.free, *pool.cached]) == list(range(32))
    assert metrics["hidden_states_pool_usage_perc"] == metrics["hidden_states_failed_requests_total"] == 0
    furthest = peer.post(PATH, ask(prompts, 160))["choices"]  # that those which left can have got
    seen = [("", choice["prompt_token_ids"] + choice["token_ids"]) for choice in furthest]
    wait_until(lambda: subscriber.catch_up() == actual_caches(server, seen))
    used = {
        "files": len(files),
        "aborts": metrics["request_success_total abort"],
        "recalled blocks": metrics["kv_offload_recalled_blocks_total"],
        "reads from the peer": metrics["nixl_bytes_transferred_count"],
        "reads by the peer": peer.metrics()["nixl_bytes_transferred_count"],
        "events": len(subscriber.events),
    }
    print(used)
    assert min(used.values()) > 3, used
