"""Folds vLLM's --kv-transfer-config and --speculative-config into our own settings."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from monoserve.core.errors import StartupError
from monoserve.core.settings import ConnectorSettings, JsonObject, Settings, Writers
from monoserve.runner.budget import GIB

S = TypeVar("S", bound=Struct)

_FLAG = "--kv-transfer-config"
_NIXL, _HIDDEN, _OFFLOAD = "NixlConnector", "ExampleHiddenStatesConnector", "OffloadingConnector"
_EXAMPLE = '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'


class _Entry(Struct):
    """The other keys are NIXL's to judge. For the rest they mean nothing."""

    kv_connector: str
    kv_connector_module_path: str = ""
    kv_connector_extra_config: JsonObject = {}


class _Multi(Struct, forbid_unknown_fields=True):
    connectors: list[JsonObject]


class _Hidden(Struct, forbid_unknown_fields=True):
    shared_storage_path: Annotated[str, Meta(min_length=1)] | None = None
    num_writer_threads: Writers | None = None
    use_synchronization_lock: bool = True
    allow_custom_save_path: bool = False


class _Offload(Struct, forbid_unknown_fields=True):
    cpu_bytes_to_use: Annotated[float, Meta(gt=0, le=2**60)]
    block_size: int = 0  # changes nothing
    spec_name: Literal["CPUOffloadingSpec"] = "CPUOffloadingSpec"
    eviction_policy: Literal["lru"] = "lru"


class _HfConfig(Struct, forbid_unknown_fields=True):
    eagle_aux_hidden_state_layer_ids: Annotated[list[int], Meta(min_length=1)]


class _DraftConfig(Struct, forbid_unknown_fields=True):
    hf_config: _HfConfig


class _Extraction(Struct, forbid_unknown_fields=True):
    draft_model_config: _DraftConfig
    method: str = ""
    num_speculative_tokens: Literal[1] = 1


@dataclass
class Folded:
    settings: ConnectorSettings
    nixl_config: JsonObject = field(default_factory=dict)  # its own entry, which `nixl.settings` reads
    own: list[tuple[str, JsonObject]] = field(default_factory=list)  # package.module:Class, and its arguments
    with_lock_files: bool = False

    def set(self, name: str, value: object, flag: str) -> None:
        if value is not None:
            if (given := getattr(self.settings, name)) not in (value, getattr(ConnectorSettings, name)):
                raise StartupError(f"--{name.replace('_', '-')} is {given}, but {flag} says {value}; drop one")
            self.settings = dataclasses.replace(self.settings, **{name: value})  # type: ignore[arg-type]


def fold_configs(settings: Settings) -> Folded:
    ours, seen = settings.connectors, set()
    folded = Folded(dataclasses.replace(ours, hidden_states_layers=tuple(sorted(set(ours.hidden_states_layers)))))
    folded.own = [(name, {}) for name in ours.connector]
    if ours.speculative_config:
        folded.set("hidden_states_layers", _layers_of(ours.speculative_config), "--speculative-config")
    for entry, given in _entries(config) if (config := settings.transfer.kv_transfer_config) else ():
        name, extra = entry.kv_connector.replace("NixlPull", "Nixl"), entry.kv_connector_extra_config
        if entry.kv_connector_module_path or ":" in name:
            folded.own.append((":".join(filter(None, [entry.kv_connector_module_path, entry.kv_connector])), extra))
            continue
        if name in seen:
            raise StartupError(f"{_FLAG} lists {name} twice; drop one")
        seen.add(name)
        if name == _NIXL:
            folded.nixl_config = given
        elif name == _HIDDEN:
            _fold_hidden(folded, _read(extra, _Hidden, f"{_HIDDEN} in {_FLAG}"))
        elif name == _OFFLOAD:
            folded.set("kv_offload_gb", _read(extra, _Offload, f"{_OFFLOAD} in {_FLAG}").cpu_bytes_to_use / GIB, _FLAG)
        else:
            raise StartupError(
                f"{_FLAG} is not usable: there is no kv_connector {name!r}; choose from {_NIXL}, {_HIDDEN}, "
                f"{_OFFLOAD} and MultiConnector, or give package.module:Class"
            )
    return folded


def _entries(given: JsonObject) -> Iterator[tuple[_Entry, JsonObject]]:
    entry = _read(given, _Entry, _FLAG, f"; an example is {_EXAMPLE}")
    if entry.kv_connector != "MultiConnector":
        yield entry, given
        return
    inherited = {"kv_load_failure_policy": given.get("kv_load_failure_policy")}  # vLLM reads it at the top
    for inner in _read(entry.kv_connector_extra_config, _Multi, f"MultiConnector in {_FLAG}").connectors:
        yield from _entries(inherited | inner)


def _fold_hidden(folded: Folded, extra: _Hidden) -> None:
    if extra.allow_custom_save_path:
        raise StartupError(f"the server alone chooses file names; drop allow_custom_save_path from {_FLAG}")
    folded.set("hidden_states_dir", extra.shared_storage_path or folded.settings.hidden_states_dir or "/tmp", _FLAG)
    folded.set("hidden_states_writers", extra.num_writer_threads, _FLAG)
    folded.with_lock_files = extra.use_synchronization_lock


def _layers_of(given: JsonObject) -> tuple[int, ...]:
    if (method := given.get("method")) != "extract_hidden_states":
        raise StartupError(f"--speculative-config takes the method extract_hidden_states alone, not {method!r}")
    config = _read(given, _Extraction, "--speculative-config").draft_model_config.hf_config
    return tuple(sorted(set(config.eagle_aux_hidden_state_layer_ids)))


def _read(given: dict[str, Any], kind: type[S], what: str, hint: str = "") -> S:
    try:
        return msgspec.convert({key: value for key, value in given.items() if value is not None}, kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{what} is not usable: {error}{hint}") from None
