import argparse
import subprocess
import sys

import pytest

from monoserve.core.errors import StartupError
from monoserve.core.flags import add_flags, parse_settings


def parse(line, *more):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_flags(parser)
    return parse_settings(parser, [*line.split(), *map(str, more)])


def test_defaults():
    settings = parse("org/model")
    assert (settings.source.model, settings.server.host, settings.server.port) == ("org/model", "127.0.0.1", 8000)
    assert (settings.capacity.block_size, settings.capacity.gpu_memory_utilization) == (64, 0.92)
    assert settings.scheduler.enable_prefix_caching


def test_a_vllm_command_line():
    settings = parse(
        "--model m_1 -tp 1 --trust-remote-code --enable-prompt-tokens-details --max_model_len=32k --block_size 16 "
        "--kv-cache-memory-bytes 1.5G --no-enable_prefix_caching --served-model-name a b --api-key k1 --api-key k2 "
        '--gpu-memory-utilization .5 --hf-overrides {"a":{"b":1}} --hf_overrides.a.c_d=yarn --hf-overrides.e 2.5'
    )
    assert settings.source.model == "m_1"
    assert (settings.capacity.max_model_len, settings.capacity.kv_cache_memory_bytes) == (32000, 3 * 2**29)
    assert (settings.capacity.block_size, settings.capacity.gpu_memory_utilization) == (16, 0.5)
    assert not settings.scheduler.enable_prefix_caching
    assert (settings.server.served_model_name, settings.server.api_key) == (("a", "b"), ("k1", "k2"))
    assert settings.model.hf_overrides == {"a": {"b": 1, "c_d": "yarn"}, "e": 2.5}
    assert parse("m --max-model-len -1").capacity.max_model_len is None


def test_the_command_line_beats_the_file_which_beats_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "from-env")
    assert parse("m").server.api_key == ("from-env",)
    lines = ["model: a", "port: 1", "", "max_model_len: 2K", "enforce-eager: true", "no-enable-prefix-caching: true"]
    lines += ["api-key: 0123", "hf-overrides:", "  rope_theta: 5", "revision:"]
    (tmp_path / "c.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    settings = parse("--port 2 --no-enforce-eager --config", tmp_path / "c.yaml")
    assert (settings.source.model, settings.server.port, settings.server.api_key) == ("a", 2, ("0123",))
    assert (settings.capacity.max_model_len, settings.model.hf_overrides) == (2048, {"rope_theta": 5})
    assert not settings.model.enforce_eager
    assert not settings.scheduler.enable_prefix_caching
    assert parse("b --config", tmp_path / "c.yaml").source.model == "b"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a model"),
        ("a b", "unexpected argument 'b'"),
        ("m -tp 2", "--tensor-parallel-size .* one GPU"),
        ("m --block-size 48", "16, 32, 64, 128"),
        ("m --gpu-memory-utilization 92", "<= 1"),
        ("m --max-num-seqs 0", ">= 1"),
        ("m --port http", "--port cannot be 'http'"),
        ("m --hf-overrides {a}", "--hf-overrides cannot be"),
        ("m --max-model-length 5", "did you mean --max-model-len"),
        ("m --enable-eplb", "no setting --enable-eplb"),
        ("m --config nowhere.yaml", "cannot read nowhere.yaml"),
    ],
)
def test_bad_flags(line, message):
    with pytest.raises(StartupError, match=message):
        parse(line)


@pytest.mark.parametrize(("text", "message"), [("a: 1\n b: [", "line 2"), ("- a", "flag-name"), ("prot: 1", "--port")])
def test_bad_config_files(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(StartupError, match=message):
        parse("m --config", tmp_path / "c.yaml")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "monoserve", "serve", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--engine-loop" in done.stdout
    assert "argparse" in done.stderr
    assert "torch" not in done.stderr
    assert "aiohttp" not in done.stderr
