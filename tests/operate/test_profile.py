"""The profiler, over HTTP."""

import gzip
import http.client
import json
import resource
import time
from pathlib import Path

import pytest

from monoserve.core.errors import StartupError
from monoserve.observe import profiler, recorders
from monoserve.observe.trace import Trace
from tests.checkpoints import make_checkpoint, random_tokens
from tests.engines import load
from tests.operate.traffic import PROMPT, begin, complete, in_background, tokens_of
from tests.servers import thread_server, wait_until


def read_trace(path):
    return json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]


def labels_in(events):
    return [event["name"] for event in events if event.get("cat") == "user_annotation"]


def status(server):
    return server.post("/profile", None)


def test_a_profile_says_where_the_time_went(server, reference):
    running = begin(server, stop="never said")  # so that every token is delivered, as in a stream
    reply = server.post("/profile?steps=5&prefix=slow-step")
    assert tokens_of(running.result()) == reference.greedy(PROMPT, 150)
    assert Path(reply["trace"]).name.startswith("slow-step_rank0.")
    with server.open(reply["url"].removeprefix(server.url)) as response:
        assert response.read() == Path(reply["trace"]).read_bytes()
    events, summary = read_trace(reply["trace"]), reply["summary"]
    labels = labels_in(events)
    assert sum(name.startswith("step ") and name.endswith(": 1 rows, 1 tokens") for name in labels) == 5
    for name in ("launch", "commit", "compute: forward", "compute: sample", "copy: download"):
        assert labels.count(name) == 5
    assert {"plan", "deliver"} <= set(labels)
    rows = {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert {"event loop", "compute stream", "copy stream"} <= rows
    assert (reply["steps"], summary["steps"], reply["stopped_by"]) == (5, 5, "steps")
    assert 0 < summary["gpu_idle_share"] < 1
    assert min(summary["host_ms_per_step"].values()) > 0
    assert 0 < sum(kernel["share"] for kernel in summary["top_kernels"]) < 1.001
    assert set(reply["pause_seconds"]) == {"start", "stop", "export"}
    assert (status(server)["state"], status(server)["traces"][-1]) == ("idle", reply)
    assert (
        summary["top_kernels"][0]["name"]
        in Path(reply["trace"]).with_name("slow-step_rank0.profiler_out.txt").read_text()
    )


def test_the_summary_of_a_known_trace():
    def event(cat, name, tid, ts, dur):
        return {"cat": cat, "name": name, "pid": int(tid == 1), "tid": tid, "ts": ts * 1000, "dur": dur * 1000}

    labels = [("step 1", 0, 1), ("launch", 0, 1), ("step 2", 1, 1), ("launch", 1, 1), ("commit", 18, 2)]
    events = [event("user_annotation", name, 1, start, length) for name, start, length in labels]
    events += [
        event("gpu_user_annotation", "compute: forward", 7, 1, 9),
        event("gpu_user_annotation", "copy: x", 8, 6, 1),
    ]
    events += [
        event("kernel", *rest) for rest in [("a", 7, 1, 4), ("b", 7, 3, 3), ("a", 7, 10, 5), ("other", 9, 0, 20)]
    ]
    events += [event("gpu_memcpy", "down", 8, 12, 1), event("gpu_memcpy", "down", 8, 16, 1)]
    assert Trace(json.dumps({"traceEvents": events}).encode()).summary() == {
        "steps": 2,
        "seconds": 0.02,
        "gpu_ms_per_step": 5,
        "gpu_idle_share": 0.5,
        "host_ms_per_step": {"plan": 0, "launch": 1, "commit": 1, "deliver": 0, "total": 2},
        "copy_overlap_share": 0.5,
        "top_kernels": [
            {"name": "a", "calls": 2, "ms": 9, "share": 0.9},
            {"name": "b", "calls": 1, "ms": 1, "share": 0.1},
        ],
    }


def test_each_round_writes_its_own_trace(server):
    for number, body in enumerate([{"profile_prefix": "one"}, {"profile_prefix": "two", "unknown": 1}, b""]):
        assert server.call("/start_profile", body) == (200, None)
        assert status(server)["state"] == "recording"
        complete(server, [1], 2 + number)
        assert server.call("/stop_profile", b"") == (200, None)
        report = status(server)["traces"][-1]
        assert Path(report["trace"]).name.split(".")[0] == ["one_rank0", "two_rank0", "rank0"][number]
        assert labels_in(read_trace(report["trace"])).count("launch") == 2 + number
        assert report["summary"]["top_kernels"]
    assert server.call("/stop_profile", b"") == (200, None)


def test_delay_and_limit_count_steps_and_each_start_needs_its_stop(server):
    server.post(
        "/start_profile", {"delay_iterations": 3, "max_iterations": 2, "profiler_kwargs": {"record_shapes": True}}
    )
    assert status(server)["state"] == "delayed"
    assert server.refusal("/profile")[0] == 409
    first = server.model.engine._num_steps + 1
    complete(server, [1], 10)
    wait_until(lambda: status(server)["state"] == "idle")
    events = read_trace(status(server)["traces"][-1]["trace"])
    assert [name.split(":")[0] for name in labels_in(events) if name.startswith("step")] == [
        f"step {first + 3}",
        f"step {first + 4}",
    ]
    assert any("Input Dims" in event.get("args", {}) for event in events)
    assert server.refusal("/start_profile")[0] == 409
    server.post("/stop_profile")


def test_a_profile_of_an_idle_or_sleeping_server_ends_too(server):
    server.post("/sleep")
    reply = server.post("/profile?steps=5&seconds=0.05")
    assert (reply["stopped_by"], reply["summary"]["steps"]) == ("seconds", 0)
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/profile?seconds=3000")
    wait_until(lambda: status(server)["state"] == "recording")
    connection.close()
    wait_until(lambda: status(server)["state"] == "idle")


@pytest.mark.parametrize(
    ("device", "kind"),
    [
        *(("cpu", kind) for kind in ("one", "crowd", "scored")),
        *(pytest.param("cuda", kind, marks=pytest.mark.gpu) for kind in ("one", "crowd", "scored", "eager")),
    ],
)
def test_a_long_profile_is_capped(tmp_path, device, monkeypatch, kind):
    monkeypatch.setattr(profiler, "MAX_EVENTS", 40_000)
    folder = make_checkpoint(tmp_path / "model", "Qwen3", num_hidden_layers=4, head_dim=16, attention_bias=True)
    settings = {"max_num_seqs": 8, "max_num_batched_tokens": 32, "enforce_eager": kind == "eager"}
    fields = {
        "crowd": {"prompt": [random_tokens(1 + 16 * i, i) for i in range(8)], "max_tokens": 100, "logprobs": 2}
        | {"temperature": 1, "top_p": 0.9, "top_k": 9, "presence_penalty": 1, "min_tokens": 9},
        "scored": {"prompt": [random_tokens(600, i) for i in range(3)], "max_tokens": 0, "echo": True, "logprobs": 1},
    }.get(kind, {"max_tokens": 100})
    with thread_server(
        folder, device=device, profiler_config={"torch_profiler_dir": str(tmp_path)}, **settings
    ) as server:
        server.post("/start_profile")
        running = in_background(complete, server, **fields)
        wait_until(lambda: running.done() or server.model.engine.profiler.state != "recording")
        server.post("/abort_requests")
        running.result()
        server.post("/stop_profile")
        [report] = status(server)["traces"]
    assert report["stopped_by"] == "event cap"
    assert 2_000 < len(read_trace(report["trace"])) <= 40_000


def test_a_slow_start_or_export_is_reported_and_is_no_stall(tiny, tmp_path, monkeypatch):
    for name in ("begin", "end", "export"):
        real = getattr(recorders._TorchRecorder, name)
        monkeypatch.setattr(recorders._TorchRecorder, name, lambda self, real=real: (time.sleep(1.2), real(self)))
    settings = {"stall_timeout": 1, "engine_loop": "tests.loops:SlowLoop"}
    with thread_server(tiny, profiler_config={"torch_profiler_dir": str(tmp_path)}, **settings) as server:
        running = begin(server)
        assert min(server.post("/profile?steps=2")["pause_seconds"].values()) >= 1.2
        assert len(tokens_of(running.result())) == 150


def test_a_profile_that_fails_harms_nothing(server, reference, monkeypatch):
    running = begin(server)
    for name in ("begin", "export", "write"):
        with monkeypatch.context() as patch:
            patch.setattr(recorders._TorchRecorder, name, lambda self: 1 / 0)
            assert server.refusal("/profile?steps=1") == (500, "the profile has failed: division by zero")
    assert server.post("/profile?steps=1")["summary"]["steps"] == 1
    assert tokens_of(running.result()) == reference.greedy(PROMPT, 150)


def test_a_profile_that_cannot_be_written_says_why_and_leaves_nothing(tiny, tmp_path):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with thread_server(tiny, profiler_config={"torch_profiler_dir": str(tmp_path)}) as server:
        server.post("/start_profile")
        complete(server, max_tokens=20)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, usual[1]))
        try:
            status, message = server.refusal("/stop_profile")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert status == 500 and f"cannot write traces to {tmp_path}: File too large" in message
    assert not list(tmp_path.iterdir())


def test_stop_profile_ends_a_profile_early(server):
    taking = in_background(server.post, "/profile?seconds=3000")
    wait_until(lambda: status(server)["state"] == "recording")
    server.post("/stop_profile")
    assert taking.result()["stopped_by"] == "stop_profile"


def test_bad_arguments(server):
    for query in ("steps=0", "steps=1.5", "seconds=nan", "seconds=-1", "prefix=../x", "prefix=", "step=1"):
        assert server.refusal(f"/profile?{query}")[0] == 400
    for body in ({"max_iterations": -1}, {"delay_iterations": "1"}, {"profiler_kwargs": {"with_stack": True}}, b"{"):
        assert server.refusal("/start_profile", body)[0] == 400
    assert server.refusal("/start_profile?max_iterations=1")[0] == 400
    for name in ("nothing", "..%2F..%2Fmodel", "rank0.profiler_out.txt"):
        assert server.refusal(f"/profile/{name}", None)[0] == 404
    assert status(server)["state"] == "idle"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"profiler": "proton"}, "proton"),
        ({"profiler": "cuda"}, "needs a GPU"),
        ({"max_iterations": -1}, "max_iterations"),
        ({"dir": "x"}, "the keys are"),
        ({"torch_profiler_dir": "s3://bucket"}, "local folder"),
        ({"torch_profiler_dir": f"{__file__}/traces"}, "not a writable folder"),
        ({"torch_profiler_with_stack": True}, "without limit"),
    ],
)
def test_a_bad_config_fails_at_start_up(tiny, config, words):
    with pytest.raises(StartupError, match=words):
        load(tiny, profiler_config=config)


@pytest.mark.gpu
def test_the_cuda_kind_leaves_the_trace_to_nsight(tiny):
    with thread_server(tiny, device="cuda", max_num_seqs=2, profiler_config={"profiler": "cuda"}) as server:
        taking = in_background(server.post, "/profile?steps=3")
        wait_until(lambda: status(server)["state"] == "recording")
        complete(server)
        assert [taking.result()[key] for key in ("trace", "url", "steps")] == [None, None, 3]
