"""Whatever the operators do, in whatever order, every request ends with its undisturbed text."""

import random
import threading
import time

import pytest

from tests.checkpoints import random_tokens
from tests.operate.traffic import complete, in_background, is_sleeping
from tests.servers import thread_server, wait_until

CALLS = [
    *(f"/sleep?level={level}&mode={mode}" for level in range(3) for mode in ("keep", "keep", "wait")),
    *["/wake_up"] * 9,
    *(f"/wake_up?tags={tag}" for tag in ("weights", "kv_cache", "scheduling")),
    *["/pause", "/pause?clear_cache=false", "/pause?mode=wait", "/resume", "/resume"],
    *["/profile?steps=2&seconds=0.05", "/start_profile", "/stop_profile", "/stop_profile"],
    *["/reset_prefix_cache", "/reset_prefix_cache?reset_running_requests=true"],
    "/collective_rpc?method=reload_weights",
]


@pytest.mark.parametrize(("seed", "loop"), [(0, "overlap"), (1, "sync"), (2, "tests.loops:DeepLoop")])
def test_a_random_walk_under_traffic(tiny, reference, tmp_path, device, seed, loop):
    shared = random_tokens(35)
    prompts = [shared[: 7 * i] + random_tokens(1 + 9 * i, i) for i in range(6)]
    settings = {"num_gpu_blocks_override": 14, "max_num_batched_tokens": 32, "max_num_seqs": 4, "engine_loop": loop}
    traces, walked = {"torch_profiler_dir": str(tmp_path), "max_iterations": 6}, threading.Event()
    with thread_server(tiny, device=device, profiler_config=traces, **settings) as server:
        texts = [server.post("/detokenize", {"tokens": reference.greedy(p, 20)})["prompt"] for p in prompts]

        def client(number):
            chance, count = random.Random(f"{seed} client {number}"), 0
            while not walked.is_set():
                i, stream = chance.randrange(len(prompts)), chance.random() < 0.5
                reply = complete(server, prompts[i], 20, stream=stream, skip_special_tokens=False)
                assert "".join(event["choices"][0]["text"] for event in (reply if stream else [reply])) == texts[i]
                count += 1
            return count

        def operator(number):
            chance = random.Random(f"{seed} operator {number}")
            for path in chance.choices(CALLS, k=35):
                may_conflict = path.startswith(("/resume", "/profile", "/start_profile"))
                assert server.call(path, b"")[0] in ((200, 409) if may_conflict else (200,)), path
                time.sleep(chance.choice([0, 0.005, 0.03]))

        clients = [in_background(client, number) for number in range(6)]
        try:
            for each in [in_background(operator, number) for number in range(2)]:
                each.result()
        finally:
            walked.set()
            server.post("/stop_profile")
            server.post("/wake_up")
        assert sum(each.result() for each in clients) > len(clients)
        engine, metrics = server.model.engine, server.metrics()
        wait_until(lambda: not engine.scheduler.has_work and not any(engine.scheduler.cache.pool.holders))
        assert not is_sleeping(server)
        assert engine.profiler.reports
        assert metrics["request_num_preemptions_sum"] > metrics["num_preemptions_total"]  # sleeps came mid-request
