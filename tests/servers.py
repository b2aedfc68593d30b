"""Real servers on loopback: as the command, or on a thread so that a test can also look inside."""

import asyncio
import functools
import json
import select
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from monoserve.api.access import Access
from monoserve.api.app import make_app
from monoserve.api.connection import accept
from monoserve.api.listener import bind, load_certificate, url_of
from monoserve.api.server import make_runner
from monoserve.api.service import Service
from monoserve.core.flags import make_settings
from monoserve.engine.build import LoadedModel
from tests.engines import load


@dataclass
class Server:
    url: str
    model: LoadedModel | None = None
    process: subprocess.Popen | None = None
    banner: str = ""

    def client(self, api_key="none"):
        import openai  # not at the top: GPU tests run without it

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)

    def open(self, path, body=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            return urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers or {}), timeout=120)
        except urllib.error.HTTPError as error:
            return error

    def call(self, path, body=None, headers=None):
        """The status, and the JSON or the list of a stream's events."""
        with self.open(path, body, headers) as response:
            text = response.read().decode()
            if response.headers["Content-Type"] != "text/event-stream":
                return response.status, json.loads(text or "null")
            *events, done, rest = text.split("\n\n")
            assert (done, rest) == ("data: [DONE]", "")
            return response.status, [json.loads(event.removeprefix("data: ")) for event in events]

    def post(self, path, body=b"", headers=None):
        """The JSON of a call that must succeed."""
        status, reply = self.call(path, body, headers)
        assert status == 200, reply
        return reply

    def refusal(self, path, body=b"", headers=None):
        """The status and the message of a call that must fail."""
        status, reply = self.call(path, body, headers)
        return status, reply["error"]["message"]

    def metrics(self):
        """By name without `vllm:`, followed by the values of any labels but the usual two."""
        with self.open("/metrics") as response:
            lines = [line.rpartition(" ") for line in response.read().decode().splitlines() if line[0] != "#"]
        return {_name_of(series): float(value) for series, _, value in lines}


@functools.cache  # tests poll, and parsing would take longer than anything else they do
def _name_of(series):
    [[sample]] = (family.samples for family in text_string_to_metric_families(f"{series} 0"))
    labels = [value for name, value in sample.labels.items() if name not in ("model_name", "engine")]
    return " ".join([sample.name.removeprefix("vllm:"), *labels])


@contextmanager
def command_server(*arguments, command=(sys.executable, "-m", "monoserve"), port=0, **options):
    line = [*command, "serve", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            banner = "".join(process.stdout.readline() for _ in range(6))
            assert "URL" in banner, f"the server exited with {process.wait()}"
            yield Server(banner.split()[-1].removesuffix("/v1"), process=process, banner=banner)
        finally:
            process.kill()


@contextmanager
def thread_server(folder, bound_as="127.0.0.1", names=("m", "alias"), **settings):
    """It listens on loopback, whatever address its guard is told of."""
    model, loop, stop = load(folder, **settings), uvloop.new_event_loop(), asyncio.Event()
    server_settings = make_settings(settings).server
    access, tls = Access(server_settings, bound_as), load_certificate(server_settings)
    listener = bind("127.0.0.1", 0)
    listener.listen()

    async def main():
        runner = make_runner(make_app(Service(model, names, str(folder), server_settings), access), 1)
        await runner.setup()
        async with model.engine.running():
            port = await accept(runner, listener, server_settings.client_timeout, tls)
            await stop.wait()
        port.close()
        await runner.cleanup()

    server = Server(url_of(listener, tls), model)
    thread = threading.Thread(target=loop.run_until_complete, args=[main()])
    thread.start()
    try:
        yield server
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        loop.close()
        model.close()


def is_readable(file, wait_s=0):
    poll = select.poll()  # select.select refuses a descriptor above 1,023
    poll.register(file, select.POLLIN)
    return bool(poll.poll(wait_s * 1000))


def children(pid):
    return [child for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def has_ended(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
