import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from monoserve.core.errors import StartupError
from monoserve.core.flags import add_flags, make_settings, parse_settings
from monoserve.core.vllm_flags import VLLM_FLAGS

DOCS = Path(__file__).parents[1] / "docs"
PARSER = argparse.ArgumentParser(allow_abbrev=False)
add_flags(PARSER)

# Add to this when a flag is released, and take nothing out: people's command lines depend on each.
PROMISED = """
--config --model --tokenizer --revision --download-dir --hf-token
--host --port --api-key --admin-key --open-control-routes --served-model-name --shutdown-timeout --max-num-queued-reqs
--client-timeout --allowed-origins --ssl-certfile --ssl-keyfile --responses-store-bytes --request-memory-bytes
--device --dtype --quantization -q --kv-cache-dtype --cpu-offload-gb --load-format --hf-overrides --seed --enforce-eager
--logprobs-mode --enable-lora --max-loras --max-lora-rank --lora-modules --allow-runtime-lora-updating --max-cpu-loras
--max-model-len --gpu-memory-utilization --kv-cache-memory-bytes --num-gpu-blocks-override --block-size --max-num-seqs
--max-num-batched-tokens --max-logprobs --enable-prefix-caching --scheduling-policy --engine-loop --stall-timeout
--speculative-config -sc --spec-method --spec-model --spec-tokens
--kv-role --prefill-peer --remote-prefill-min-tokens --remote-prefill-timeout --kv-peers --kv-peer-timeout
--kv-lease-duration --kv-load-failure-policy --kv-host --kv-transfer-config
--hidden-states-dir --hidden-states-layers --hidden-states-writers --kv-offload-gb --kv-offloading-size
--weight-transfer-config --kv-events-config --connector --profiler-config --disable-log-stats
--log-format --log-level --enable-log-requests --otlp-traces-endpoint VLLM_LOGGING_LEVEL
--chat-template --default-chat-template-kwargs --generation-config --override-generation-config --tool-call-parser
--reasoning-parser --structured-outputs-config --grammar-timeout --parse-special-tokens --system-start-date
--tensor-parallel-size -tp --pipeline-parallel-size -pp --pipeline-layer-partition VLLM_PP_LAYER_PARTITION
--decode-context-parallel-size -dcp --enable-expert-parallel -ep --nnodes --node-rank
--master-addr --master-port --headless
--language-model-only --limit-mm-per-prompt --mm-processor-kwargs --allowed-media-domains --allowed-local-media-path
--max-image-mb VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB --max-image-pixels VLLM_MAX_IMAGE_PIXELS
--image-fetch-timeout VLLM_IMAGE_FETCH_TIMEOUT --media-url-allow-redirects VLLM_MEDIA_URL_ALLOW_REDIRECTS
VLLM_API_KEY MONOSERVE_ADMIN_KEY VLLM_SERVER_DEV_MODE VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_NIXL_SIDE_CHANNEL_HOST
"""

# The flags that vLLM has removed, with a value that the last release accepted in a config file and one that it refused.
# It refused no value of those that have None.
RETIRED = [
    ("cuda-graph-sizes", "[1, 2, 4]", None),
    ("disable-async-output-proc", "false", "true"),
    ("disable-frontend-multiprocessing", "true", None),
    ("disable-log-requests", "true", "false"),
    ("disable-mm-preprocessor-cache", "true", None),
    ("enable-lora-bias", "false", "true"),
    ("enable-prompt-adapter", "false", "true"),
    ("enable-reasoning", "true", "false"),
    ("guided-decoding-backend", "auto", "xgrammar:no-fallback"),
    ("guided-decoding-backend", "guidance", "''"),
    ("guided-decoding-backend", "lm-format-enforcer", "other"),
    ("guided-decoding-backend", "outlines", "other"),
    ("guided-decoding-backend", "xgrammar", "other"),
    ("guided-decoding-disable-additional-properties", "false", "true"),
    ("guided-decoding-disable-any-whitespace", "false", "true"),
    ("guided-decoding-disable-fallback", "true", None),
    ("logits-processor-pattern", "''", "my.*"),
    ("long-lora-scaling-factors", "[]", "[4.0]"),
    ("lora-extra-vocab-size", "256", None),
    ("max-prompt-adapter-token", "8", None),
    ("max-prompt-adapters", "2", None),
    ("max-seq-len-to-capture", "8192", None),
    ("multi-step-stream-outputs", "false", None),
    ("ngram-prompt-lookup-max", "None", "4"),
    ("ngram-prompt-lookup-min", "None", "0"),
    ("num-lookahead-slots", "2", None),
    ("num-scheduler-steps", "8", None),
    ("num-speculative-tokens", "None", "5"),
    ("override-pooler-config", "''", "{}"),
    ("preemption-mode", "recompute", "swap"),
    ("quantization-param-path", "''", "scales.json"),
    ("rope-scaling", "'null'", "{rope_type: yarn, factor: 4.0}"),
    ("rope-theta", "None", "1000000"),
    ("scheduler-delay-factor", "0.5", None),
    ("speculative-draft-tensor-parallel-size", "'1'", "2"),
    ("speculative-model", "''", "org/draft"),
    ("swap-space", "4", None),
    ("task", "auto", "score"),
    ("task", "generate", "embed"),
    ("tokenizer-pool-extra-config", "{a: 1}", None),
    ("tokenizer-pool-size", "4", None),
    ("tokenizer-pool-type", "ray", None),
    ("use-v2-block-manager", "true", None),
    ("worker-use-ray", "'False'", "true"),
]


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)


def parse(line, *more):
    return parse_settings(PARSER, [*shlex.split(line), *map(str, more)])


def offered():
    """The flags and variables in the help."""
    text = PARSER.format_help()
    headings = " ".join(re.findall(r"(?m)^  (-.*?)(?:  |$)", text))
    flags = {word.rstrip(",") for word in headings.split() if word.startswith("-") and not word.startswith("--no-")}
    return flags - {"-h", "--help"} | set(re.findall(r"or\s+set\s+(\w+)\)", text))


def test_no_promised_flag_is_gone():
    assert set(PROMISED.split()) - offered() == set()


def test_the_docs_mention_every_flag():
    """Each must appear whole and as code. clients.md does not count, because its flags are those of other programs."""
    pages = [page.read_text() for page in DOCS.glob("*.md") if page.name != "clients.md"]
    code = " ".join(span for page in pages for span in re.findall(r"(?s)```.*?```|`[^`]+`", page))
    assert offered() - set(re.findall(r"[\w-]+", code)) == set()


def test_defaults():
    settings = parse("org/model")
    assert (settings.source.model, settings.server.host, settings.server.port) == ("org/model", "127.0.0.1", 8000)
    assert (settings.capacity.block_size, settings.capacity.gpu_memory_utilization) == (64, 0.92)
    assert settings.scheduler.enable_prefix_caching


def test_a_vllm_command_line():
    settings = parse(
        "--model m_1 -tp 1 --trust-remote-code --enable-prompt-tokens-details --max_model_len=32k --block_size 16 "
        "--kv-cache-memory-bytes 1.5G --no-enable_prefix_caching --served-model-name a b --api-key k1 --api-key k2 "
        '--gpu-memory-utilization .5 --hf-overrides \'{"a":{"b":1}}\' --hf_overrides.a.c_d=yarn --hf-overrides.e 2.5 '
        "--hf-overrides.f+ x,y --hf-overrides.f+=z -sc.method ngram"
    )
    assert settings.source.model == "m_1"
    assert (settings.capacity.max_model_len, settings.capacity.kv_cache_memory_bytes) == (32000, 3 * 2**29)
    assert (settings.capacity.block_size, settings.capacity.gpu_memory_utilization) == (16, 0.5)
    assert not settings.scheduler.enable_prefix_caching
    assert (settings.server.served_model_name, settings.server.api_key) == (("a", "b"), ("k1", "k2"))
    assert settings.model.hf_overrides == {"a": {"b": 1, "c_d": "yarn"}, "e": 2.5, "f": ["x", "y", "z"]}
    assert settings.speculation.speculative_config == {"method": "ngram"}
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


def test_a_key_that_a_config_leaves_blank_is_pointed_out(tmp_path, caplog):
    (config := tmp_path / "c.yaml").write_text("revision:\napi-key: #secret\n")
    assert parse("m --api-key k --config", config).server.api_key == ("k",) and not caplog.messages
    assert parse("m --config", config).server.api_key == ()
    [message] = caplog.messages
    assert "line 2: api-key has no value" in message and "secret" not in message


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a model"),
        ("a b", "unexpected argument 'b'"),
        ("--model m --enable-chunked-prefill false", "unexpected argument 'false'"),
        ("m --block-size 48", "16, 32, 64, 128"),
        ("m --gpu-memory-utilization 92", "<= 1"),
        ("m --max-num-seqs 0", ">= 1"),
        ("m --port http", "--port cannot be 'http'"),
        ("m --hf-overrides {a}", "--hf-overrides cannot be"),
        ("m --max-model-length 5", "did you mean --max-model-len"),
        ("m --tensor-parallel 1", "did you mean --tensor-parallel-size"),
        ("m --disable-log-requests", "; drop it, since requests are not logged by default"),
        ("m --frobnicate", "no setting --frobnicate; `monoserve serve --help`"),
        ("m --rope-scaling {}", "no setting --rope-scaling;"),  # vLLM has removed it
        ("m --rope-scaling.factor 4", "no setting --rope-scaling.factor;"),
        ("m --limit-mm-per-prompt.image -1", "--limit-mm-per-prompt is not usable"),
        ("m --port.a 1", "no setting --port.a"),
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


def test_another_spelling_of_a_flag_works_everywhere(tmp_path):
    (path := tmp_path / "c.yaml").write_text("kv-offloading-size: 2")
    ways = [parse("m --kv_offloading_size 2"), parse("m --config", path), make_settings({"kv_offloading_size": 2})]
    assert [settings.connectors.kv_offload_gb for settings in ways] == [2, 2, 2]
    assert parse("m --kv-offload-gb 3 --config", path).connectors.kv_offload_gb == 3


@pytest.mark.parametrize(
    ("ours", "others"),
    [
        (
            "Qwen/Qwen3-8B --reasoning-parser deepseek_r1 --tool-call-parser hermes",
            ["--enable-request-id-headers", "--enable-auto-tool-choice"],
        ),
        (
            "--model /data/ --served-model-name opt --dtype bfloat16 --block-size 16 --host 0.0.0.0 --port 8000",
            ["--data-parallel-size 1", "--stream-interval 4", "--enable-sleep-mode", "--trust_remote_code"],
        ),
        (
            "mistralai/Mistral-7B-Instruct-v0.3 --max_num_batched_tokens 1024",
            ["--enable-chunked-prefill", "--distributed-executor-backend=mp", "--api-server-count 2"],
        ),
        (
            "google/gemma-3-4b-it --kv-cache-dtype fp8",
            ["--media-io-kwargs.video.fps 2", "--async-scheduling", "--runner generate", "--no-enable-log-outputs"],
        ),
        (
            """m --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'""",
            ["--prefix-caching-hash-algo sha256_cbor", "--disable-uvicorn-access-log", """--allowed-methods '["*"]'"""],
        ),
        (
            "Qwen/Qwen3.5-9B --reasoning-parser qwen3 --tool-call-parser qwen3_coder --enable-prefix-caching",
            ["--mamba-cache-mode align", "--mamba-ssm-cache-dtype float16", "--gdn-prefill-backend triton"],
        ),
        ("m", ["--cudagraph-capture-sizes 1 2 4", "--attention-backend FLASHINFER", "--root-path ''"]),
    ],
)
def test_flags_that_cannot_matter_get_a_note_each(caplog, ours, others):
    plain = parse(ours)
    assert not caplog.messages
    assert parse(" ".join([ours, *others])) == plain
    named = [re.match(r"[\w-]+", flag)[0].replace("_", "-") for flag in others]
    assert sorted(note.partition(" changes nothing here: ")[0] for note in caplog.messages) == sorted(named)


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("", 999),
        ("--limit-mm-per-prompt.video 0", 999),
        ("--limit-mm-per-prompt.image 0", 0),
        ("""--limit-mm-per-prompt '{"image": {"count": 4, "width": 512}, "audio": 1}'""", 4),
        ("--limit-mm-per-prompt image=3,video=1", 3),
        ("--limit-mm-per-prompt.image 4 --language-model-only", 0),
    ],
)
def test_the_limit_on_images(caplog, flags, count):
    assert parse(f"m {flags}").images.max_images == count and not caplog.messages


@pytest.mark.parametrize(
    "flags",
    [
        "--media-io-kwargs.image.rgba_background_color+ 0,0,0 --media-io-kwargs.video.fps 2",
        """--default-mm-loras '{"image": "org/adapter"}'""",
    ],
)
def test_a_flag_that_would_change_only_images_turns_them_off(caplog, flags):
    assert parse(f"m {flags}") == parse("m --language-model-only")
    [message] = caplog.messages
    assert "implies --language-model-only" in message and flags.startswith(message.split()[0])


def test_vllms_variables_for_images(monkeypatch, caplog):
    names = ["MAX_MEDIA_DOWNLOAD_SIZE_MB", "MAX_IMAGE_PIXELS", "IMAGE_FETCH_TIMEOUT", "MEDIA_URL_ALLOW_REDIRECTS"]
    for name, value in zip(names, "3570", strict=True):
        monkeypatch.setenv(f"VLLM_{name}", value)
    flags = "--max-image-mb 3 --max-image-pixels 5 --image-fetch-timeout 7 --no-media-url-allow-redirects"
    images = parse("m").images
    assert images == parse(f"m {flags}").images and not caplog.messages
    assert (images.byte_limit, images.pixel_limit, images.image_fetch_timeout) == (3 * 2**20, 5, 7)


def test_short_forms(caplog):
    assert parse("-tp 1 -O3 -cc.cudagraph_mode=FULL -ep m -dp=1") == parse("m --enable-expert-parallel")
    named = "optimization-level compilation-config data-parallel-size"
    assert {note.split()[0] for note in caplog.messages} == {f"--{name}" for name in named.split()}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-dp 2", "--data-parallel-size 2 is not supported: .* start a server for each copy"),
        ("--no-enable-chunked-prefill", "--no-enable-chunked-prefill is not supported"),
        ("--no-async_scheduling", "--no-async-scheduling is not .* --engine-loop sync"),
        ("--disable-sliding-window --max-model-len 131072", "--disable-sliding-window .* --hf-over"),
        ("--pooler-config.normalize true", "--pooler-config"),
        ("--tokenizer_mode mistral --config_format mistral", "(?s)--tokenizer-mode mistral .*--config-format mistral"),
        ("--convert embed", "--convert embed"),
        ("--ssl-ca-certs ca.pem --ssl-cert-reqs 2", "^--ssl-cert-reqs 2 is not"),
        ("--allowed-methods []", "--allowed-methods"),
        ("--middleware auth.check", "--middleware auth.check"),
        ("--enable-log-outputs", "--enable-log-outputs is not .* never has a request's text"),
        ("--kv-cache-dtype-skip-layers 0", "--kv-cache-dtype-skip-layers 0"),
    ],
)
def test_flags_that_would_matter_are_refused(caplog, flags, message):
    with pytest.raises(StartupError, match=message):
        parse(f"m --trust-remote-code {flags}")
    assert not caplog.messages


def test_each_of_vllms_flags_is_judged_alike_as_a_flag_in_a_file_and_as_a_keyword(tmp_path):
    def is_accepted(attempt, *arguments):
        try:
            return attempt(*arguments) == plain
        except StartupError as error:
            assert re.search(rf"{flag.spelled[2:]}\b.* is not supported: ", str(error))
            return False

    plain, path = parse("m"), tmp_path / "c.yaml"
    for name, flag in VLLM_FLAGS.items():
        for value in (True, False) if flag.is_switch else ("other", *(flag.harmless or ())[:1]):
            line = [flag.spelled.replace("--", "--" if value else "--no-")] if flag.is_switch else [flag.spelled, value]
            path.write_text(json.dumps({flag.spelled[2:]: value}))
            ways = [(parse, "m", *line), (parse, "m --config", path), (make_settings, {"model": "m", name: value})]
            assert {is_accepted(*way) for way in ways} == {flag.harmless is None or value in flag.harmless}, name


def test_vllms_flags_in_a_file(tmp_path, caplog):
    (path := tmp_path / "c.yaml").write_text("api_server_count: 4\nno-enable-log-outputs: true\ndata-parallel-size: 4")
    with pytest.raises(StartupError, match="line 3: --data-parallel-size 4"):
        parse("m --config", path)
    assert parse("m -dp 1 --config", path) == parse("m")
    assert len(caplog.messages) == 3


@pytest.mark.parametrize(("key", "accepted", "refused"), RETIRED)
def test_a_retired_flag_is_accepted_only_in_a_config_that_the_last_release_opened(tmp_path, key, accepted, refused):
    (path := tmp_path / "c.yaml").write_text(f"port: 1\n{key}: {accepted}")
    assert parse("m --config", path) == parse("m --port 1")
    with pytest.raises(StartupError, match=f"^there is no setting --{key};"):
        parse(f"m --{key}", accepted)
    with pytest.raises(StartupError, match=f"^there is no setting --{key};"):
        make_settings({"model": "m", key.replace("-", "_"): accepted})
    if refused:
        path.write_text(f"port: 1\n{key}: {refused}")
        with pytest.raises(StartupError, match=f"line 2: there is no setting --{key};"):
            parse("m --config", path)


def test_one_log_line_names_the_retired_keys_of_a_config(tmp_path, caplog):
    lines = ["swap_space: 4", "task: generate", "max-num-seqs: 3", "no-worker-use-ray: true", "rope-scaling:"]
    (path := tmp_path / "c.yaml").write_text("\n".join(lines))
    assert parse("m --config", path) == parse("m --max-num-seqs 3")
    keys = "swap_space, task, no-worker-use-ray"
    assert caplog.messages == [f"{path}: remove these keys, which are retired and have no effect: {keys}"]
    path.write_text("no-enable-reasoning: true")
    with pytest.raises(StartupError, match="line 1: there is no setting --enable-reasoning;"):
        parse("m --config", path)


def test_vllms_variables(monkeypatch, caplog):
    harmless = {"VLLM_USE_MODELSCOPE": "False", "VLLM_PORT": "tcp://10.0.0.1:80", "VLLM_PLUGINS": ""}
    for name, value in (harmless | {"VLLM_API_KEY": "secret"}).items():
        monkeypatch.setenv(name, value)
    parse("m")
    assert caplog.messages == ["These variables change nothing here: VLLM_PORT, VLLM_USE_MODELSCOPE"]
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(StartupError, match=r"^VLLM_BATCH_INVARIANT=1 is not supported"):
        make_settings({"model": "m"})


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "monoserve", "serve", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--engine-loop" in done.stdout
    assert "--trust-remote-code" not in done.stdout
    assert "argparse" in done.stderr
    assert "torch" not in done.stderr
    assert "aiohttp" not in done.stderr


def test_a_flag_that_only_repeats_a_setting_is_accepted():
    assert make_settings({"revision": "abc", "tokenizer_revision": "abc"}).source.revision == "abc"
    assert make_settings({"tokenizer_revision": "main", "dtype": "half", "lora_dtype": "half"}).model.dtype == "half"
    for differing in ({"revision": "abd"}, {"revision": "abc", "tokenizer": "other"}, {}):
        with pytest.raises(StartupError, match="--tokenizer-revision abc is not supported"):
            make_settings({"tokenizer_revision": "abc"} | differing)
