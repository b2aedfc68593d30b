"""`monoserve chat` as a process: against a real server, and a scripted one for what a random model never says."""

import json
import os
import pty
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from monoserve.commands.chat import _escape_controls
from tests.servers import is_readable, thread_server, wait_until

CHAT = [sys.executable, "-m", "monoserve", "chat"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}


def chat(url, *flags, typed=b"", **environment):
    line = [*CHAT, "--url", url, *flags]
    done = subprocess.run(line, input=typed, capture_output=True, env=ENVIRONMENT | environment, timeout=60)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": None}]}


SCRIPTS = {
    "think": [delta(reasoning="so\x1b[2J"), delta(reasoning=" then"), delta(content="yes"), "[DONE]"],
    "escape": [delta(content="a\x1b"), delta(content="]0;title\x07\x9b2J\x08\r\n\té\ud800"), "[DONE]"],
    "fail": [delta(content="half"), {"error": {"message": "it broke\x1b[H"}}, "[DONE]"],
    "vanish": [delta(content="half")],
    "ramble": [delta(content="on and on"), "wait"],
}


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(json.dumps({"data": [{"id": "first"}, {"id": "second"}]}) if self.path == "/v1/models" else "<html>")

    def do_POST(self):
        self.server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        said = body["messages"][-1]["content"]
        self.send(": a comment\n\n")
        for event in SCRIPTS.get(said, [delta(content=said.upper()), "[DONE]"]):
            if event == "wait":
                self.rfile.read()
                self.server.hung_up.set()
            else:
                self.wfile.write(f"data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode())

    def send(self, text):
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.bodies, server.hung_up = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.history = lambda: [message["content"] for message in server.bodies[-1]["messages"]]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_with_a_real_server(tiny):
    defaults = {"temperature": 0, "max_new_tokens": 6}
    with thread_server(tiny, api_key="key", max_model_len=256, override_generation_config=defaults) as server:
        url, messages, answers = f"{server.url}/v1/", [{"role": "system", "content": "be brief"}], []
        for said in ("one", "two"):
            messages.append({"role": "user", "content": said})
            reply = server.post("/v1/chat/completions", {"messages": messages}, {"Authorization": "Bearer key"})
            answers.append(reply["choices"][0]["message"]["content"])
            messages.append({"role": "assistant", "content": answers[-1]})
        typed = b"\xef\xbb\xbfone\r\n\r\n" + b"x" * 300 + b"\ntwo"
        status, out, err = chat(url, "--system-prompt", "be brief", typed=typed, VLLM_API_KEY="key")
        assert (status, out) == (1, "".join(f"{_escape_controls(answer)}\n" for answer in answers))
        assert "answered 400" in err
        assert "cut short" in err
        assert chat(url, "-q", "one", "--api-key", "key", OPENAI_API_KEY="wrong")[0] == 0
        status, _, err = chat(url, "-q", "one")
        assert status == 1
        assert "--api-key" in err


def test_reasoning_is_shown_apart_and_not_sent_back(scripted):
    assert chat(scripted.url, typed=b"think\nmore\n") == (0, "yes\nMORE\n", "[reasoning] so\\x1b[2J then\n")
    assert scripted.bodies[-1]["model"] == "first"
    assert scripted.bodies[-1]["messages"][1] == {"role": "assistant", "content": "yes"}


def test_control_characters_are_shown_and_not_obeyed(scripted):
    shown = "a\\x1b]0;title\\x07\\x9b2J\\x08\n\té?\n"
    assert chat(scripted.url, "--quick", "escape", "--model-name", "second") == (0, shown, "")
    assert scripted.bodies[-1]["model"] == "second"


def test_a_reply_that_fails_halfway_is_not_kept(scripted):
    status, out, err = chat(scripted.url, typed=b"fail\nvanish\nhello\n")
    assert (status, out, scripted.history()) == (1, "half\nhalf\nHELLO\n", ["hello"])
    assert "it broke\\x1b[H" in err
    assert "broke off" in err


def test_a_wrong_url_is_one_line(scripted):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        for url in (f"http://{address}/v1", address, scripted.url.removesuffix("/v1")):
            status, out, err = chat(url, "--model-name", "m")
            assert (status, out, err.count("\n")) == (1, "", 1)
            assert "--url" in err


def test_at_a_terminal(scripted):
    keyboard, terminal = pty.openpty()
    line = ["setsid", "--ctty", *CHAT, "--url", scripted.url]  # or Ctrl-C would signal nobody
    screen = bytearray()

    def after(shown, typed):
        def is_shown():
            if is_readable(keyboard):
                screen.extend(os.read(keyboard, 4096))
            return shown in screen

        wait_until(is_shown)
        del screen[: screen.index(shown) + len(shown)]
        # readline hears of a signal only while it sleeps, waiting for a key.
        wait_until(lambda: Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2].startswith("S"))
        os.write(keyboard, typed)

    with subprocess.Popen(line, stdin=terminal, stdout=terminal, stderr=terminal, env=ENVIRONMENT) as process:
        try:
            after(b"> ", b"amble\x01r\n")  # Ctrl-A goes to the start of the line
            after(b"on and on", b"\x03")
            assert scripted.hung_up.wait(60)
            after(b"> ", b"never mind")
            after(b"never mind", b"\x03")
            after(b"> ", b"stop\n")
            after(b"STOP", b"")
            after(b"> ", b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    assert scripted.history() == ["ramble", "on and on", "stop"]


@pytest.mark.parametrize("command", [[], ["chat"], ["run-batch"]])
def test_help_imports_nothing_heavy(command):
    line = [sys.executable, "-X", "importtime", "-m", "monoserve", *command, "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(" ".join(["usage: monoserve", *command]))
    assert "argparse" in done.stderr
    assert "torch" not in done.stderr
    assert "aiohttp" not in done.stderr
