"""Clients on bare sockets, which can stall, leave or read nothing."""

import http.client
import json
import socket
from contextlib import closing, contextmanager


def connect(server, data=b""):
    client = socket.socket()
    client.settimeout(60)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    client.sendall(data)
    return client


def head(length, path="/v1/completions"):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nX-Request-Id: mine\r\nContent-Length: {length}\r\n\r\n".encode()


def request(body, path="/v1/completions"):
    data = json.dumps(body).encode()
    return head(len(data), path) + data


def answer(client):
    with closing(http.client.HTTPResponse(client)) as response:
        response.begin()
        return response.status, response.headers, response.read()


@contextmanager
def paused(server):
    server.post("/pause?mode=keep")
    try:
        yield
    finally:
        server.post("/resume")


def load(server):
    return server.post("/get_load", None)["load"]
