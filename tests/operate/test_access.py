"""Who may call what."""

import argparse

import pytest

from monoserve.api.routes import CONTROL_ROUTES
from monoserve.core.flags import add_flags, parse_settings
from tests.servers import thread_server

CONTROLS = [(route.path.replace("{name}", "x"), None if route.method == "GET" else b"") for route in CONTROL_ROUTES]


def key(text):
    return {"Authorization": f"Bearer {text}"}


def statuses(server, headers):
    """Of an open route, a client's and an operator's."""
    with server.open("/metrics", None, headers) as response:
        return [response.status, *(server.call(path, None, headers)[0] for path in ("/version", "/is_sleeping"))]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {None: [200, 200, 200]}),
        ({"api_key": "k"}, {None: [200, 401, 401], "k": [200, 200, 200]}),
        ({"admin_key": "a"}, {None: [200, 200, 401], "a": [200, 200, 200]}),
        ({"api_key": "k", "admin_key": ["a", "b"]}, {"k": [200, 200, 401], "b": [200, 401, 200]}),
        ({"bound_as": "0.0.0.0"}, {None: [200, 200, 403], "k": [200, 200, 403]}),
        ({"bound_as": "0.0.0.0", "open_control_routes": True}, {None: [200, 200, 200]}),
        ({"bound_as": "0.0.0.0", "open_control_routes": True, "api_key": "k"}, {None: [200, 401, 401]}),
    ],
    ids=str,
)
def test_keys(tiny, settings, expected):
    with thread_server(tiny, **settings) as server:
        assert {text: statuses(server, key(text) if text else {}) for text in expected} == expected


def test_every_control_route_is_closed_beyond_loopback(tiny):
    assert {"/sleep", "/update_weights", "/profile/x", "/collective_rpc"} < {path for path, _ in CONTROLS}
    with thread_server(tiny, bound_as="::") as server:
        for path, body in [*CONTROLS, ("/%73leep", b"")]:
            status, message = server.refusal(path, body)
            assert (status, "--admin-key" in message, "--open-control-routes" in message) == (403, True, True)


@pytest.mark.parametrize("settings", [{}, {"admin_key": "a"}, {"open_control_routes": True}], ids=str)
def test_a_web_page_cannot_call_them(tiny, settings):
    rebound = {"Host": "page.example:8000"}  # a page's own name, made to resolve to the server
    with thread_server(tiny, **settings) as server:
        for headers in (
            {"Origin": "https://page.example"},
            {"Origin": "null"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "http://page.example:8000"} | rebound,
        ):
            assert {server.call(path, body, headers | key("a"))[0] for path, body in CONTROLS} == {403}
        assert server.call("/profile", None, rebound | key("a"))[0] == (200 if settings else 403)
        assert server.post("/is_sleeping", None, {"Origin": server.url} | key("a")) == {"is_sleeping": False}
        assert server.call("/version", None, {"Origin": "https://page.example"})[0] == 200


@pytest.mark.parametrize(("value", "is_open"), [("1", True), ("0", False)])
def test_the_variables(monkeypatch, value, is_open):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", value)
    monkeypatch.setenv("MONOSERVE_ADMIN_KEY", "a")
    add_flags(parser := argparse.ArgumentParser())
    settings = parse_settings(parser, ["m", "--enable-sleep-mode"]).server
    assert (settings.open_control_routes, settings.admin_key) == (is_open, ("a",))
