"""Every setting, declared once. Flags, config files and help derive from these classes."""

import sys
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta, convert

Count = Annotated[int, Meta(ge=1)]
Whole = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0, le=86400)]
Ranks = Annotated[int, Meta(ge=1, le=1024)]
Writers = Annotated[int, Meta(ge=1, le=256)]
JsonObject = dict[str, Any]
Keys = tuple[Annotated[str, Meta(min_length=1)], ...]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]


def about(text: str, *, also: str | None = None, env: str | None = None, auto: bool = False) -> dict[str, Any]:
    """Returns a setting's metadata: its help, its alias, its environment variable, and whether `auto` means None."""
    return {"help": text, "also": also, "env": env, "auto": auto}


@dataclass(frozen=True)
class SourceSettings:
    """Where the files come from"""

    model: str = field(default="", metadata=about("a Hugging Face name or a folder; may be given without the flag"))
    tokenizer: str | None = field(default=None, metadata=about("a name or folder to load the tokenizer from"))
    revision: str | None = field(default=None, metadata=about("the model's branch, tag or commit"))
    download_dir: str | None = field(default=None, metadata=about("the download cache (default: Hugging Face's)"))
    hf_token: str | None = field(
        default=None, metadata=about("the Hugging Face token for gated models; HF_TOKEN and `hf auth login` work too")
    )


@dataclass(frozen=True)
class ModelSettings:
    """The model"""

    device: Literal["auto", "cuda", "cpu"] = field(
        default="auto", metadata=about("auto picks CUDA if there is a GPU, and fails if that GPU is unusable")
    )
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = field(
        default="auto",
        metadata=about("auto is float32 on a CPU; on a GPU, float16 for a float16 checkpoint, else bfloat16"),
    )
    quantization: str | None = field(
        default=None,
        metadata=about("fp8 quantises a 16-bit checkpoint as it loads; a quantised one needs no flag", also="-q"),
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = field(
        default="auto", metadata=about("auto is the model's dtype; fp8 holds twice the tokens of 16-bit KV")
    )
    cpu_offload_gb: Annotated[float, Meta(ge=0, le=2**30)] = field(
        default=0,
        metadata=about("GiB of each GPU's weights that stay in host memory, where it reads them in each step"),
    )
    load_format: Literal["auto", "safetensors", "dummy"] = field(
        default="auto", metadata=about("dummy makes random weights")
    )
    hf_overrides: JsonObject = field(default_factory=dict, metadata=about("values that replace those of config.json"))
    seed: int | None = field(
        default=None, metadata=about("seeds dummy weights, and requests without a seed (default: random)")
    )
    enforce_eager: bool = field(default=False, metadata=about("launch kernels one by one, without CUDA graphs"))
    logprobs_mode: LogprobsMode = field(
        default="raw_logprobs",
        metadata=about("processed values are taken after bias, penalties, temperature, top-k and top-p"),
    )


@dataclass(frozen=True)
class ParallelSettings:
    """One model on several GPUs"""

    tensor_parallel_size: Ranks = field(default=1, metadata=about("GPUs that divide each layer", also="-tp"))
    pipeline_parallel_size: Ranks = field(
        default=1, metadata=about("stages, each with some of the layers and GPUs of its own", also="-pp")
    )
    pipeline_layer_partition: tuple[Count, ...] = field(
        default=(),
        metadata=about("the layers of each stage, such as 42,38 (default: balanced)", env="VLLM_PP_LAYER_PARTITION"),
    )
    decode_context_parallel_size: Ranks = field(
        default=1, metadata=about("GPUs that divide a KV head's tokens, instead of each holding a copy", also="-dcp")
    )
    enable_expert_parallel: bool = field(
        default=False, metadata=about("give each GPU whole experts, instead of a slice of every one", also="-ep")
    )
    nnodes: Ranks = field(default=1, metadata=about("machines, each of which runs this command", also="-n"))
    node_rank: Annotated[int, Meta(ge=0)] = field(
        default=0, metadata=about("this machine's number; machine 0 serves HTTP", also="-r")
    )
    master_addr: str = field(default="127.0.0.1", metadata=about("the address at which the others reach machine 0"))
    master_port: Annotated[int, Meta(ge=0, le=65535)] = field(default=29501, metadata=about("the port at that address"))
    headless: bool = field(default=False, metadata=about("serve no HTTP, which any --node-rank above 0 implies"))

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size


@dataclass(frozen=True)
class AdapterSettings:
    """LoRA adapters"""

    enable_lora: bool = field(default=False, metadata=about("serve adapters beside the model"))
    max_loras: Annotated[int, Meta(ge=1, le=64)] = field(
        default=1, metadata=about("how many adapters are on the GPU at once, and so can share a step")
    )
    max_lora_rank: Annotated[int, Meta(ge=1, le=512)] = field(
        default=16, metadata=about("the highest rank that an adapter may have")
    )
    lora_modules: tuple[str, ...] = field(
        default=(), metadata=about("adapters to serve, each NAME=PATH or JSON with name, path and base_model_name")
    )
    allow_runtime_lora_updating: bool = field(
        default=False,
        metadata=about("let operators load and unload adapters over HTTP", env="VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
    )
    max_cpu_loras: Count | None = field(
        default=None,
        metadata=about("LoRARequests that an LLM keeps in host memory (default: --max-loras); a server keeps all"),
    )


@dataclass(frozen=True)
class CapacitySettings:
    """Capacity"""

    max_model_len: Count | None = field(
        default=None, metadata=about("tokens of prompt plus output (default: the model's, or what fits)", auto=True)
    )
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = field(
        default=0.92, metadata=about("the share of the card for weights, buffers and KV, if that much is free")
    )
    kv_cache_memory_bytes: Count | None = field(
        default=None, metadata=about("the KV pool's size, such as 20G (default: the memory that is left; on a CPU, 4G)")
    )
    num_gpu_blocks_override: Count | None = field(
        default=None, metadata=about("the KV pool's size in blocks of every layer")
    )
    block_size: Literal[16, 32, 64, 128] = field(default=64, metadata=about("tokens in a KV block"))
    max_num_seqs: Annotated[int, Meta(ge=1, le=4096)] | None = field(
        default=None, metadata=about("sequences running at once (default: 1024 from 70 GiB up, else 256; CPU: 64)")
    )
    max_num_batched_tokens: Annotated[int, Meta(ge=1, le=65536)] | None = field(
        default=None, metadata=about("tokens in a step (default: 8192 from 70 GiB up, else 2048; CPU: 512)")
    )
    max_logprobs: Annotated[int, Meta(ge=0, le=1024)] = field(
        default=20, metadata=about("the most alternatives that a request may ask for at each token")
    )


@dataclass(frozen=True)
class SchedulerSettings:
    """Scheduling"""

    enable_prefix_caching: bool = field(default=True, metadata=about("reuse the KV of shared prompt prefixes"))
    scheduling_policy: Literal["fcfs", "priority"] = field(
        default="fcfs", metadata=about("priority serves requests with a lower `priority` first")
    )


@dataclass(frozen=True)
class EngineSettings:
    """The engine"""

    engine_loop: str = field(
        default="overlap",
        metadata=about("overlap, sync, package.module:Class, or a monoserve.engine_loops entry point"),
    )
    stall_timeout: Annotated[float, Meta(gt=0)] = field(
        default=300, metadata=about("the server fails if work waits and no step finishes for this many seconds")
    )
    weight_transfer_config: JsonObject = field(
        default_factory=dict, metadata=about("take a trainer's weights over NCCL: backend (nccl), timeout, packing")
    )


@dataclass(frozen=True)
class SpeculationSettings:
    """Speculative decoding"""

    speculative_config: JsonObject = field(
        default_factory=dict,
        metadata=about(
            "method (ngram, draft_model or eagle3), model, num_speculative_tokens, adaptive, and more", also="-sc"
        ),
    )
    spec_method: str | None = field(default=None, metadata=about("short for --speculative-config.method"))
    spec_model: str | None = field(default=None, metadata=about("short for --speculative-config.model"))
    spec_tokens: Count | None = field(
        default=None, metadata=about("short for --speculative-config.num_speculative_tokens")
    )


@dataclass(frozen=True)
class TransferSettings:
    """Prefill and decode on separate servers"""

    kv_role: Literal["none", "producer", "consumer", "both"] = field(
        default="none", metadata=about("a producer prefills for others, and a consumer decodes from their KV")
    )
    prefill_peer: tuple[str, ...] = field(
        default=(), metadata=about("URLs of producers to send long prompts to; this makes the server a consumer")
    )
    remote_prefill_min_tokens: Annotated[int, Meta(ge=0)] = field(
        default=256, metadata=about("a prompt goes to a prefill peer if more tokens than this are not cached here")
    )
    remote_prefill_timeout: Seconds = field(
        default=20, metadata=about("seconds without progress after which a prefill peer loses a prompt")
    )
    kv_peers: tuple[str, ...] = field(
        default=(), metadata=about("networks, such as 10.0.0.0/8, and hosts that a request may name for its KV")
    )
    kv_peer_timeout: Seconds = field(default=5, metadata=about("seconds of silence after which a peer counts as gone"))
    kv_lease_duration: Seconds = field(
        default=30, metadata=about("seconds that a producer holds a prompt's KV unless its consumer renews the lease")
    )
    kv_load_failure_policy: Literal["recompute", "fail"] = field(
        default="recompute", metadata=about("what a consumer does with a request whose KV it cannot read")
    )
    kv_host: str | None = field(
        default=None,
        metadata=about(
            "the address at which consumers reach this producer (default: the one that the router used)",
            env="VLLM_NIXL_SIDE_CHANNEL_HOST",
        ),
    )
    kv_transfer_config: JsonObject = field(
        default_factory=dict, metadata=about("one connector in vLLM's syntax, or several as a MultiConnector")
    )


@dataclass(frozen=True)
class ConnectorSettings:
    """Hidden states, the host tier, KV events, and connectors of your own"""

    hidden_states_dir: Annotated[str, Meta(min_length=1)] | None = field(
        default=None, metadata=about("a folder where each request's hidden states are saved")
    )
    hidden_states_layers: tuple[int, ...] = field(
        default=(),
        metadata=about("the layers to save, such as 2,18,33,36: 0 is the embedding, and i is layer i's output"),
    )
    hidden_states_writers: Writers = field(default=8, metadata=about("threads that write the files"))
    kv_offload_gb: Annotated[float, Meta(ge=0, le=2**30)] = field(
        default=0,
        metadata=about("GiB of pinned host memory for the KV blocks that the GPU evicts", also="--kv-offloading-size"),
    )
    kv_events_config: JsonObject = field(
        default_factory=dict,
        metadata=about("enable_kv_cache_events, endpoint, replay_endpoint, topic, buffer_steps, hwm"),
    )
    connector: tuple[str, ...] = field(default=(), metadata=about("package.module:Class of a connector of your own"))


@dataclass(frozen=True)
class ObserveSettings:
    """Profiling and logs"""

    profiler_config: JsonObject = field(
        default_factory=dict,
        metadata=about("torch_profiler_dir, profiler (torch or cuda), delay_iterations, max_iterations; all optional"),
    )
    disable_log_stats: bool = field(default=False, metadata=about("do not log statistics every 10 s"))
    log_format: Literal["text", "json"] = field(default="text", metadata=about("json writes an object on each line"))
    log_level: Annotated[str, Meta(pattern="(?i)^(debug|info|warn(ing)?|error|critical)$")] = field(
        default="info", metadata=about("debug, info, warning, error or critical", env="VLLM_LOGGING_LEVEL")
    )


@dataclass(frozen=True)
class TextSettings:
    """Defaults for requests"""

    chat_template: str | None = field(default=None, metadata=about("a Jinja file, or the template itself"))
    default_chat_template_kwargs: JsonObject = field(
        default_factory=dict, metadata=about("variables for the chat template; a request can override them")
    )
    system_start_date: str | None = field(
        default=None, metadata=about("the date in gpt-oss's prompts, in place of today's", env="VLLM_SYSTEM_START_DATE")
    )
    generation_config: str = field(
        default="auto", metadata=about("sampling defaults: auto (the model's), vllm (none), or a folder")
    )
    override_generation_config: JsonObject = field(
        default_factory=dict, metadata=about("values that replace those sampling defaults")
    )
    parse_special_tokens: bool = field(
        default=False,
        metadata=about("read special tokens in user and tool messages and in tool definitions, as transformers does"),
    )
    tool_call_parser: str = field(
        default="auto",
        metadata=about("auto (from the chat template), hermes, qwen3_coder, gemma4, llama3_json, mistral or openai"),
    )
    reasoning_parser: str = field(
        default="auto",
        metadata=about(
            "auto (from the chat template), none, gemma4, openai_gptoss, or qwen3 or deepseek_r1 for <think>"
        ),
    )
    structured_outputs_config: JsonObject = field(
        default_factory=dict, metadata=about("disable_any_whitespace, reasoning_parser; the backend is llguidance")
    )
    grammar_timeout: Seconds = field(
        default=10, metadata=about("seconds that a request's schema or grammar may take to compile")
    )


@dataclass(frozen=True)
class ImageSettings:
    """Images"""

    language_model_only: bool = field(default=False, metadata=about("refuse images, and do not load the image tower"))
    limit_mm_per_prompt: JsonObject = field(
        default_factory=dict, metadata=about('the most images in a prompt, such as {"image": 4} (default: 999)')
    )
    mm_processor_kwargs: JsonObject = field(
        default_factory=dict, metadata=about("options for resizing, which replace those of the model's processor")
    )
    max_image_mb: Annotated[float, Meta(ge=0, le=2**30)] = field(
        default=32,
        metadata=about("MiB in an image's file; 0 sets no limit", env="VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB"),
    )
    max_image_pixels: Whole = field(
        default=2**26,
        metadata=about("pixels in an image before it is resized; 0 sets no limit", env="VLLM_MAX_IMAGE_PIXELS"),
    )
    allowed_media_domains: tuple[str, ...] = field(
        default=(), metadata=about("the only hosts to fetch images from, public or not (default: all public hosts)")
    )
    allowed_local_media_path: str | None = field(
        default=None, metadata=about("a folder whose files a request may name in a file: URL")
    )
    image_fetch_timeout: Seconds = field(
        default=10, metadata=about("seconds that fetching an image may take", env="VLLM_IMAGE_FETCH_TIMEOUT")
    )
    media_url_allow_redirects: bool = field(
        default=True, metadata=about("follow redirects to an image", env="VLLM_MEDIA_URL_ALLOW_REDIRECTS")
    )

    @property
    def max_images(self) -> int:
        """The most images in one prompt. If it is 0, no tower is loaded."""
        limit = self.limit_mm_per_prompt.get("image")
        count = limit.get("count") if isinstance(limit, dict) else limit  # vLLM's long form has sizes for profiling too
        most: int = 999 if count is None else convert(count, Whole, strict=False)
        return 0 if self.language_model_only else most

    @property
    def byte_limit(self) -> int:
        return int(self.max_image_mb * 2**20) or sys.maxsize

    @property
    def pixel_limit(self) -> int:
        return self.max_image_pixels or sys.maxsize


@dataclass(frozen=True)
class ServerSettings:
    """The HTTP server"""

    host: str = field(default="127.0.0.1", metadata=about("the address to listen on"))
    port: Annotated[int, Meta(ge=0, le=65535)] = field(default=8000, metadata=about("0 picks a free one"))
    api_key: Keys = field(
        default=(),
        metadata=about("keys for all routes but health checks and /metrics; each key is a tenant", env="VLLM_API_KEY"),
    )
    admin_key: Keys = field(
        default=(),
        metadata=about("keys for control routes, such as /sleep, which refuse API keys", env="MONOSERVE_ADMIN_KEY"),
    )
    open_control_routes: bool = field(
        default=False,
        metadata=about("with no key set, serve control routes beyond loopback too", env="VLLM_SERVER_DEV_MODE"),
    )
    served_model_name: tuple[str, ...] = field(
        default=(), metadata=about("the names that requests may use (default: the model as given)")
    )
    shutdown_timeout: Annotated[float, Meta(ge=0)] = field(
        default=30, metadata=about("seconds that open requests get to finish after SIGTERM")
    )
    max_num_queued_reqs: Count = field(
        default=16384, metadata=about("choices that may wait or run at once; further requests get 503")
    )
    request_memory_bytes: Annotated[int, Meta(ge=2**20)] = field(
        default=2 * 2**30,
        metadata=about("host memory for all open requests, such as 8G; further requests get 503"),
    )
    client_timeout: Seconds = field(
        default=120, metadata=about("seconds that a client may send or read nothing before it is disconnected")
    )
    allowed_origins: tuple[str, ...] = field(
        default=(), metadata=about("web origins that may call the API (CORS), or * for all")
    )
    ssl_certfile: str | None = field(default=None, metadata=about("a PEM certificate chain, to serve over TLS"))
    ssl_keyfile: str | None = field(default=None, metadata=about("the private key, if it is in another file"))
    responses_store_bytes: Annotated[int, Meta(ge=0)] = field(
        default=256 * 2**20, metadata=about("memory for stored responses, such as 1G, with LRU eviction")
    )
    enable_log_requests: bool = field(default=False, metadata=about("log a line for each request, without its text"))
    otlp_traces_endpoint: str | None = field(
        default=None, metadata=about("an OpenTelemetry collector, which gets a span for each request that generates")
    )

    @property
    def has_tenants(self) -> bool:
        return len(set(self.api_key)) > 1


@dataclass(frozen=True)
class Settings:
    source: SourceSettings = field(default_factory=SourceSettings)
    server: ServerSettings = field(default_factory=ServerSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    parallel: ParallelSettings = field(default_factory=ParallelSettings)
    adapters: AdapterSettings = field(default_factory=AdapterSettings)
    capacity: CapacitySettings = field(default_factory=CapacitySettings)
    scheduler: SchedulerSettings = field(default_factory=SchedulerSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
    speculation: SpeculationSettings = field(default_factory=SpeculationSettings)
    transfer: TransferSettings = field(default_factory=TransferSettings)
    connectors: ConnectorSettings = field(default_factory=ConnectorSettings)
    observe: ObserveSettings = field(default_factory=ObserveSettings)
    text: TextSettings = field(default_factory=TextSettings)
    images: ImageSettings = field(default_factory=ImageSettings)

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.server.served_model_name or (self.source.model,)
