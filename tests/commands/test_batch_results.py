"""Which results of `run-batch` hold, their order, and what happens to a line when the server is busy."""

import hashlib
import os
import shutil
from dataclasses import field, make_dataclass, replace
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from monoserve.api.job import Job
from monoserve.commands import run_batch
from monoserve.commands.batch import sending
from monoserve.core.errors import Busy, StartupError
from monoserve.core.settings import SchedulerSettings
from tests.checkpoints import edit_json
from tests.commands.test_run_batch import request
from tests.lora.adapters import make_adapter, serving

VERSION_1 = Path(__file__).with_name("version_1")  # as monoserve 0.1.0 wrote it


def ids(batch):
    return [result["custom_id"] for result in batch.results()]


def nudge(path):
    """Changes one weight, and neither the file's size nor its time."""
    before, tensors = path.stat(), load_file(path)
    next(iter(tensors.values())).view(-1)[-1] += 1
    save_file(tensors, path, metadata={"format": "pt"})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_results_of_dummy_weights_are_not_kept_as_done(batch):
    batch.write(request("a"))
    assert batch.run(load_format="dummy") == 0
    batch.assert_refused("another model.* line 1;")


def test_a_model_is_known_by_the_contents_of_its_files(batch, editable, tmp_path):
    batch.write(request("a"))
    batch.run()
    for number, change in enumerate(
        [
            lambda folder: nudge(max(folder.glob("*.safetensors"))),
            lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1),
            lambda folder: edit_json(folder / "generation_config.json", top_k=1),
            lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"),
        ]
    ):
        change(changed := shutil.copytree(editable, tmp_path / f"model{number}"))
        batch.assert_refused("another model", model=str(changed))
    batch.assert_refused("another model", tokenizer=str(changed))
    assert (batch.run(model=str(editable)), len(batch.services)) == (0, 1)
    batch.output.unlink()
    batch.run(model=str(editable))
    nudge(max(editable.glob("*.safetensors")))
    batch.assert_refused("another model", model=str(editable))


def test_a_name_on_the_hub_is_known_by_the_commit_that_it_leads_to(batch, tiny, trained, tmp_path, monkeypatch):
    def snapshot(name, folder):
        (target := tmp_path / "snapshots" / name).mkdir(parents=True)
        for path in folder.iterdir():
            blob = tmp_path / "blobs" / hashlib.sha256(path.read_bytes()).hexdigest()
            (target / path.name).symlink_to(shutil.copy(path, blob))
        return target

    (tmp_path / "blobs").mkdir()
    commits = {"old": snapshot("old", tiny), "new": snapshot("new", trained)}
    commits[None] = commits["old"]
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, revision, **__: commits[revision])
    batch.write(request("a"))
    batch.run(model="org/model")
    batch.assert_refused("another model", model="org/model", revision="new")
    commits[None] = commits["new"]
    batch.assert_refused("another model", model="org/model")
    assert (batch.run(model="org/model", revision="old"), batch.run(), len(batch.services)) == (0, 0, 1)


def test_an_adapter_that_was_trained_further_voids_its_own_results_alone(batch, tiny, tmp_path):
    flags = serving({"a": (adapter := make_adapter(tmp_path / "adapter", tiny))})
    batch.write(request("base"), request("adapted", model="a"))
    batch.run(**flags)
    nudge(adapter / "adapter_model.safetensors")
    batch.assert_refused("another model or adapter.* line 2;", **flags)


def test_flags_count_unless_they_are_known_to_be_harmless(batch, tmp_path):
    (template := tmp_path / "template.jinja").write_text("{{ messages }}")
    (defaults := tmp_path / "generation_config.json").write_text("{}")
    files = {"chat_template": str(template), "generation_config": str(tmp_path), "dtype": "float32"}
    batch.write(request("a"))
    batch.run(**files)
    for name, value in {
        "dtype": "float16",
        "quantization": "fp8",
        "kv_cache_dtype": "fp8",
        "hf_overrides": {"rope_theta": 5},
        "seed": 0,
        "logprobs_mode": "raw_logits",
        "default_chat_template_kwargs": {"enable_thinking": False},
        "override_generation_config": {"temperature": 0},
        "parse_special_tokens": True,
        "tool_call_parser": "mistral",
        "reasoning_parser": "qwen3",
        "structured_outputs_config": {"disable_any_whitespace": True},
        "hidden_states_layers": 1,
    }.items():
        batch.assert_refused(f"other flags.*--{name.replace('_', '-')}", **files | {name: value})
    later = make_dataclass("Later", [("novel", int, field(default=0))], bases=(SchedulerSettings,), frozen=True)
    assert run_batch.run(replace(batch.settings(**files), scheduler=later()), batch.input, batch.output) == 0
    with pytest.raises(StartupError, match="--novel"):
        run_batch.run(replace(batch.settings(**files), scheduler=later(novel=1)), batch.input, batch.output)
    harmless = {"dtype": "float", "load_format": "safetensors", "max_num_seqs": 2, "block_size": 16, "port": 1}
    harmless |= {"pipeline_parallel_size": 2, "enable_expert_parallel": True}
    harmless |= {"spec_method": "ngram", "max_model_len": 64, "max_logprobs": 50, "request_memory_bytes": "1G"}
    assert (batch.run(**files | harmless), len(batch.services)) == (0, 1)
    for path in (template, defaults):
        path.write_text(f"{(text := path.read_text())} ")
        batch.assert_refused("other flags", **files)
        path.write_text(text)


def test_the_context_length_counts_for_what_it_cut_short(batch):
    batch.write(
        request("short"),
        request("cut", prompt=[5] * 30, max_tokens=8, ignore_eos=True),
        request("truncated", prompt=[5] * 40, logit_bias={"7": 100}, stop_token_ids=[7], truncate_prompt_tokens=-1),
        request("too long", prompt=[5] * 40),
    )
    assert batch.run(max_model_len=32) == batch.run(max_model_len=32, num_gpu_blocks_override=32) == 0
    batch.assert_refused("another context length.* lines 2, 3;", max_model_len=64)
    batch.output.write_bytes(kept := batch.output.read_bytes().splitlines(keepends=True)[0])
    assert batch.run(max_model_len=64) == 0
    assert batch.output.read_bytes().startswith(kept) and len(batch.succeeded()) == 4


def test_a_finished_output_is_in_the_inputs_order_and_private(batch):
    lines = [request(str(length), max_tokens=length, ignore_eos=True) for length in (30, 1, 20, 2)]
    batch.write(*lines, b"oops", request("refused", n=0))
    usual = os.umask(0o022)
    try:
        assert batch.run() == 0
    finally:
        os.umask(usual)
    assert ids(batch) == ["30", "1", "20", "2", None, "refused"]
    assert batch.output.stat().st_mode & 0o777 == 0o600
    batch.write(*reversed(lines))
    assert (batch.run(), ids(batch), len(batch.services)) == (0, ["2", "20", "1", "30"], 1)


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_run_that_is_killed_while_it_sorts_loses_nothing(batch, tmp_path, monkeypatch, call):
    batch.write(request("a"), request("b"))
    batch.run()
    batch.write(request("b"), request("a"))
    before, left = batch.output.read_bytes(), {}

    def die(*_):
        left.update(left or {path: path.read_bytes() for path in tmp_path.iterdir()})
        raise OSError(0, "killed")

    with monkeypatch.context() as patch, pytest.raises(StartupError, match="killed"):
        patch.setattr(os, call, die)
        batch.run()
    assert len(left) == 3 and left[batch.output] == before
    for path, content in left.items():
        path.write_bytes(content)
    assert (batch.run(), len(batch.services)) == (0, 1)
    assert batch.output.read_bytes().splitlines() == before.splitlines()[::-1]
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("missing_bytes", [0, 200], ids=["finished", "torn"])
def test_an_output_of_the_first_release_resumes(batch, tiny, tmp_path, monkeypatch, missing_bytes):
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(tiny)
    make_adapter(tmp_path / "adapter", tiny)
    flags = serving({"a": "./adapter"}, model="./model")
    shutil.copy(VERSION_1 / "in.jsonl", batch.input)
    old = (VERSION_1 / "out.jsonl").read_bytes()
    batch.output.write_bytes(old := old[: len(old) - missing_bytes])
    batch.assert_refused("another model", **flags | {"model": str(tiny)})
    assert batch.run(**flags) == 0
    assert ids(batch) == ["long", "chat", "adapted", "response", "refused", None]
    successes = {line for line in old.splitlines() if line.endswith(b'"error":null}')}
    assert len(successes) == 4 - bool(missing_bytes) and successes < set(batch.output.read_bytes().splitlines())
    assert (batch.run(**flags), len(batch.services)) == (0, 1)


def test_lines_that_find_the_server_busy_go_again_until_they_fit(batch, monkeypatch):
    """This server takes a heavy line only when nothing else is in flight."""
    send, in_flight, refusals = sending._send, [], []

    async def crowded(session, url, body):
        in_flight.append(body)
        try:
            response = await send(session, url, body)
            if b"heavy" in body and len(in_flight) > 1:
                refusals.append(body)
                response.status_code = 503
            return response
        finally:
            in_flight.remove(body)

    monkeypatch.setattr(sending, "_send", crowded)
    monkeypatch.setattr(sending, "_PAUSES_S", (0.001,))
    batch.write(*(request(f"{i:02}", prompt="light" if i % 3 else "heavy") for i in range(40)))
    assert batch.run() == 0
    assert ids(batch) == batch.succeeded() and len(ids(batch)) == 40 and refusals


def test_a_server_that_stays_busy_leaves_the_line_for_the_next_run(batch, monkeypatch):
    tries = []

    def tokenize(*_):
        tries.append(1)
        raise Busy("the server is busy")

    batch.write(request("a"))
    with monkeypatch.context() as patch:
        patch.setattr(Job, "tokenize", tokenize)
        patch.setattr(sending, "_PAUSES_S", (0.001,) * 2)
        assert (batch.run(), batch.failures()) == (1, [(1, "server_error", "a")])
    assert batch.results()[0]["response"]["status_code"] == 503 and len(tries) > 2
    assert (batch.run(), batch.succeeded()) == (0, ["a"])


def test_600_lines_with_a_regex_each(batch):
    batch.write(*(request(str(i), max_tokens=1, structured_outputs={"regex": f"a|b{i}"}) for i in range(600)))
    assert batch.run(max_num_seqs=300, grammar_timeout=10) == 0
    assert len(batch.succeeded()) == 600


def test_lines_that_outgrow_the_memory_budget_together_all_succeed(batch):
    batch.write(*(request(str(i), n=2, max_tokens=40, logprobs=20, ignore_eos=True) for i in range(12)))
    assert batch.run(request_memory_bytes="2M", max_num_seqs=16) == 0
    budget = batch.services[0].model.budget
    assert (len(batch.succeeded()), budget.limit) == (12, 2**21) and budget.num_refusals


def test_values_are_read_as_the_routes_read_them(batch):
    lines = [request(f"stream {value!r}", stream=value) for value in (1, "true", "1", 0, "false", "0", None)]
    batch.write(*lines, *(request(repr(value), max_tokens=value, ignore_eos=1) for value in (4.0, "2")))
    batch.run()
    assert [failure[:2] for failure in batch.failures()] == [(line, "invalid_body") for line in (1, 2, 3)]
    assert [result["response"]["body"]["usage"]["completion_tokens"] for result in batch.results()[-2:]] == [4, 2]


def test_a_user_message_without_content_is_not_answered_as_an_empty_question(batch):
    batch.write(request("a", "/v1/chat/completions", messages=[{"role": "user", "text": "A river?"}], max_tokens=3))
    batch.run()
    assert batch.failures() == [(1, "invalid_request", "a")] and "content" in batch.results()[0]["error"]["message"]


def test_runs_differ_without_a_seed_and_agree_with_one_however_they_are_resumed(batch):
    def texts(keep=0, **flags):
        batch.output.write_bytes(b"".join(batch.output.read_bytes().splitlines(keepends=True)[:keep]))
        batch.run(**flags)
        return [choice["text"] for result in batch.results() for choice in result["response"]["body"]["choices"]]

    batch.write(*(request(str(i), max_tokens=12, ignore_eos=True) for i in range(4)))
    batch.output.touch()
    assert len({*texts(), *texts()}) == 8
    assert (first := texts(seed=1)) == texts(seed=1, keep=2) and len({*first, *texts(seed=2)}) == 8
    batch.write(request("twice", prompt=["a", "a"], max_tokens=12, ignore_eos=True))
    assert len(set(texts(seed=1))) == 2
