"""Parses settings from command-line flags and a YAML file, with vLLM's names and syntax."""

import argparse
import dataclasses
import difflib
import json
import logging
import os
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from monoserve.core.errors import StartupError
from monoserve.core.files import read_yaml
from monoserve.core.settings import ImageSettings, ParallelSettings, Settings
from monoserve.core.vllm_flags import REPEATING, VLLM_FLAGS, change_images, is_harmless, judge

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class _Flag:
    group: str
    field: dataclasses.Field[Any]
    kind: Any  # the declared type without its bounds, such as `int | None`

    @property
    def is_list(self) -> bool:
        return get_origin(self.kind) is tuple

    @property
    def is_json(self) -> bool:
        return get_origin(self.kind) is dict

    @property
    def is_text(self) -> bool:
        return not self.is_json and str in (self.kind, *get_args(self.kind))

    @property
    def choices(self) -> tuple[Any, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()


_GROUPS = get_type_hints(Settings)
_FLAGS = {
    field.name: _Flag(name, field, get_type_hints(group)[field.name])
    for name, group in _GROUPS.items()
    for field in dataclasses.fields(group)
}
_ALSO = {also: name for name, flag in _FLAGS.items() if (also := flag.field.metadata["also"])}
_ALSO |= {flag.short: name for name, flag in VLLM_FLAGS.items() if flag.short}
# The fields of `EngineArgs`, with `model` first. A script may have flags of its own for its log and its server.
ENGINE_FLAGS = (
    *(name for name, flag in _FLAGS.items() if flag.group != "server" and name not in ("log_format", "log_level")),
    *("served_model_name", "enable_log_requests", "otlp_traces_endpoint", *VLLM_FLAGS),
)
_VARIABLES = {env: name for name, flag in _FLAGS.items() if (env := flag.field.metadata["env"])}
_READ_ELSEWHERE = ("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES",)

# Keys that a released version accepted in config files and ignored, each with the values that it accepted (see
# `is_harmless`). Such an entry is dropped, so that stored files still open. With any other value the key is unknown.
_NO_EFFECT = """cuda_graph_sizes disable_frontend_multiprocessing disable_mm_preprocessor_cache lora_extra_vocab_size
guided_decoding_disable_fallback max_prompt_adapter_token max_prompt_adapters max_seq_len_to_capture swap_space
multi_step_stream_outputs num_lookahead_slots num_scheduler_steps scheduler_delay_factor tokenizer_pool_extra_config
tokenizer_pool_size tokenizer_pool_type use_v2_block_manager"""
_ONLY_OFF = """disable_async_output_proc enable_lora_bias enable_prompt_adapter guided_decoding_disable_any_whitespace
guided_decoding_disable_additional_properties worker_use_ray"""
_ONLY_EMPTY = """logits_processor_pattern long_lora_scaling_factors ngram_prompt_lookup_max ngram_prompt_lookup_min
num_speculative_tokens override_pooler_config quantization_param_path rope_scaling rope_theta speculative_model"""
_RETIRED_KEYS: dict[str, tuple[Any, ...] | None] = {
    **dict.fromkeys(_NO_EFFECT.split()),
    **dict.fromkeys(_ONLY_OFF.split(), (False,)),
    **dict.fromkeys(_ONLY_EMPTY.split(), ()),
    **dict.fromkeys(["disable_log_requests", "enable_reasoning"], (True,)),
    "guided_decoding_backend": ("auto", "guidance", "xgrammar", "outlines", "lm-format-enforcer"),
    "preemption_mode": ("recompute",),
    "speculative_draft_tensor_parallel_size": (1,),
    "task": ("auto", "generate"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="a Hugging Face name or a folder")
    parser.add_argument("--config", metavar="FILE.yaml", help="flags as YAML keys; the command line wins")
    _add_named(parser, {*_FLAGS, *VLLM_FLAGS})
    parser.epilog = "vLLM's other flags are accepted with a note if they cannot matter here, and refused if they would."


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Adds flags to a script's own parser, unless it has them. A flag that is not given is None."""
    taken = parser._option_string_actions
    names = [name for name in ENGINE_FLAGS if _spelled(name) not in taken]
    _add_named(parser, names, has_short=False)
    parser.set_defaults(**{name: None for name in names if parser.get_default(name) is argparse.SUPPRESS})


def _add_named(parser: argparse.ArgumentParser, names: Container[str], has_short: bool = True) -> None:
    sections = {name: parser.add_argument_group(group.__doc__) for name, group in _GROUPS.items()}
    for name, flag in _FLAGS.items():
        if name not in names:
            continue
        default, about = flag.field.default, flag.field.metadata
        options: dict[str, Any] = {"help": about["help"], "default": argparse.SUPPRESS, "dest": name}
        if default and default is not dataclasses.MISSING:
            options["help"] += f" (default: {'on' if default is True else default})"
        if about["env"]:
            options["help"] += f" (or set {about['env']})"
        if flag.kind is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif flag.choices:
            options["metavar"] = "|".join(map(str, flag.choices))
        else:
            options["metavar"] = _placeholder(name)
        if flag.is_list:
            options |= {"nargs": "+", "action": "extend"}
        sections[flag.group].add_argument(
            *filter(None, [_spelled(name), about["also"] if has_short else None]), **options
        )
    for name, other in VLLM_FLAGS.items():
        if name not in names:
            continue
        options = {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS, "dest": name}
        if other.is_switch:
            options["action"] = argparse.BooleanOptionalAction
        elif other.is_list:
            options |= {"nargs": "+", "action": "extend"}
        parser.add_argument(*filter(None, [other.spelled, other.short if has_short else None]), **options)


def parse_settings(parser: argparse.ArgumentParser, arguments: list[str]) -> Settings:
    plain, dotted = _split_dotted(arguments)
    parsed, unknown = parser.parse_known_args(plain)
    if unknown:
        name = unknown[0].partition("=")[0]
        raise _unknown(name.lstrip("-")) if name.startswith("-") else StartupError(f"unexpected argument {name!r}")
    values = {name: os.environ[env] for env, name in _VARIABLES.items() if os.getenv(env)}
    given = {name: value for name, value in vars(parsed).items() if name in _FLAGS or name in VLLM_FLAGS}
    values |= _read_config(Path(parsed.config), overridden=given) if parsed.config else {}
    values |= given
    if parsed.positional_model:
        if given.get("model", parsed.positional_model) != parsed.positional_model:
            raise StartupError(f"unexpected argument {parsed.positional_model!r}, since --model names the model")
        values["model"] = parsed.positional_model
    if not values.get("model"):
        raise StartupError("name a model: monoserve serve MODEL, where MODEL is a Hugging Face name or a folder")
    return make_settings(_with_dotted(values, dotted))


def make_settings(values: Mapping[str, Any]) -> Settings:
    """Validates values, keyed by setting name, and builds the settings.

    A vLLM flag that monoserve has no setting for is logged or refused.
    """
    unread = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("VLLM_") and value and name not in (*_VARIABLES, *_READ_ELSEWHERE)
    }
    notes = judge(values, unread)
    groups: dict[str, dict[str, Any]] = {name: {} for name in _GROUPS}
    for key, value in values.items():
        if key not in VLLM_FLAGS:
            converted = _convert(name := _name_of(_spelled(key)), value)
            groups[_FLAGS[name].group][name] = converted
    if change_images(values):
        groups["images"]["language_model_only"] = True
    for note in notes:
        log.warning("%s", note)  # a process that uses `LLM` may have no log handler, and would then drop lower levels
    settings = Settings(**{name: group(**groups[name]) for name, group in _GROUPS.items()})
    _check_ranks(settings.parallel, values.get("distributed_executor_backend"))
    _check_image_limit(settings.images)
    return settings


def _check_image_limit(images: ImageSettings) -> None:
    try:
        _ = images.max_images
    except msgspec.ValidationError as error:
        raise StartupError(f'--limit-mm-per-prompt is not usable: {error}; an example is {{"image": 4}}') from None


def _check_ranks(parallel: ParallelSettings, backend: object) -> None:
    ranks, nodes = parallel.num_ranks, parallel.nnodes
    if ranks % nodes:
        raise StartupError(
            f"--nnodes {nodes} does not divide the {ranks} ranks, which are --tensor-parallel-size times "
            "--pipeline-parallel-size"
        )
    if parallel.node_rank >= nodes:
        raise StartupError(f"--node-rank {parallel.node_rank} must be below --nnodes {nodes}")
    if parallel.headless and not parallel.node_rank:
        raise StartupError("--headless is for machines with a --node-rank above 0, since machine 0 serves HTTP")
    if ranks > 1 and backend == "external_launcher":  # each of the launcher's processes would start all the ranks
        raise StartupError(
            "with external_launcher, each process has one GPU. Leave the parallel sizes at 1, or run `monoserve serve` "
            "with them on GPUs of its own"
        )


def read_json_flag(given: Mapping[str, Any], kind: type[T], what: str, example: str = "") -> T:
    """Converts the value of a JSON flag to `kind`. A null counts as absent."""
    try:
        return msgspec.convert({key: value for key, value in given.items() if value is not None}, kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{what} is not usable: {error}" + (example and f"; an example is {example}")) from None


def restate(group: T, flag: str, **values: object) -> T:
    """Returns `group` with the `values` that another flag, `flag`, sets.

    A None value sets nothing, and a value that contradicts the setting's own flag is an error.
    """
    said = {name: value for name, value in values.items() if value is not None}
    for name, value in said.items():
        if (given := getattr(group, name)) not in (value, _FLAGS[name].field.default):
            raise StartupError(f"{_spelled(name)} is {given}, but {flag} says {value}; drop one")
    return dataclasses.replace(group, **said)  # type: ignore[type-var]


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def _name_of(spelling: str) -> str:
    return _ALSO.get(spelling.replace("_", "-")) or spelling.lstrip("-").replace("-", "_")


def _placeholder(name: str) -> str:
    """Returns the placeholder for a flag's value in the help, which is its unit if it has one."""
    last, flag = name.rsplit("_", 1)[-1], _FLAGS[name]
    if last in ("timeout", "duration"):
        return "SECONDS"
    if flag.kind in (int, int | None) and last not in ("bytes", "port"):
        return "N"
    return "JSON" if flag.is_json else {"gb": "GIB", "mb": "MIB", "utilization": "SHARE"}.get(last, last.upper())


def _unknown(name: str) -> StartupError:
    close = difflib.get_close_matches(name.replace("-", "_"), [*_FLAGS, *VLLM_FLAGS], n=1, cutoff=0.75)
    hint = f"did you mean {_spelled(close[0])}?" if close else "`monoserve serve --help` lists them"
    if _name_of(name) == "disable_log_requests":  # the nearest flag does the opposite
        hint = "drop it, since requests are not logged by default"
    return StartupError(f"there is no setting {_spelled(name)}; {hint}")


def _convert(name: str, given: Any) -> Any:
    if name not in _FLAGS:
        raise _unknown(name)
    flag, value = _FLAGS[name], given
    if flag.field.metadata["auto"] and given in ("auto", "-1", -1):
        return None
    try:
        if flag.is_list:
            items = given if isinstance(given, list | tuple) else [given]
            value = [json.dumps(item, default=str) if isinstance(item, dict) else str(item) for item in items]
            # A JSON list, which is how vLLM takes --allowed-origins.
            if len(value) == 1 and re.fullmatch(r'\[\s*(".*")?\s*\]', value[0], re.DOTALL):
                value = json.loads(value[0])
            elif int in get_args(flag.kind):
                value = [part.strip() for item in value for part in item.split(",")]
        elif name == "limit_mm_per_prompt" and re.fullmatch(r"(\w+=\d+,?)+", str(given)):  # stored configs have this
            value = {kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", given)}
        elif flag.is_json and isinstance(given, str | None):
            value = {} if given is None else json.loads(given)
        elif flag.kind is float and isinstance(given, str):
            value = float(given)
        elif flag.kind in (int, int | None) and (size := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", str(given))):
            value = int(Decimal(size[1]) * (1024 if size[2].isupper() else 1000) ** ("kmgt".index(size[2].lower()) + 1))
        return msgspec.convert(value, flag.field.type, strict=False)
    except ValueError as error:
        problem = f"choose from {', '.join(map(str, flag.choices))}" if flag.choices else str(error)
        raise StartupError(f"{_spelled(name)} cannot be {given!r}: {problem} ({flag.field.metadata['help']})") from None


def _split_dotted(arguments: list[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """Replaces underscores in flags with dashes, and separates out dotted flags such as --hf-overrides.a.b=1."""
    plain, dotted, rest = [], [], iter(arguments)
    for argument in rest:
        flag, equals, value = argument.partition("=")
        if "." in flag and (flag.startswith("--") or flag.partition(".")[0] in _ALSO):
            dotted.append((flag, value if equals else next(rest, "")))
        elif flag.startswith("--"):
            plain.append(flag.replace("_", "-") + equals + value)
        else:
            plain.append(argument)
    return plain, dotted


def _with_dotted(values: dict[str, Any], dotted: list[tuple[str, str]]) -> dict[str, Any]:
    for path, text in dotted:
        spelling, *keys, last = path.split(".")
        if (name := _name_of(spelling)) in VLLM_FLAGS:  # such a flag is accepted or refused whatever its keys are
            earlier = values.get(name)
            values[name] = (earlier if isinstance(earlier, dict) else {}) | {".".join([*keys, last]): text}
            continue
        if name not in _FLAGS or not _FLAGS[name].is_json:
            raise _unknown(path.lstrip("-"))
        target = values[name] = _convert(name, values.get(name, {}))
        for key in keys:
            if not isinstance(target.get(key), dict):
                target[key] = {}
            target = target[key]
        if last.endswith("+"):  # vLLM's syntax for appending to a list
            earlier = target.get(last := last[:-1])
            target[last] = [*(earlier if isinstance(earlier, list) else []), *text.split(",")]
            continue
        try:
            target[last] = json.loads(text)
        except ValueError:
            target[last] = text
    return values


def _read_config(path: Path, overridden: Container[str]) -> dict[str, Any]:
    values, retired = {}, []
    for entry in read_yaml(path):
        name, value = _name_of(_spelled(entry.key)), entry.value
        if name.startswith("no_") and name[3:] in (*_FLAGS, *VLLM_FLAGS, *_RETIRED_KEYS) and isinstance(value, bool):
            name, value = name[3:], not value
        if value is None and name in ("api_key", "admin_key") and name not in overridden:
            hint = "a key that begins with # needs quotes"
            log.warning("%s, line %d: %s has no value, so it sets no key; %s", path, entry.line, entry.key, hint)
        if value is None or name in overridden:
            continue
        if name in _RETIRED_KEYS and is_harmless(value, _RETIRED_KEYS[name]):
            retired.append(entry.key)
            continue
        is_text = name in _FLAGS and _FLAGS[name].is_text
        values[name] = entry.as_written if is_text else value  # YAML would read the key 0123 as 83
        try:
            if name in VLLM_FLAGS:
                judge({} if name in REPEATING else {name: value}, {})
            else:
                _convert(name, values[name])
        except StartupError as error:
            raise StartupError(f"{path}, line {entry.line}: {error}") from None
    if retired:
        log.warning("%s: remove these keys, which are retired and have no effect: %s", path, ", ".join(retired))
    return values
