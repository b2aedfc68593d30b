"""Who may call what."""

import argparse
import re

import pytest

from monoserve.api.routes import CLIENT_ROUTES, CONTROL_ROUTES, OPEN_ROUTES
from monoserve.core.flags import add_flags, parse_settings
from tests.servers import thread_server

CONTROLS = [(route.path.replace("{name}", "x"), None if route.method == "GET" else b"") for route in CONTROL_ROUTES]


@pytest.fixture(scope="module")
def keyless(tiny):
    with thread_server(tiny, allowed_origins="https://app.example") as server:
        yield server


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
        ({"api_key": "k"}, {None: [200, 401, 403], "k": [200, 200, 403]}),
        ({"api_key": ["k", "l"]}, {"k": [200, 200, 403], "l": [200, 200, 403]}),
        ({"admin_key": "a"}, {None: [200, 200, 401], "a": [200, 200, 200]}),
        ({"api_key": "k", "admin_key": ["a", "b"]}, {"k": [200, 200, 401], "b": [200, 401, 200]}),
        ({"bound_as": "0.0.0.0"}, {None: [200, 200, 403], "k": [200, 200, 403]}),
        ({"bound_as": "0.0.0.0", "open_control_routes": True}, {None: [200, 200, 200]}),
        ({"bound_as": "0.0.0.0", "open_control_routes": True, "api_key": "k"}, {"k": [200, 200, 403]}),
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


@pytest.mark.parametrize("host", ["evil.example@localhost", "localhost#.evil.example", "localhost/a", "a@127.0.0.1:80"])
def test_a_host_that_only_mentions_loopback_is_not_loopback(keyless, host):
    assert keyless.call("/is_sleeping", None, {"Host": host})[0] == 403


def test_a_keyless_server_refuses_foreign_pages_on_every_route(keyless):
    for route in (*OPEN_ROUTES, *CLIENT_ROUTES, *CONTROL_ROUTES):
        path, body = re.sub(r"\{.*\}", "x", route.path), route.example or (b"" if route.method == "POST" else None)
        status, _ = keyless.refusal(path, body, {"Origin": "https://page.example", "Content-Type": "text/plain"})
        assert status == 403, path


def test_which_pages_a_keyless_server_answers(keyless):
    def status(origin):
        return keyless.call("/tokenize", {"prompt": "a"}, {"Origin": origin})[0]

    welcome = [
        "http://localhost:3000",
        "http://app.localhost",
        "http://127.0.0.2",
        "https://[::1]:8443",
        "https://app.example",
    ]
    assert set(map(status, welcome)) == {200}
    foreign = ["null", "", "http://localhost.evil.example", "http://evil.example@localhost", "http://10.0.0.1:8000"]
    assert set(map(status, foreign)) == {403}
    assert keyless.call("/tokenize", {"prompt": "a"}, {"Host": "behind-a-proxy.example"})[0] == 200


def test_tenants_share_neither_responses_nor_prefixes(tiny):
    import openai  # not at the top: GPU tests are collected without it

    def ask(tenant, **fields):
        body = {"input": "word " * 20, "max_output_tokens": 1} | fields
        return server.call("/v1/responses", body, key(tenant))

    def cached(tenant, **fields):
        return ask(tenant, **fields)[1]["usage"]["input_tokens_details"]["cached_tokens"]

    with thread_server(tiny, api_key=["k1", "k2"]) as server:
        _, first = ask("k1")
        assert (cached("k1") > 0, cached("k2"), cached("k2") > 0, cached("k1", cache_salt="a")) == (True, 0, True, 0)
        recalls = [{"previous_response_id": first["id"]}, {"input": [{"id": first["output"][0]["id"]}]}]
        assert [ask("k2", **fields)[0] for fields in recalls] == [404, 404]
        assert server.call(f"/v1/responses/{first['id']}", None, key("k2"))[0] == 404
        with pytest.raises(openai.NotFoundError):
            server.client("k2").responses.delete(first["id"])
        assert [ask("k1", **fields)[0] for fields in recalls] == [200, 200]
        server.client("k1").responses.delete(first["id"])


@pytest.mark.parametrize(("value", "is_open"), [("1", True), ("0", False)])
def test_the_variables(monkeypatch, value, is_open):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", value)
    monkeypatch.setenv("MONOSERVE_ADMIN_KEY", "a")
    add_flags(parser := argparse.ArgumentParser())
    settings = parse_settings(parser, ["m", "--enable-sleep-mode"]).server
    assert (settings.open_control_routes, settings.admin_key) == (is_open, ("a",))
