"""The benchmark commands, against real servers. No test depends on how long anything takes."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench.__main__ import COMMANDS, main
from bench.checkpoint import write_checkpoint
from bench.compare.results import Entry, Results
from bench.harness import load, servers
from bench.harness.calls import port_is_open
from bench.shapes import SHAPES
from bench.workloads import WORKLOADS, ClosedLoop
from tests.checkpoints import VOCAB, make_checkpoint
from tests.servers import command_server, wait_until
from tests.test_bench_features import free_ports

ROOT = Path(__file__).parents[1]


class Bench:
    """Each of its servers has a child, as vLLM does, and leaves a trace of each start."""

    def __init__(self, folder, model):
        self.port = free_ports(2)[0]
        self.url, self.out, self.trace = f"http://127.0.0.1:{self.port}/v1", folder / "out", folder / "trace"
        self.common = [str(self.out), "--url", self.url, "--vocab-size", str(VOCAB), "--model", f"tiny={model}"]
        self.trace.touch()

    def server(self, name, body=None, child="sleep 900"):
        serve = f"{shlex.quote(sys.executable)} -m monoserve serve {{model}} --device cpu --port {{port}}"
        script = f"""
            {child} &
            mkdir "$TRITON_CACHE_DIR" 2>/dev/null && cache=empty || cache=filled
            echo {name} $cache $$ $! {{cache}} "$VLLM_CACHE_ROOT" >> {self.trace}
            {body or f"exec {serve} --num-gpu-blocks-override 64"}"""
        return ["--server", f"{name}={shlex.join(['sh', '-c', script])}"]

    def run(self, *arguments):
        return main(["compare", *self.common, *map(str, arguments)])

    def starts(self):
        return [line.split() for line in self.trace.read_text().splitlines()]

    def results(self):
        return Results.read(self.out / "results.json")

    def cells(self):
        """The table's figures, by row and label."""
        lines = [line[1:-1].split("|") for line in (self.out / "results.md").read_text().split("\n") if "| " in line]
        table, row = {}, None
        for name, _, label, *cells in ([cell.strip() for cell in line] for line in lines):
            row = name.strip("`") or row
            table[row, label] = cells
        return table

    def chart_texts(self):
        return [node.text for node in ElementTree.parse(self.out / "results.svg").iterfind(".//{*}text")]

    def assert_nothing_left(self):
        assert self.starts()
        assert not [pid for start in self.starts() for pid in start[2:4] if is_running(pid)]
        assert not port_is_open(self.url)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Has the tokenizer that chats need. Its embeddings are untied, since tied random weights repeat one token."""
    sizes = {"vocab_size": VOCAB, "eos_token_id": VOCAB - 1, "num_hidden_layers": 1, "max_position_embeddings": 1024}
    sizes |= {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    write_checkpoint(folder := tmp_path_factory.mktemp("tiny"), SHAPES["qwen3-8b"] | sizes, merges=True)
    return folder


@pytest.fixture
def bench(tiny, tmp_path, monkeypatch):
    most = {"streams": 4, "requests": 4, "agents": 3, "turns": 2, "prompts": 2, "samples": 2, "seconds": 0.3}
    for name, workload in WORKLOADS.items():
        small = workload.stretched(0.01)
        changes = {key: min(getattr(small, key), limit) for key, limit in most.items() if hasattr(small, key)}
        changes |= {"tokens_out": min(workload.tokens_out, 8)} if hasattr(small, "tokens_out") else {}
        monkeypatch.setitem(WORKLOADS, name, replace(small, **changes))
    return Bench(tmp_path, tiny)


def write_results(bench, figures, card=None):
    results = Results(card)
    for (name, row), runs in figures.items():
        workload = WORKLOADS[row].parameters()
        results.put(Entry(name, "tiny", row, "serve", None, "2000-01-01T00:00:00+00:00", 2, workload, runs))
    bench.out.mkdir(exist_ok=True)
    results.write(bench.out / "results.json")


def test_the_whole_table_and_then_one_row(bench, tiny):
    assert bench.run(*bench.server("ours"), *bench.server("peer"), "--repeat", 2) == 0
    bench.assert_nothing_left()
    starts = bench.starts()
    assert [start[:2] for start in starts] == [[n, cache] for n in ("ours", "peer") for cache in ("empty", "filled")]
    assert all(Path(vllm_cache).parent == Path(cache) and not Path(cache).exists() for *_, cache, vllm_cache in starts)
    before = bench.results()
    assert {e.row: len(e.runs) for e in before.entries} == {"start": 1} | dict.fromkeys(WORKLOADS, 2)
    cells = bench.cells()
    assert cells.pop(("Row", "Figure")) == ["tiny: ours", "tiny: peer", "Times better"]
    assert not {"-", "failed"} & {cell for line in cells.values() for cell in line}
    assert {"throughput: ms for /health, p99", "Times better: ours against peer"} <= set(bench.chart_texts())
    assert "URL" in (bench.out / "logs/peer@tiny.log").read_text()

    assert bench.run(*bench.server("peer"), "--rows", "chat", "--model", f"other={tiny}") == 0
    assert len(bench.starts()) == len(starts) + 2
    after = bench.results()
    changed = [(e.server, e.model, e.row, len(e.runs)) for e in after.entries if e not in before.entries]
    assert changed == [("peer", "tiny", "chat", 1), ("peer", "other", "chat", 1)]
    assert (after.servers, len(after.entries)) == (["ours", "peer"], len(before.entries) + 1)
    assert bench.cells()["latency", "ms a token"] == [*cells["latency", "ms a token"], "-", "-", "-"]
    assert "other" in bench.chart_texts()


def test_side_by_side_servers_start_once_and_take_turns_with_the_same_requests(bench, monkeypatch):
    runs = []

    def note(target, workload, timeout, seed):
        assert len(bench.starts()) == 2 and all(is_running(start[2]) for start in bench.starts())
        runs.append((target.url, workload, seed))
        return load.measure(target, workload, timeout, seed)

    monkeypatch.setattr("bench.compare.trial.measure", note)
    serve = f"{shlex.quote(sys.executable)} -m monoserve serve {{model}} --device cpu --port {{port}}"
    commands = [
        word for n in ("ours", "peer") for word in bench.server(n, f"exec {serve} --kv-cache-memory-bytes {{kv_bytes}}")
    ]
    flags = ["--side-by-side", "--kv-gib", 2**-8, "--rate", 20, "--stretch", 2, 1, "--rows", "agents", "arrivals"]
    assert bench.run(*commands, *flags) == 0
    bench.assert_nothing_left()
    assert [url for url, *_ in runs] == [bench.url, f"http://127.0.0.1:{bench.port + 1}/v1"] * 4
    assert [run[1:] for run in runs[::2]] == [run[1:] for run in runs[1::2]] and len({run[2] for run in runs}) == 4
    assert "4,096 tokens" in (bench.out / "logs/peer@tiny.log").read_text()  # of 1 KiB each
    plain, stretched = (bench.out / "results.md").read_text().split("At 2 times the lengths")
    assert "3 share 120;" in plain and "3 share 240;" in stretched and "20 a second" in plain
    assert all("48 agents" in (bench.out / name).read_text() for name in ("headlines.svg", "headlines-x2.svg"))


def test_the_llm_class_adds_its_rows(bench, tiny):
    settings = json.dumps({"device": "cpu", "num_gpu_blocks_override": 64})
    arguments = ["offline", "ours=monoserve", f"tiny={tiny}", "--settings", settings, "--results", str(bench.out)]
    assert main([*arguments, "--stretch", "1", "20"]) == 1  # the second is beyond the model's context
    outcomes = [(e.row, e.stretch, len(e.runs), bool(e.error)) for e in bench.results().entries]
    rows = ("agents-llm", "agents-chat-llm")
    assert outcomes == [*((row, 1, 1, False) for row in rows), *((row, 20, 0, True) for row in rows)]
    assert "`agents-chat-llm` | 3 share 120;" in (bench.out / "results.md").read_text()


def test_streams_run_through_async_llm(bench, tiny, capsys):
    settings = json.dumps({"device": "cpu", "num_gpu_blocks_override": 64})
    assert not main(["streams", "monoserve", str(tiny), "--settings", settings])
    runs = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [run["kind"] for run in runs] == ["cumulative", "delta", "final_only"]
    assert runs[0]["tokens_per_output"] < runs[2]["tokens_per_output"] and runs[2]["gap_p99_ms"] is None


def test_each_api_is_timed_against_completions_of_the_same_prompts(bench, tiny, capsys):
    with command_server(tiny, "--device", "cpu", "--num-gpu-blocks-override", 128) as running:
        assert not main(["apis", "--url", f"{running.url}/v1", "--vocab-size", str(VOCAB), "--repeat", "1"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["api"] for row in rows] == 2 * ["completions", "chat/completions", "responses", "messages"]
    assert all(row["percent_of_completions"] for row in rows) and rows[0]["tokens_in"] < rows[4]["tokens_in"]


def test_ratios_are_above_one_where_the_first_server_wins(bench):
    def runs(*rates, first_token_ms=None):
        others = {"first_token_ms": first_token_ms, "health_p99_ms": None, "gap_p99_ms": 1}
        return [{"output_tokens_per_s": rate} | others for rate in rates]

    figures = {("ours", "chat"): runs(100, 3000, 3100, first_token_ms=40), ("ours", "sampled"): runs(900)}
    figures |= {("peer", "chat"): runs(1000, first_token_ms=10), ("ours", "throughput"): runs(1000)}
    write_results(bench, figures)
    assert bench.run("--render") == 0
    cells, chart = bench.cells(), (bench.out / "results.svg").read_bytes()
    assert cells["chat", "output tokens/s"] == ["3,000", "1,000", "3.00"]
    assert cells["chat", "ms to the first token"] == ["40.0", "10.0", "0.25"]
    assert cells["sampled", "loss against `throughput`"] == ["10.0%", "-", ""]
    assert {"3.00", "0.25"} <= set(bench.chart_texts())
    bench.run("--render", "--first", "peer")
    assert bench.cells()["chat", "ms to the first token"] == ["10.0", "40.0", "4.00"]
    bench.run("--render", "--first", "ours")
    assert (bench.out / "results.svg").read_bytes() == chart
    headlines = (bench.out / "headlines.svg").read_text()
    assert "64 chats: tokens/s" in headlines and "sampled" not in headlines

    results = bench.results()
    results.find("peer", "tiny", "chat").workload["streams"] += 1
    results.write(bench.out / "results.json")
    bench.run("--render")
    assert bench.cells()["chat", "output tokens/s"] == ["3,000", "1,000", "-"]


def test_failures_are_recorded_and_the_rest_goes_on(bench, monkeypatch):
    def kill_in_chat(target, workload, *rest):
        if workload == WORKLOADS["chat"]:
            os.kill(int(bench.starts()[-1][2]), signal.SIGKILL)
        return load.measure(target, workload, *rest)

    monkeypatch.setattr("bench.compare.trial.measure", kill_in_chat)
    monkeypatch.setitem(WORKLOADS, "long", ClosedLoop(1, 2000, 8, 1))  # beyond the model's context
    commands = [*bench.server("broken", "echo no luck; exit 3"), *bench.server("mortal")]
    assert bench.run(*commands, "--rows", "latency", "chat", "long", "batch-2") == 1
    bench.assert_nothing_left()
    assert [start[0] for start in bench.starts()] == ["broken", "mortal", "mortal"]
    errors = {(entry.server, entry.row): entry.error for entry in bench.results().entries}
    assert [key for key, error in errors.items() if not error] == [("mortal", "latency"), ("mortal", "batch-2")]
    assert "status 3" in errors["broken", "batch-2"] and "answered 400" in errors["mortal", "long"]
    assert bench.cells()["long", "ms a token"] == ["failed", "failed", "-"]
    assert "failed" in bench.chart_texts()
    assert "no luck" in (bench.out / "logs/broken@tiny.log").read_text()


def test_a_silent_server_that_ignores_sigterm_is_killed(bench, monkeypatch):
    monkeypatch.setattr(servers, "_GRACE_S", 0.2)
    assert bench.run(*bench.server("deaf", "wait", child="trap '' TERM; sleep 900"), "--timeout", 2) == 1
    bench.assert_nothing_left()
    assert {entry.error for entry in bench.results().entries} == {"the server gave no answer in 2 s"}


def test_the_start_row_keeps_only_caches_with_which_a_start_has_succeeded(bench, tmp_path):
    for row, body in (("latency", "exit 1"), ("start", "exit 1"), ("latency", None), ("start", None)):
        bench.run(*bench.server("ours", body), "--caches", tmp_path / "caches", "--rows", row)
    assert [start[1] for start in bench.starts()] == ["empty", "empty", "filled", "filled"]
    cells = bench.cells()
    assert cells["start", "seconds, caches empty"] == ["-"] and float(*cells["start", "seconds, caches filled"]) > 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_the_server_and_keeps_the_finished_rows(bench, number):
    arguments = [*bench.common, *bench.server("ours"), "--rows", "latency", "throughput"]
    with subprocess.Popen(
        ["env", "--default-signal=INT", sys.executable, "-m", "bench", "compare", *arguments], cwd=ROOT
    ) as process:
        try:
            wait_until((bench.out / "results.md").exists)
        finally:
            process.send_signal(number)
    assert process.returncode == 130
    bench.assert_nothing_left()
    assert [(entry.row, entry.error) for entry in bench.results().entries] == [("latency", None)]


def test_a_taken_url_and_another_card_are_refused(bench):
    with socket.create_server(("127.0.0.1", bench.port)), pytest.raises(SystemExit, match="already answers"):
        bench.run(*bench.server("ours"))
    write_results(bench, {}, card="Abacus")
    with pytest.raises(SystemExit, match="measured on Abacus"):
        bench.run(*bench.server("ours"))
    assert not bench.starts()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "either --server or --render"),
        (["--server", "false"], "is not NAME=COMMAND"),
        (["--server", "a=false 'b"], "No closing quotation"),
        (["--server", "a=false", "--server", "a=true"], "a name of its own"),
        (["--server", "a=false", "--model", "second"], "needs {model}"),
        (["--server", "a=false", "--repeat", "0"], "above 0"),
        (["--server", "a=false", "--side-by-side"], "needs {port}"),
        (["--server", "a=false {kv_bytes}"], "give --kv-gib"),
        (["--server", "a=false", "--rate", "1", "2"], "one for each model"),
        (["--server", "a=false", "--stretch", "nan"], "above 0"),
        (["--server", "a=false", "--url", "127.0.0.1"], "is not a URL"),
    ],
)
def test_bad_arguments(bench, capsys, arguments, words):
    with pytest.raises(SystemExit):
        bench.run(*arguments)
    assert words in capsys.readouterr().err


def test_load_on_a_running_server(bench, tiny, monkeypatch, capsys):
    monkeypatch.setitem(WORKLOADS, "chat", ClosedLoop(64, 4, 2, 64))  # enough for several client processes
    monkeypatch.setitem(WORKLOADS, "long", ClosedLoop(1, 4, 2, 1, sampling={"top_p": 2}))
    with command_server(tiny, "--device", "cpu", "--num-gpu-blocks-override", 64) as running:
        flags = ["--url", f"{running.url}/v1", "--vocab-size", str(VOCAB)]
        assert main(["load", "long", "chat", "sampled", *flags]) == 1
    output = capsys.readouterr()
    assert "long failed" in output.err and "top_p" in output.err
    runs = [json.loads(line) for line in output.out.splitlines()]
    assert [(run["workload"], run["health_p99_ms"] is None) for run in runs] == [("chat", True), ("sampled", False)]


def test_the_cpu_comparison(tiny):
    command = [sys.executable, "-m", "bench", "cpu", tiny, "--tokens-in", "8", "--tokens-out", "4", "--repeat", "1"]
    lines = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    assert [line.partition(": monoserve")[0] for line in lines] == ["Batch of 1", "Batch of 16"]


@pytest.mark.parametrize(("part", "figure"), [("loops", "over_sync"), ("plans", "median_us")])
def test_a_pipeline_is_timed(tmp_path, part, figure):
    small = ["--streams", "2", "--ranks", "2", "--tokens-in", "8", "--tokens-out", "4", "--repeat", "1"]
    command = [sys.executable, "-m", "bench", "pipeline", part, make_checkpoint(tmp_path), *small]
    assert json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)[figure] > 0


def test_the_list_of_names_imports_no_benchmark():
    command = [sys.executable, "-X", "importtime", "-m", "bench"]
    done = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True)
    assert all(f"\n  {name} " in done.stdout for name in COMMANDS)
    assert "bench.harness" in done.stderr and "torch" not in done.stderr and "aiohttp" not in done.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_each_name_has_its_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: python -m bench {name} ")
