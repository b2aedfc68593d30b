"""`monoserve run-batch`, in this process unless a test is about signals or limits."""

import errno
import fcntl
import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from monoserve.api.errors import MAX_BODY_BYTES
from monoserve.api.job import Job
from monoserve.api.service import Service
from monoserve.commands import run_batch
from monoserve.commands.batch.lines import Lines
from monoserve.commands.batch.results import Results
from monoserve.commands.process import STOP_SIGNALS
from monoserve.core.errors import EngineStopped, GenerationFailed, StartupError
from monoserve.core.flags import make_settings
from monoserve.engine.build import load_model
from tests.servers import wait_until

FLAGS = {"device": "cpu", "num_gpu_blocks_override": 64, "max_num_seqs": 4, "served_model_name": "m"}


def request(custom_id, url="/v1/completions", **body):
    body = ({"prompt": "a", "max_tokens": 2} if url == "/v1/completions" else {}) | body
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(line, ensure_ascii=False).encode()


class Batch:
    def __init__(self, folder, model):
        self.input, self.output, self.model = folder / "in.jsonl", folder / "out.jsonl", str(model)
        self.services = []

    def load(self, settings):
        self.services.append(Service(load_model(settings), settings.model_names, self.model, settings.server))
        return self.services[-1]

    def write(self, *lines):
        self.input.write_bytes(b"".join(line + b"\n" for line in lines))

    def settings(self, **flags):
        return make_settings({"model": self.model} | FLAGS | flags)

    def run(self, **flags):
        return run_batch.run(self.settings(**flags), self.input, self.output)

    def results(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def succeeded(self):
        return sorted(result["custom_id"] for result in self.results() if not result["error"])

    def failures(self):
        failed = [result for result in self.results() if result["error"]]
        return sorted((each["error"]["line"], each["error"]["code"], each["custom_id"]) for each in failed)

    def assert_refused(self, words, **flags):
        before, loads = self.output.read_bytes(), len(self.services)
        with pytest.raises(StartupError, match=words):
            self.run(**flags)
        assert (self.output.read_bytes(), len(self.services)) == (before, loads)

    def start(self, *flags, **options):
        line = [sys.executable, "-m", "monoserve", "run-batch", "-i", self.input, "--output-file", self.output, *flags]
        line += [part for name, value in FLAGS.items() for part in (f"--{name}", str(value))]
        return subprocess.Popen(line, stderr=subprocess.PIPE, text=True, **options)


@pytest.fixture
def batch(tiny, tmp_path, monkeypatch):
    batch, handlers = Batch(tmp_path, tiny), {number: signal.getsignal(number) for number in STOP_SIGNALS}
    monkeypatch.setattr(run_batch, "load_service", batch.load)
    yield batch
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_each_route_answers_whatever_guards_a_server_would_have(batch, reference):
    batch.write(
        request("text", prompt=[5, 6, 7], max_tokens=4, temperature=0, return_token_ids=True, model="m"),
        request("chat", "/v1/chat/completions", messages=[{"role": "user", "content": "a"}], max_tokens=2, n=3),
        request("response", "/v1/responses", input="a", max_output_tokens=16),
    )
    assert batch.run(api_key="secret", max_num_queued_reqs=1, client_timeout=1e-6) == 0
    results = {result["custom_id"]: result for result in batch.results()}
    assert len({result["id"] for result in results.values()}) == 3
    for name, kind in {"text": Completion, "chat": ChatCompletion, "response": Response}.items():
        assert list(results[name]) == ["id", "custom_id", "response", "error"]
        response = results[name]["response"]
        assert list(response) == ["status_code", "request_id", "body"]
        assert (response["status_code"], results[name]["error"]) == (200, None)
        kind.model_validate(response["body"])
    assert results["text"]["response"]["body"]["choices"][0]["token_ids"] == reference.greedy([5, 6, 7], 4)


def test_a_bad_line_fails_alone_and_once(batch):
    batch.write(
        request("a"),
        b'{"custom_id": "torn',
        b"",
        request("latin", prompt="é").decode().encode("latin-1"),
        request(None),
        request("a", prompt="b"),
        request("url", "/sleep"),
        request("stream", stream=True),
        request("refused", max_tokens=-1),
        request("get").replace(b"POST", b"GET"),
        b'{"custom_id": "empty", "url": "/v1/completions"}',
        b"[]",
        b'{"body": ' + b"[" * 100_000,
        request("huge", prompt="a" * MAX_BODY_BYTES),
        request("z"),
    )
    assert batch.run() == 0
    assert batch.succeeded() == ["a", "z"]
    assert batch.failures() == [
        (2, "invalid_json_line", None),
        (4, "invalid_json_line", None),
        (5, "invalid_custom_id", None),
        (6, "duplicate_custom_id", None),
        (7, "invalid_url", "url"),
        (8, "invalid_body", "stream"),
        (9, "invalid_request", "refused"),
        (10, "invalid_method", "get"),
        (11, "invalid_body", "empty"),
        (12, "invalid_json_line", None),
        (13, "invalid_json_line", None),
        (14, "invalid_request", "huge"),
    ]
    [refused] = [result for result in batch.results() if result["custom_id"] == "refused"]
    assert refused["response"]["status_code"] == 400
    assert refused["error"]["message"] == "line 9: " + refused["response"]["body"]["error"]["message"]
    before = batch.output.read_bytes()
    assert batch.run() == 0
    assert (batch.output.read_bytes(), len(batch.services)) == (before, 1)


def test_a_value_that_json_lacks_is_named_and_its_line_keeps_its_id(batch):
    values = {"half": rb'"x\ud83d"', "nan": b"NaN", "huge": b"1e999", "id": b"1"}
    lines = [request(name, prompt="?").replace(b'"?"', value) for name, value in values.items()]
    batch.write(*lines[:3], lines[3].replace(b'"id"', rb'"\udc00"'))
    assert batch.run() == 0
    assert [custom_id for *_, custom_id in batch.failures()] == ["half", "nan", "huge", None]
    for result, word in zip(batch.results(), ["surrogate", "NaN", "too large", "surrogate"], strict=True):
        assert word in result["error"]["message"]


def test_how_the_input_was_saved_changes_nothing(batch):
    lines = [request("a\u2028b\x85", prompt="c\u2028d", echo=True), request("e")]
    batch.write(*lines)
    assert batch.run() == 0
    assert batch.succeeded() == ["a\u2028b\x85", "e"]
    before, escaped = batch.output.read_bytes(), json.dumps(json.loads(lines[0]), separators=(",", ":")).encode()
    batch.input.write_bytes(b"\xef\xbb\xbf\r\n" + lines[1] + b"\r\n \r\n\xef\xbb\xbf" + escaped)
    assert batch.run() == 0
    assert (batch.output.read_bytes().splitlines(), len(batch.services)) == (before.splitlines()[::-1], 1)
    batch.input.write_text(lines[1].decode(), "utf-16")
    batch.assert_refused("save it as UTF-8")


def test_a_run_resumes_from_an_output_cut_anywhere(batch):
    batch.write(b"oops", request("a"), request("b"), request("c", n=0))
    batch.run()
    whole = batch.output.read_bytes()
    first, second, *_ = whole.splitlines(keepends=True)
    for cut in (0, 3, len(first), len(first) + 40, len(first + second) - 1, len(whole) - 2):
        batch.output.write_bytes(whole[:cut])
        assert batch.run() == 0
        assert batch.output.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut + 1) + 1])
        assert batch.succeeded() == ["a", "b"]
        assert batch.failures() == [(1, "invalid_json_line", None), (4, "invalid_request", "c")]


def test_a_mended_line_or_another_flag_replaces_a_failure(batch, tmp_path):
    batch.output.symlink_to(real := tmp_path / "real.jsonl")
    batch.write(request("a"), request("b")[:-1], request("a"), request("d", model="other"))
    batch.run()
    real.chmod(0o640)
    [kept] = [result for result in batch.results() if not result["error"]]
    batch.write(request("new"), request("a"), request("b"), request("c"), request("d", model="other"))
    assert batch.run() == 0
    assert (batch.succeeded(), batch.failures()) == (["a", "b", "c", "new"], [(5, "invalid_request", "d")])
    assert batch.run(served_model_name="other") == 0
    assert (batch.succeeded(), batch.failures()) == (["a", "b", "c", "d", "new"], [])
    assert kept in batch.results()
    assert batch.output.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl", "real.jsonl"]


def test_a_success_is_never_dropped_or_passed_off_as_another_request_s(batch, trained):
    batch.write(request("a"))
    batch.run()
    batch.write(request("a"), request("b"))
    batch.run()
    batch.assert_refused("another model.* lines 1, 2;", model=str(trained))
    batch.write(request("b"))
    batch.assert_refused("line 1;")
    batch.write(request("a"), request("b", max_tokens=5, ignore_eos=True))
    batch.assert_refused("line 2; .* delete those results")
    batch.output.write_bytes(batch.output.read_bytes().splitlines()[0])
    assert batch.run() == 0
    assert batch.results()[1]["response"]["body"]["usage"]["completion_tokens"] == 5


def test_paths_are_checked_and_no_file_is_harmed(batch, tmp_path):
    with pytest.raises(StartupError, match=r"cannot read .*in\.jsonl"):
        batch.run()
    batch.write(b"")
    with pytest.raises(StartupError, match="is empty"):
        batch.run()
    assert not batch.output.exists()
    batch.write(request("theirs", "/nowhere"))
    assert batch.run() == 0
    batch.write(request("a"))
    batch.assert_refused("is not the output of")
    for content in (b"my notes", b"my notes\n", b'{"id": 1}\n', batch.input.read_bytes()):
        batch.output.write_bytes(content)
        batch.assert_refused("line 1 is not a result")
    batch.output.unlink()
    batch.output.hardlink_to(batch.input)
    batch.assert_refused("is the input")
    for batch.output, words in [(tmp_path, "not a plain file"), (tmp_path / "typo/out.jsonl", "cannot write")]:
        with pytest.raises(StartupError, match=words):
            batch.run()
    assert not batch.services


def test_failures_without_an_id_neither_claim_an_output_nor_block_a_mended_line(batch):
    batch.write(request("theirs", "/nowhere")[:-1])
    assert batch.run() == 0
    batch.write(request("theirs", "/nowhere"), b"oops")
    assert batch.run() == 0
    assert batch.failures() == [(1, "invalid_url", "theirs"), (2, "invalid_json_line", None)]
    batch.write(request("a"), b"oops")
    batch.assert_refused("is not the output of")


def test_a_file_system_without_locks(batch, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    batch.write(b"oops")
    batch.output.write_bytes(b'{"id')
    assert batch.run() == 0
    assert batch.failures() == [(1, "invalid_json_line", None)]


@pytest.mark.parametrize("torn", [b"", b'{"id'])
def test_a_second_run_on_one_output_is_refused(batch, torn):
    batch.write(request("a"))
    batch.output.write_bytes(torn)  # so the first run replaces the file that it has locked
    with closing(Lines(batch.input)) as lines, closing(Results(batch.output, lines, batch.settings())):
        batch.assert_refused("another run is writing")
    assert batch.run() == 0


def test_the_server_s_failures_are_not_final(batch, monkeypatch):
    batch.write(request("a"), request("b", prompt="cursed"))
    with pytest.raises(EngineStopped, match="broken on purpose"):
        batch.run(engine_loop="tests.loops:BrokenLoop")
    assert batch.results() == []

    def tokenize(job, room, original=Job.tokenize):
        if job.input.each == ["cursed"]:
            raise GenerationFailed("bad luck")
        return original(job, room)

    with monkeypatch.context() as patch:
        patch.setattr(Job, "tokenize", tokenize)
        assert batch.run() == 1
    assert (batch.succeeded(), batch.failures()) == (["a"], [(2, "server_error", "b")])
    assert batch.run() == 0
    assert (batch.succeeded(), batch.failures()) == (["a", "b"], [])


def test_the_engine_is_kept_full_and_no_fuller(batch, monkeypatch):
    loads, add = [], Results.add_reply

    def add_reply(*arguments):
        scheduler = batch.services[0].model.engine.scheduler
        loads.append((len(scheduler.table.running), len(scheduler.table.running) + scheduler.table.num_waiting))
        add(*arguments)

    monkeypatch.setattr(Results, "add_reply", add_reply)
    batch.write(*(request(str(i), max_tokens=5 + i % 7, ignore_eos=True) for i in range(30)))
    assert batch.run() == 0
    running, inside = map(max, zip(*loads, strict=True))
    assert running == 4 < inside <= 8


def test_a_signal_a_kill_and_a_full_disk_each_leave_what_the_next_run_resumes(batch):
    names = [f"{i:03}" for i in range(200)]
    batch.write(b"oops", *map(request, names))
    slowly, kept = [batch.model, "--engine-loop", "tests.loops:CrawlingLoop"], b""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with batch.start(*slowly) as process:
            wait_until(lambda kept=kept: batch.output.exists() and batch.output.stat().st_size > len(kept) + 2000)
            process.send_signal(number)
            report = process.stderr.read()
        assert process.returncode == (143 if number == signal.SIGTERM else -9)
        assert number == signal.SIGKILL or ("Running" in report and "left to do" in report)
        assert "Traceback" not in report
        assert batch.output.read_bytes().startswith(kept)
        kept = batch.output.read_bytes()

    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(StartupError, match=r"cannot write .* again"):
        add = Results.add_reply

        def add_reply(*arguments):
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(kept) + 2000, usual[1]))
            try:
                add(*arguments)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, usual)

        patch.setattr(Results, "add_reply", add_reply)
        batch.run()
    assert 1 < len(batch.succeeded()) < 200

    assert batch.run() == 0
    assert set(kept.splitlines()) < set(batch.output.read_bytes().splitlines())
    assert [result["custom_id"] for result in batch.results()] == [None, *names]
    assert (batch.succeeded(), batch.failures()) == (names, [(1, "invalid_json_line", None)])
    with batch.start("--model", batch.model, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as process:
        report = process.stderr.read()
    assert process.returncode == 0
    assert "200 succeeded and 1 failed" in report
    assert "torch" not in report
