import pytest

from tests.servers import thread_server, wait_until


@pytest.fixture(scope="package")
def shared_server(tiny):
    with thread_server(tiny, max_num_batched_tokens=48) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Every test must leave it healthy, with no block held and no memory claimed."""
    yield shared_server
    scheduler = shared_server.model.engine.scheduler
    wait_until(lambda: not scheduler.has_work and not any(scheduler.cache.pool.holders))
    budget = shared_server.model.budget
    wait_until(lambda: not budget.evict() and not budget.used)
    assert shared_server.call("/health") == (200, None)
