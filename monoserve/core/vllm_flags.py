"""Decides what happens to vLLM's flags and environment variables that monoserve has no setting for.

A flag is accepted with a log note if it only tunes machinery that monoserve lacks, or asks for what monoserve does
anyway. A flag is refused if it would change results, security, placement, or what clients and operators see. A flag
that vLLM has removed is not listed.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from monoserve.core.errors import StartupError


@dataclass(frozen=True)
class _Group:
    """Flags that are accepted or refused for the same reason."""

    why: str
    instead: str = "drop it"  # what a refusal advises
    switches: str = ""  # names of on/off flags that are accepted either way
    options: str = ""  # names of flags that are accepted with any value
    # Flags that are accepted only with the listed values. With none listed, only an empty value is accepted. A flag
    # whose value is a bool is a switch.
    only: Mapping[str, list[Any]] = field(default_factory=dict)


_GROUPS = (
    # Where it runs
    _Group(
        "monoserve runs one copy of a model, divided by -tp, -pp and -dcp",
        "use those, or start a server for each copy behind a router",
        only={
            "data-parallel-size": [1],
            "data-parallel-size-local": [1],
            "prefill-context-parallel-size": [1],
            "data-parallel-rank": [0],
            "data-parallel-start-rank": [0],
            "data-parallel-hybrid-lb": [False],
            "data-parallel-external-lb": [False],
            "data-parallel-multi-port-external-lb": [False],
            "enable-elastic-ep": [False],
        },
        switches="""enable-ep-weight-filter enable-eplb enable-dbo disable-custom-all-reduce
        disable-nccl-for-dp-synchronization fully-sharded-loras aggregate-engine-logging""",
        options="""distributed-timeout-seconds cpu-distributed-timeout-seconds dcp-comm-backend
        dcp-kv-cache-interleave-size cp-kv-cache-interleave-size data-parallel-address data-parallel-rpc-port
        data-parallel-backend data-parallel-supervisor-port dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s
        dp-supervisor-probe-failure-threshold all2all-backend ubatch-size dbo-decode-token-threshold
        dbo-prefill-token-threshold eplb-config expert-placement-strategy max-parallel-loading-workers""",
    ),
    _Group(
        "monoserve starts a process for each GPU by itself, with no Ray",
        "drop it; for several machines, use --nnodes",
        only={"distributed-executor-backend": ["mp", "uni", "external_launcher"], "ray-workers-use-nsight": [False]},
        options="api-server-count renderer-num-workers",
    ),
    _Group("monoserve takes the first visible GPUs", "set CUDA_VISIBLE_DEVICES", only={"device-ids": []}),
    _Group(
        "monoserve does not bind itself to cores",
        "start it under numactl",
        only={"numa-bind": [False], "numa-bind-nodes": [], "numa-bind-cpus": []},
    ),
    _Group(
        "monoserve has its own kernels and no compiler, and captures CUDA graphs unless --enforce-eager is given",
        only={"override-attention-dtype": [], "use-fp64-gumbel": [False], "additional-config": [{}]},
        switches="""disable-cascade-attn enable-flashinfer-autotune enable-bf16x3-router-gemm enable-cumem-allocator
        specialize-active-lora jit-monitor-verbose""",
        options="""compilation-config optimization-level performance-mode attention-backend attention-config
        kernel-config moe-backend linear-backend ir-op-priority cudagraph-capture-sizes max-cudagraph-capture-size
        jit-monitor-mode mamba-backend gdn-prefill-backend""",
    ),
    # The model
    _Group(
        "monoserve only generates text, token by token",
        "serve other tasks with another server",
        only={"runner": ["auto", "generate"], "convert": ["auto", "none"], "pooler-config": [], "diffusion-config": []},
        switches="enable-flash-late-interaction",
    ),
    _Group(
        "monoserve takes text, token ids and images, and refuses audio, video and embeddings",
        only={
            "enable-prompt-embeds": [False],
            "enable-mm-embeds": [False],
            "mm-encoder-only": [False],
            "ec-transfer-config": [],
        },
        options="video-pruning-rate media-io-kwargs default-mm-loras",  # `change_images` looks into the last two
    ),
    _Group(
        "the image tower runs whole on each GPU, in the model's dtype, with monoserve's own kernels and buffers",
        switches="skip-mm-profiling",
        options="""mm-encoder-tp-mode mm-encoder-attn-backend mm-encoder-attn-dtype mm-encoder-fp8-scale-path
        mm-encoder-fp8-scale-save-path mm-encoder-fp8-scale-save-margin mm-tensor-ipc mm-ipc-gpu-memory-gb""",
    ),
    _Group(
        "the image tower's output is cached in the KV pool, and pixels are not kept",
        options="mm-processor-cache-gb mm-processor-cache-type mm-shm-cache-max-object-size-mb",
    ),
    _Group(
        "images keep their places in a message, and a prompt is cut inside one only where the model allows it",
        switches="interleave-mm-strings disable-chunked-mm-input",
    ),
    _Group(
        "a recurrent state is always kept in float32, and its convolution's inputs in the model's dtype",
        switches="enable-mamba-cache-stochastic-rounding",
        options="mamba-cache-dtype mamba-ssm-cache-dtype mamba-cache-philox-rounds",
    ),
    _Group(
        "the scheduler places the snapshots of a recurrent state, unless --no-enable-prefix-caching is given",
        options="mamba-cache-mode mamba-block-size",
    ),
    _Group("layers that share KV compute all of a prompt's tokens", switches="kv-sharing-fast-prefill"),
    _Group(
        "monoserve has its own code for each architecture, and never runs a checkpoint's",
        only={"model-impl": ["auto", "vllm", "transformers"], "model-class-overrides": [{}]},
        switches="trust-remote-code",
        options="code-revision",
    ),
    _Group(
        "monoserve reads config.json, tokenizer.json and safetensors, and no other format",
        "drop it, and serve a checkpoint that has those",
        only={"tokenizer-mode": ["auto", "hf"], "config-format": ["auto", "hf"], "skip-tokenizer-init": [False]},
        switches="use-tqdm-on-load",
        options="""ignore-patterns model-loader-extra-config pt-load-map-location safetensors-load-strategy
        safetensors-prefetch-num-threads safetensors-prefetch-block-size""",
    ),
    _Group(
        "the model's own tokenizer is taken at --revision",
        "make them the same, or give --tokenizer a folder",
        only={"tokenizer-revision": []},
    ),
    _Group(
        "the model's config.json decides that",
        "set its key with --hf-overrides",
        only={"hf-config-path": [], "disable-sliding-window": [False]},
    ),
    _Group(
        "only FP8 is quantised at load, and FP8 KV is for all layers and takes its scales from the checkpoint",
        "use --quantization fp8 or --kv-cache-dtype fp8 alone",
        only={"quantization-config": [], "calculate-kv-scales": [False], "kv-cache-dtype-skip-layers": []},
        switches="allow-deprecated-quantization",
    ),
    _Group(
        "offloaded weights are read in place, and monoserve chooses which",
        "use --cpu-offload-gb alone",
        only={"offload-backend": ["auto", "uva"], "offload-group-size": [0], "cpu-offload-params": []},
        options="offload-num-in-group offload-prefetch-step offload-params",
    ),
    _Group(
        "an adapter applies whole and in the model's dtype, or is refused as it loads",
        only={"lora-dtype": ["auto"], "lora-target-modules": [], "enable-moe-shared-loras": [False]},
        switches="enable-mixed-moe-lora-format enable-tower-connector-lora",
    ),
    # Scheduling and the KV cache
    _Group(
        "prompts are always computed in chunks, which the scheduler sizes",
        "drop it: logprobs and hidden states need no whole prompt here, and --max-num-batched-tokens bounds a step",
        only={"enable-chunked-prefill": [True], "max-num-scheduled-tokens": []},
        options="""long-prefill-token-threshold max-num-partial-prefills max-long-partial-prefills
        prefill-schedule-interval""",
    ),
    _Group(
        "--engine-loop decides whether steps overlap, and by default they do",
        "use --engine-loop sync",
        only={"async-scheduling": [True]},
    ),
    _Group(
        "all layers share one KV pool, and a preempted request is recomputed",
        "drop it; --kv-offload-gb keeps evicted KV in host memory",
        only={"watermark": [0], "scheduler-reserve-full-isl": [True], "kv-offloading-backend": ["native"]},
        switches="disable-hybrid-kv-cache-manager",
    ),
    _Group(
        "prefixes match by whole blocks under SHA-256, and the hashes in KV events are only handles",
        "use a smaller --block-size",
        only={"prefix-match-unit": []},
        options="prefix-caching-hash-algo",
    ),
    _Group("the queue is limited by requests", "use --max-num-queued-reqs", only={"max-num-queued-tokens": []}),
    _Group("monoserve can always sleep", switches="enable-sleep-mode"),
    _Group(
        "vLLM's plug-ins do not run here",
        "see whether an --engine-loop or a --connector of your own can do it",
        only={
            "worker-cls": ["auto"],
            "worker-extension-cls": [],
            "scheduler-cls": [],
            "logits-processors": [],
            "io-processor-plugin": [],
            "tool-parser-plugin": [],
            "reasoning-parser-plugin": [],
        },
    ),
    # Requests and replies
    _Group(
        "that is always on",
        only={
            "enable-auto-tool-choice": [True],
            "enable-prompt-tokens-details": [True],
            "enable-request-id-headers": [True],
            "enable-scale-out": [True],
        },
    ),
    _Group("tokens are sent as they come, several at once if the reader falls behind", options="stream-interval"),
    _Group(
        "each request decides that for itself",
        "have clients send return_tokens_as_token_ids or stream_options",
        only={"return-tokens-as-token-ids": [False], "enable-force-include-usage": [False]},
    ),
    _Group(
        "only the server's chat template is used, and it is given all tools, and one text for a message without images",
        "drop it, or give another --chat-template",
        only={
            "chat-template-content-format": ["auto", "string"],
            "trust-request-chat-template": [False],
            "exclude-tools-when-tool-choice-none": [False],
        },
    ),
    _Group(
        "replies are the assistant's, and have no fingerprint, timings or routed experts",
        only={
            "response-role": ["assistant"],
            "fingerprint-mode": ["full", "none"],
            "fingerprint-value": [],
            "enable-per-request-metrics": [False],
            "enable-return-routed-experts": [False],
        },
    ),
    _Group(
        "clients run their own tools, and --reasoning-parser decides the markers of reasoning",
        only={"tool-server": [], "reasoning-config": []},
    ),
    # The HTTP server
    _Group(
        "monoserve serves HTTP on a TCP port, with its own routes and header limits",
        "put a reverse proxy in front",
        only={
            "uds": [],
            "root-path": [],
            "middleware": [],
            "grpc": [False],
            "tokens-only": [False],
            "h11-max-incomplete-event-size": [4194304],
            "h11-max-header-count": [256],
        },
    ),
    _Group(
        "TLS has Python's default ciphers, checks no client's certificate, and reads its own once",
        "end TLS at a reverse proxy",
        only={"ssl-cert-reqs": [0], "ssl-ciphers": [], "enable-ssl-refresh": [False]},
        options="ssl-ca-certs",
    ),
    _Group(
        "pages of --allowed-origins may use any method and header, and no cookies",
        "set other CORS rules at a reverse proxy",
        only={"allowed-methods": ["*"], "allowed-headers": ["*"], "allow-credentials": [False]},
    ),
    _Group(
        "there is no /docs page, and /openapi.json is always served, behind any --api-key",
        only={"disable-fastapi-docs": [False], "enable-offline-docs": [False]},
    ),
    _Group(
        "there is no /tokenizer_info", "use the tokenizer's files", only={"enable-tokenizer-info-endpoint": [False]}
    ),
    # Logs, metrics and traces
    _Group("/load always counts the open requests", switches="enable-server-load-tracking"),
    _Group(
        "the log never has a request's text",
        "use --enable-log-requests, and record texts in the client",
        only={"enable-log-outputs": [False]},
        switches="enable-log-deltas",
        options="max-log-len",
    ),
    _Group(
        "there is no uvicorn, and the only line for each request is that of --enable-log-requests, which skips probes",
        "use that flag",
        only={"disable-uvicorn-access-log": [True]},
        options="uvicorn-log-level disable-access-log-for-endpoints",
    ),
    _Group("an unforeseen error is always logged with its stack, and a refusal never", switches="log-error-stack"),
    _Group("the log goes to stderr", "use --log-format and --log-level", only={"log-config-file": []}),
    _Group(
        "/metrics always has the same series, MFU among them, and a span always has the same attributes",
        "drop it; POST /profile shows where a step's time goes",
        only={
            "show-hidden-metrics-for-version": [],
            "kv-cache-metrics": [False],
            "cudagraph-metrics": [False],
            "enable-layerwise-nvtx-tracing": [False],
            "enable-logging-iteration-details": [False],
        },
        switches="enable-mfu-metrics",
        options="collect-detailed-traces kv-cache-metrics-sample",
    ),
    _Group(
        "a VLLM_ variable that monoserve does not know gets only a note", only={"fail-on-environ-validation": [False]}
    ),
)
_LISTS = """ignore-patterns cudagraph-capture-sizes collect-detailed-traces numa-bind-nodes numa-bind-cpus
kv-cache-dtype-skip-layers cpu-offload-params offload-params lora-target-modules logits-processors middleware"""
_SHORT = {
    "prefill-context-parallel-size": "-pcp",
    "data-parallel-size": "-dp",
    "data-parallel-rank": "-dpn",
    "data-parallel-start-rank": "-dpr",
    "data-parallel-size-local": "-dpl",
    "data-parallel-address": "-dpa",
    "data-parallel-rpc-port": "-dpp",
    "data-parallel-backend": "-dpb",
    "data-parallel-hybrid-lb": "-dph",
    "data-parallel-external-lb": "-dpe",
    "data-parallel-multi-port-external-lb": "-dpm",
    "api-server-count": "-asc",
    "compilation-config": "-cc",
    "attention-config": "-ac",
    "diffusion-config": "-dc",
    "optimization-level": "-O",
}
_EMPTY: tuple[Any, ...] = ("", [], (), set())  # excludes {}, which switches some features on with their defaults

# Unlisted variables either tune vLLM's machinery or are not vLLM's: Kubernetes sets some for a service named vllm.
_VARIABLES = (
    _Group("in 16-bit types, rounding depends on the batch", "try --dtype float32", only={"VLLM_BATCH_INVARIANT": [0]}),
    _Group("monoserve runs one copy of a model", "start a server for each", only={"VLLM_DP_SIZE": [1]}),
    _Group(
        "gpt-oss gets its instructions in the developer message",
        "set model_identity in chat_template_kwargs to change the system message",
        only={"VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS": [0]},
    ),
    _Group(
        "a model comes from Hugging Face or a folder",
        "download it first, and give its folder",
        only={"VLLM_USE_MODELSCOPE": [0], "VLLM_MODEL_REDIRECT_PATH": []},
    ),
    _Group(
        "vLLM's plug-ins do not run here",
        "name adapters in --lora-modules",
        only={"VLLM_PLUGINS": [], "VLLM_LORA_RESOLVER_CACHE_DIR": [], "VLLM_LORA_RESOLVER_HF_REPO_LIST": []},
    ),
    _Group(
        "whoever may load an adapter may name any path",
        "guard the route with --admin-key",
        only={"VLLM_RUNTIME_LORA_ALLOWED_PATH_PREFIXES": []},
    ),
    _Group(
        "a request may always have up to 1,024 choices",
        "bound the load with --max-num-queued-reqs",
        only={"VLLM_MAX_N_SEQUENCES": [1024, 16384], "VLLM_MAX_COMPLETION_PROMPTS": [1024]},
    ),
    _Group(
        "a model's name is always checked", "use --served-model-name", only={"VLLM_SKIP_MODEL_NAME_VALIDATION": [0]}
    ),
    _Group("responses are stored", "use --responses-store-bytes 0", only={"VLLM_ENABLE_RESPONSES_API_STORE": [1]}),
    _Group("a flag sets the pool's size", "use --kv-cache-memory-bytes", only={"VLLM_CPU_KVCACHE_SPACE": [0]}),
    _Group("the log goes to stderr", "use --log-format and --log-level", only={"VLLM_LOGGING_CONFIG_PATH": []}),
)


@dataclass(frozen=True)
class VllmFlag:
    spelled: str
    group: _Group
    harmless: tuple[Any, ...] | None  # the accepted values; None accepts any value
    is_switch: bool = False
    is_list: bool = False
    short: str | None = None

    def refusal(self, given: Any) -> str | None:
        if is_harmless(given, self.harmless):
            return None
        value = _plain(given)
        shown = f"{self.spelled} {value if isinstance(given, list) else given}"
        if self.is_switch and value in (True, False):
            shown = self._stated(given)
        return f"{shown} is not supported: {self.group.why}; {self.group.instead}"

    def note(self, given: Any) -> str:
        return f"{self._stated(given)} changes nothing here: {self.group.why}"

    def _stated(self, given: Any) -> str:
        return self.spelled.replace("--", "--no-") if self.is_switch and not _plain(given) else self.spelled


def is_harmless(given: Any, harmless: tuple[Any, ...] | None) -> bool:
    """Returns whether `given` is among the `harmless` values. None accepts any value, and () only an empty one."""
    value = _plain(given)
    return harmless is None or value is None or value in (harmless or _EMPTY)


def _plain(value: Any) -> Any:
    """Normalises a value, so that it compares equal whether it came from the command line, YAML or Python."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return _plain(value[0]) if isinstance(value, list | tuple) and len(value) == 1 else value


def _read_flags() -> dict[str, VllmFlag]:
    flags, lists = {}, _LISTS.split()
    for group in _GROUPS:
        switches = group.switches.split()
        for name in [*switches, *group.options.split(), *group.only]:
            harmless = tuple(group.only[name]) if name in group.only else None
            is_switch = name in switches or any(isinstance(value, bool) for value in harmless or ())
            flag = VllmFlag(f"--{name}", group, harmless, is_switch, name in lists, _SHORT.get(name))
            flags[name.replace("-", "_")] = flag
    return flags


VLLM_FLAGS = _read_flags()
REPEATING = {"tokenizer_revision": "revision", "lora_dtype": "dtype"}  # accepted if equal to that setting


def _repeats(name: str, values: Mapping[str, Any]) -> bool:
    if name == "tokenizer_revision":
        return not values.get("tokenizer") and values[name] == (values.get(REPEATING[name]) or "main")
    return name in REPEATING and values[name] == values.get(REPEATING[name])


def change_images(values: Mapping[str, Any]) -> list[str]:
    """Returns the names of the flags in `values` that would change the results for images alone.

    Such a flag turns images off, instead of stopping a server that may only ever be sent text.
    """
    given = {name: _plain(values.get(name)) for name in ("media_io_kwargs", "default_mm_loras")}
    return [
        name
        for name, value in given.items()
        if isinstance(value, dict) and any(str(key).partition(".")[0] == "image" and it for key, it in value.items())
    ]


def judge(values: Mapping[str, Any], variables: Mapping[str, str]) -> list[str]:
    """Returns the log notes for the vLLM flags in `values` and for `variables`.

    Raises one error for all refused ones.
    """
    theirs = {name: value for name, value in values.items() if name in VLLM_FLAGS}
    refusals = [VLLM_FLAGS[name].refusal(value) for name, value in theirs.items() if not _repeats(name, values)]
    for group in _VARIABLES:
        refusals += [
            f"{name}={variables[name]} is not supported: {group.why}; unset it, and {group.instead}"
            for name, harmless in group.only.items()
            if name in variables and _plain(variables[name].lower()) not in harmless
        ]
    if any(refusals):
        raise StartupError("\n".join(filter(None, refusals)))
    unmet = change_images(theirs)
    notes = [VLLM_FLAGS[name].note(value) for name, value in theirs.items() if name not in unmet]
    notes += [
        f"{VLLM_FLAGS[name].spelled} is not supported for images, so it implies --language-model-only; remove its key "
        "`image` to serve them"
        for name in unmet
    ]
    if variables:
        notes.append(f"These variables change nothing here: {', '.join(sorted(variables))}")
    return notes
