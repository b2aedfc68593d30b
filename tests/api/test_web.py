"""CORS and TLS."""

import http.client
import json
import runpy
import socket
import ssl
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from aiohttp.test_utils import make_mocked_request

from monoserve.api.access import Cors
from monoserve.api.listener import load_certificate
from monoserve.core.errors import StartupError
from monoserve.core.settings import ServerSettings
from tests.servers import command_server

PAGE = {"Origin": "https://app.example"}
KEY = {"Authorization": "Bearer secret"}
ASKING = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
ALLOW = "Access-Control-Allow-Origin"


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pems")
    for line in (
        "genpkey -algorithm ed25519 -out key",
        "genpkey -algorithm ed25519 -out other",
        "pkey -in key -aes128 -passout pass:word -out locked",
        "req -x509 -key key -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -out certificate",
    ):
        subprocess.run(["openssl", *line.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def secure(tiny, pems):
    flags = ["--ssl-certfile", pems / "certificate", "--ssl-keyfile", pems / "key", "--client-timeout", 2]
    origins = ["--allowed-origins", '["https://App.example:443/", "http://localhost:3000"]']
    with command_server(tiny, *flags, *origins, "--api-key", "secret", "--kv-cache-memory-bytes", "8M") as server:
        assert server.url.startswith("https://127.0.0.1:")
        yield "127.0.0.1", int(server.url.rpartition(":")[2])


@pytest.fixture
def ask(secure, pems):
    def ask(method, path, headers, body=None):
        trust = ssl.create_default_context(cafile=pems / "certificate")
        with closing(http.client.HTTPSConnection(*secure, context=trust, timeout=60)) as connection:
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    return ask


def test_a_preflight_needs_no_key(ask):
    for path in ("/v1/chat/completions", "/v1/responses/resp_1", "/v1/models/org/name"):
        status, headers, _ = ask("OPTIONS", path, PAGE | ASKING)
        assert (status, headers[ALLOW], headers["Vary"]) == (204, PAGE["Origin"], "Origin")
        assert headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
        assert "POST" in headers["Access-Control-Allow-Methods"]


def test_a_page_may_read_streams_and_errors(ask):
    stream = {"prompt": "a", "max_tokens": 3, "stream": True}
    for key, body, expected in [(KEY, stream, 200), (KEY, {"prompt": ""}, 400), ({}, stream, 401)]:
        status, headers, text = ask("POST", "/v1/completions", PAGE | key, body)
        assert (status, headers[ALLOW]) == (expected, PAGE["Origin"])
        assert headers["Access-Control-Expose-Headers"] == "X-Request-Id, Retry-After"
        assert text.endswith(b"data: [DONE]\n\n") == (expected == 200)


def test_other_pages_and_control_routes_stay_closed(ask, server):
    stranger = {"Origin": "https://app.example.org"}
    for method, path, sent, expected in [
        ("OPTIONS", "/v1/completions", stranger | ASKING, 403),
        ("GET", "/v1/models", stranger | KEY, 200),
        ("POST", "/pause", PAGE | KEY, 403),
    ]:
        status, headers, _ = ask(method, path, sent)
        assert (status, headers[ALLOW]) == (expected, None)
    assert ask("OPTIONS", "/pause", PAGE | ASKING)[0] == 401
    with server.open("/v1/models", None, {"Origin": "http://localhost:3000"}) as response:  # one without the flag
        assert (response.status, response.headers[ALLOW]) == (200, None)


def test_a_star_allows_every_page():
    assert Cors(["*"]).headers(make_mocked_request("GET", "/", PAGE))[ALLOW] == "*"


@pytest.mark.parametrize(
    "origin", ["app.example", "https://app.example/chat", "https://*.example", "http://a,http://b"]
)
def test_an_origin_that_could_never_match_is_refused(origin):
    with pytest.raises(StartupError, match="--allowed-origins cannot be"):
        Cors([origin])


def test_an_unfinished_handshake_is_dropped(secure):
    with socket.create_connection(secure, timeout=30) as client:
        client.sendall(b"\x16\x03\x01")
        assert client.recv(1) == b""


@pytest.mark.parametrize("role", ["kv_producer", "kv_consumer"])
def test_a_producer_with_tls_is_warned(tiny, pems, capfd, role):
    tls = ["--ssl-certfile", pems / "certificate", "--ssl-keyfile", pems / "key"]
    transfer = json.dumps({"kv_connector": "NixlConnector", "kv_role": role})
    with command_server(tiny, *tls, "--kv-transfer-config", transfer, "--kv-cache-memory-bytes", "8M"):
        assert ("plain HTTP" in capfd.readouterr().err) == (role == "kv_producer")


def test_the_images_health_check_works_with_and_without_tls(secure, server):
    health = runpy.run_path(str(Path(__file__).parents[2] / "deploy/health.py"))["health"]
    assert health(*secure) == health("127.0.0.1", int(server.url.rpartition(":")[2])) == 200


@pytest.mark.parametrize(
    ("certificate", "key", "words"),
    [
        (None, "key", "--ssl-keyfile needs --ssl-certfile"),
        ("absent", "key", "cannot read .*absent"),
        ("certificate", "absent", "cannot read .*absent"),
        ("key", "certificate", "key holds no PEM certificate"),
        ("certificate", None, "certificate holds no PEM private key"),
        ("certificate", "other", "KEY_VALUES_MISMATCH"),
        ("certificate", "locked", "locked is encrypted"),
    ],
)
def test_unusable_certificates(pems, certificate, key, words):
    settings = ServerSettings(ssl_certfile=certificate and str(pems / certificate), ssl_keyfile=key and str(pems / key))
    with pytest.raises(StartupError, match=words):
        load_certificate(settings)


def test_one_file_may_hold_both_as_windows_saves_it(pems, tmp_path):
    both = (pems / "certificate").read_text() + "\n" + (pems / "key").read_text()
    (tmp_path / "both").write_text(both, "utf-8-sig", newline="\r\n")
    assert load_certificate(ServerSettings(ssl_certfile=str(tmp_path / "both")))
