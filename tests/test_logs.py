"""The log of a real process, in both formats, and the set-up of its spans."""

import json
import logging
import os
import re
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from monoserve import LLM, StartupError
from monoserve.core.settings import SourceSettings
from monoserve.models.checkpoint import find_folder
from monoserve.observe.logs import JsonFormatter, TextFormatter
from monoserve.observe.spans import Spans
from tests.checkpoints import SMOLLM
from tests.servers import Server, wait_until

SERVE = [sys.executable, "-m", "monoserve", "serve"]


def test_a_json_log_is_json_throughout_and_has_each_change_of_state(tiny, trained, tmp_path):
    flags = ["--port=0", "--device=cpu", "--num-gpu-blocks-override=10", "--log-format=json", "--trust-remote-code"]
    path, began = tmp_path / "log", datetime.now(UTC)
    with path.open("w") as file, subprocess.Popen([*SERVE, tiny, *flags], stdout=file, stderr=file) as process:
        try:
            wait_until(lambda: process.poll() is not None or re.search(r'"Ready".*\n', path.read_text()))
            server = Server(json.loads(path.read_text().splitlines()[-1])["url"].removesuffix("/v1"))
            server.post("/v1/completions", {"prompt": "a"})
            for route in ("/pause?mode=keep", "/resume", "/sleep?level=2", "/wake_up?tags=weights"):
                server.post(route)
            assert server.call("/resume", b"")[0] == 409
            server.post("/update_weights_from_disk", {"model_path": str(trained), "weight_version": "v7"})
            server.post("/wake_up")
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
    entries = [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]  # a progress bar would not parse
    assert all(began.timestamp() - 1 < datetime.fromisoformat(entry["time"]).timestamp() for entry in entries)
    said = [re.sub(r" took [\d.]+ s", "", f"{entry['level']} {entry['message']}") for entry in entries]
    assert said[0].startswith("WARNING --trust-remote-code changes nothing here")
    assert [line for line in said[said.index("INFO Ready") + 1 :] if not re.search(" running, |GB/s", line)] == [
        "INFO Pause (mode keep). The weight version is 'default', and steps wait for scheduling",
        "INFO Resume. The weight version is 'default', and steps run",
        "INFO Sleep at level 2 (mode keep). The weight version is 'default', and steps wait for weights, kv_cache, "
        "scheduling",
        "INFO Wake of weights. The weight version is 'default', and steps wait for kv_cache, scheduling",
        "WARNING Resume has failed. The weight version is 'default', and steps wait for kv_cache, scheduling",
        "INFO Refused",
        "INFO Weight update. The weight version is 'v7', and steps wait for kv_cache, scheduling",
        "INFO Wake of everything. The weight version is 'v7', and steps run",
        "INFO Shutting down on a signal. Open requests: 0, which get 30 s (--shutdown-timeout)",
        "INFO Stopped. Requests that were cut short: 0",
    ]


def test_the_level_may_be_warn_as_trainers_spell_it(tiny):
    flags = ["--port=0", "--trust-remote-code", "--ssl-keyfile=key"]
    environment = os.environ | {"VLLM_LOGGING_LEVEL": "WARN"}
    done = subprocess.run([*SERVE, tiny, *flags], capture_output=True, text=True, env=environment)
    assert [line.split()[1] for line in done.stderr.splitlines()] == ["WARNING", "ERROR"]


def test_a_level_hides_lesser_lines_and_an_error_has_its_time(tiny):
    flags = ["--port=0", "--trust-remote-code", "--log-level=ERROR", "--ssl-keyfile=key"]
    done = subprocess.run([*SERVE, tiny, *flags], capture_output=True, text=True)
    assert re.fullmatch(
        r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z ERROR monoserve: --ssl-keyfile needs .*\n", done.stderr
    )


def test_a_field_cannot_forge_another_field_or_line():
    fields = {"id": 'a status=500 "\n\x1b\u2028', "status": 200}
    about = {"name": "asyncio", "levelname": "INFO", "msg": "Request", "created": 1.5, "msecs": 500, "fields": fields}
    line = TextFormatter().format(record := logging.makeLogRecord(about))
    assert line == r'1970-01-01T00:00:01.500Z INFO asyncio: Request id="a status=500 \"\n\u001b\u2028" status=200'
    [line] = JsonFormatter().format(record).splitlines()
    assert json.loads(line).items() >= fields.items()


def test_a_download_draws_no_bar_into_a_file(capfd):
    assert (find_folder(SMOLLM, ["config.json"], SourceSettings()) / "config.json").exists()
    assert "Fetching" not in capfd.readouterr().err


def test_an_llm_leaves_logging_to_its_program(tiny, capfd):
    def set_up():
        return [(logger.level, logger.handlers[:]) for logger in (logging.getLogger(), logging.getLogger("monoserve"))]

    before = set_up()
    with LLM(tiny, device="cpu", num_gpu_blocks_override=8) as llm:
        llm.generate("a")
        llm.sleep()
    assert set_up() == before and capfd.readouterr().err == ""
    for keyword in ({"log_format": "json"}, {"otlp_traces_endpoint": "localhost:4317"}):
        with pytest.raises(StartupError, match=f"^{next(iter(keyword))} is for"):
            LLM(tiny, **keyword)


def test_spans_that_cannot_be_sent_stop_start_up(monkeypatch):
    for protocol, message in {"http/json": "choose grpc or http/protobuf", "http/protobuf": "must be a URL"}.items():
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
        with pytest.raises(StartupError, match=message):
            Spans("127.0.0.1:4317")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    with pytest.raises(StartupError, match=r"install monoserve\[otel\]"):
        Spans("127.0.0.1:4317")


def test_a_collectors_key_stays_out_of_the_log_if_its_header_is_malformed(tmp_path):
    flags = ["--port=0", "--otlp-traces-endpoint=127.0.0.1:4317"]  # with no model, it stops before any span
    environment = os.environ | {"OTEL_EXPORTER_OTLP_HEADERS": "Authorization: Bearer zebra"}
    done = subprocess.run([*SERVE, tmp_path, *flags], capture_output=True, text=True, env=environment)
    assert "zebra" not in done.stderr and "OTEL_EXPORTER_OTLP_HEADERS" in done.stderr
