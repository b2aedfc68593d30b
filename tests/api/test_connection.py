"""A closed connection, with any body that it left unread, is freed without waiting for a garbage collection."""

import gc

from monoserve.api.connection import _Connection
from tests.servers import thread_server, wait_until


def count_connections():
    return sum(type(each) is _Connection for each in gc.get_objects())


def test_a_closed_connection_is_in_no_reference_cycle(tiny):
    with thread_server(tiny) as server:
        gc.collect()
        before = count_connections()
        gc.disable()
        try:
            for _ in range(8):
                server.post("/v1/completions", {"prompt": [1, 2], "max_tokens": 1})
            wait_until(lambda: count_connections() <= before + 1)
        finally:
            gc.enable()
