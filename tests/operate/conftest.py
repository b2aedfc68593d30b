import pytest

from tests.servers import thread_server, wait_until


@pytest.fixture(scope="package", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def shared_server(request, tiny, tmp_path_factory):
    traces = {"torch_profiler_dir": str(tmp_path_factory.mktemp("profiles") / "traces")}
    settings = {"engine_loop": "tests.loops:SlowLoop", "max_num_seqs": 4, "max_num_batched_tokens": 48}
    with thread_server(tiny, device=request.param, profiler_config=traces, **settings) as server:
        yield server


@pytest.fixture
def server(shared_server, tiny):
    """Awake and on its first weights. Every test must leave it healthy, with no block held."""
    server = shared_server
    server.post("/update_weights_from_disk", {"model_path": str(tiny), "weight_version": "default"})
    assert server.post("/wake_up")["status"] == "awake"
    yield server
    scheduler = server.model.engine.scheduler
    wait_until(lambda: not scheduler.has_work and not any(scheduler.cache.pool.holders))
    assert server.call("/health") == (200, None)
