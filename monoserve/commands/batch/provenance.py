"""Digests of what a result depends on besides its request: the model's files, and the flags that change results.

The digests go into results' ids, so changing how one is computed would make older outputs impossible to resume. Nothing
here loads the model, because a run may have nothing left to do.
"""

import dataclasses
import hashlib
import json
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from monoserve.commands.batch.lines import Line
from monoserve.core.adapter import ADAPTER_FILES, parse_lora_module
from monoserve.core.errors import StartupError
from monoserve.core.files import read_json
from monoserve.core.settings import ParallelSettings, Settings
from monoserve.core.speculation import EXTRACTION, merge_shorthands
from monoserve.models.checkpoint import PROCESSOR_FILES, SMALL_FILES, Checkpoint, HubFailed, find_folder

log = logging.getLogger(__name__)

# Every setting is part of the digest unless one of these lists has it, so a new setting cannot be overlooked. These
# settings only locate files, whose contents are digested instead.
_LOCATIONS = ("model", "tokenizer", "revision", "download_dir", "hf_token", "lora_modules")
# These settings decide the context length, so they matter only for a result that the context cut short.
_CONTEXT = ("max_model_len", "gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override")
# These settings change only speed, rounding, or which requests are refused.
_HARMLESS = (
    *("served_model_name", "responses_store_bytes", "request_memory_bytes", "max_num_queued_reqs"),
    *("cpu_offload_gb", "enforce_eager", "block_size", "max_num_seqs", "max_num_batched_tokens", "max_logprobs"),
    *("enable_lora", "max_loras", "max_lora_rank", "allow_runtime_lora_updating", "max_cpu_loras"),
    *("enable_prefix_caching", "scheduling_policy", "engine_loop", "stall_timeout", "grammar_timeout"),
    *("speculative_config", "spec_method", "spec_model", "spec_tokens"),  # speculation never changes the output
    *("kv_role", "prefill_peer", "remote_prefill_min_tokens", "remote_prefill_timeout", "kv_peers", "kv_host"),
    *("kv_peer_timeout", "kv_lease_duration", "kv_load_failure_policy", "kv_offload_gb", "kv_events_config"),
    *("hidden_states_writers", "profiler_config", "disable_log_stats"),
    *(field.name for field in dataclasses.fields(ParallelSettings)),
    *("language_model_only", "limit_mm_per_prompt", "max_image_mb", "max_image_pixels", "image_fetch_timeout"),
    *("allowed_media_domains", "allowed_local_media_path", "media_url_allow_redirects"),
)
# These settings, like the processor's files, count only for a line with images.
_FOR_IMAGES = ("mm_processor_kwargs",)
_IMAGE_PART = re.compile(rb'"type":"(image_url|input_image|image_pil)"')  # as `Lines` encodes a body
_SYNONYMS = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "load_format": {"safetensors": "auto"},
}


class _Choice(msgspec.Struct):
    model: Any = None


class Provenance:
    """Computes the digests of the flags at once, and those of the files on first use, which reads the files."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._adapters = {source.name: source.path for source in map(parse_lora_module, settings.adapters.lora_modules)}
        self._model_digest = self._processor_digest = ""
        self._adapter_digests: dict[str, str] = {}
        changed = _changed(settings)
        uncounted = (*_LOCATIONS, *_CONTEXT, *_HARMLESS, *_FOR_IMAGES)
        counted = {name: value for name, value in changed.items() if name not in uncounted}
        self._for_images = {name: changed[name] for name in _FOR_IMAGES if name in changed}
        counted |= _contents_of_text_flags(settings)
        if merge_shorthands(settings.speculation).get("method") == EXTRACTION:
            counted["speculative_config"] = changed.get("speculative_config")
        self.counted_flags = ["--" + name.replace("_", "-") for name in (*counted, *self._for_images)]
        self.flags = digest(counted)
        self.flags_and_context = digest([counted, changed.get("max_model_len") or list(map(changed.get, _CONTEXT))])
        self.all_flags = digest(changed)

    def read_files(self) -> None:
        """Computes the digests of all files. This blocks, so call it before the event loop runs."""
        self._model()
        for path in self._adapters.values():
            self._adapter(path)

    def weights(self, line: Line) -> str:
        """Returns the digest of the model's files and of the files of the adapter that the line names."""
        path, model = self.adapter_path(line), self._model()
        model = digest([model, self._processor_digest]) if _IMAGE_PART.search(line.body) else model
        return digest([model, self._adapter(path)]) if path else model

    def for_line(self, flags: str, line: Line) -> str:
        """Adds to one of the digests of the flags those that count only for this line."""
        return digest([flags, self._for_images]) if self._for_images and _IMAGE_PART.search(line.body) else flags

    def adapter_path(self, line: Line) -> str | None:
        return self._adapters.get(str(msgspec.json.decode(line.body, type=_Choice).model)) if self._adapters else None

    def _model(self) -> str:
        if not self._model_digest:
            source = self._settings.source
            checkpoint = _served_checkpoint(self._settings)
            folders = [checkpoint.folder, *([Checkpoint(source.tokenizer, source).folder] if source.tokenizer else [])]
            files = [folder / name for folder in folders for name in SMALL_FILES if (folder / name).exists()]
            if self._settings.model.load_format != "dummy":
                log.info("Taking a checksum of the weights, to tell their results from others")
                files += checkpoint.weight_files()
            self._model_digest = _digest_of_files(files)
            processor = (checkpoint.folder / name for name in PROCESSOR_FILES)
            self._processor_digest = _digest_of_files([path for path in processor if path.exists()])
        return self._model_digest

    def _adapter(self, path: str) -> str:
        if path not in self._adapter_digests:
            try:
                folder = find_folder(path, ADAPTER_FILES, self._settings.source) or Path(path)
            except HubFailed as error:
                raise StartupError(f"the adapter {path} could not be fetched from Hugging Face: {error}") from None
            self._adapter_digests[path] = _digest_of_files([folder / file for file in ADAPTER_FILES])
        return self._adapter_digests[path]


def digest(value: object, length: int = 12) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def _changed(settings: Settings) -> dict[str, Any]:
    """Returns the settings that differ from their defaults, so that adding a setting in a later release changes no
    digest.
    """
    changed = {}
    for group in vars(settings).values():
        defaults = type(group)()
        for field in dataclasses.fields(group):
            value = getattr(group, field.name)
            value = _SYNONYMS[field.name].get(value, value) if field.name in _SYNONYMS else value
            if value != getattr(defaults, field.name):
                changed[field.name] = json.loads(json.dumps(value, default=str))  # YAML's keys may be of mixed types
    return changed


def _contents_of_text_flags(settings: Settings) -> dict[str, str]:
    template, defaults = settings.text.chat_template, settings.text.generation_config
    paths = {"chat_template": os.path.expanduser(template or "")}
    if defaults not in ("auto", "vllm"):
        paths["generation_config"] = os.path.join(defaults, "generation_config.json")
    return {name: _checksum(Path(path)) for name, path in paths.items() if os.path.isfile(path)}


def _served_checkpoint(settings: Settings) -> Checkpoint:
    checkpoint = Checkpoint(settings.source.model, settings.source)
    if "speculators_model_type" not in read_json(checkpoint.folder / "config.json"):
        return checkpoint
    from monoserve.models.draft_source import find_target  # it imports torch

    return find_target(settings)[1]


def _digest_of_files(paths: list[Path]) -> str:
    with ThreadPoolExecutor() as threads:
        checksums = threads.map(_checksum, paths)
        return digest([(path.name, checksum) for path, checksum in zip(paths, checksums, strict=True)])


def _checksum(path: Path) -> str:
    """Returns the SHA-256 of a file's contents.

    Size and time are not enough: a trainer's checkpoints all have the same size, and a copy has a different time.
    """
    real = path.resolve()
    if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):
        return real.name  # Hugging Face's cache names a large file after its SHA-256
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
