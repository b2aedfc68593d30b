"""A closed connection, with any body that it left unread, is freed without waiting for a garbage collection."""

import gc
import gzip
import socket
from urllib.parse import urlsplit

import pytest

from monoserve.api.connection import _Connection
from tests.servers import thread_server, wait_until


def count_connections():
    return sum(type(each) is _Connection for each in gc.get_objects())


def answered(server):
    server.post("/v1/completions", {"prompt": [1, 2], "max_tokens": 1})


def refused_on_a_thread(server):
    assert server.refusal("/v1/completions", {"prompt": "word " * 2000})[0] == 400


def refused_before_its_body_has_come(server):
    head = b"POST /v1/nothing HTTP/1.1\r\nHost: a\r\nContent-Encoding: gzip\r\nContent-Length: 1000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.sendall(head + gzip.compress(b"{}")[:12])
        assert connection.recv(4096).startswith(b"HTTP/1.1 404")


@pytest.mark.parametrize("ask", [answered, refused_on_a_thread, refused_before_its_body_has_come])
def test_a_closed_connection_is_in_no_reference_cycle(tiny, ask):
    with thread_server(tiny) as server:
        gc.collect()
        before = count_connections()
        gc.disable()
        try:
            for _ in range(8):
                ask(server)
            wait_until(lambda: count_connections() <= before + 1)
        finally:
            gc.enable()
