"""Translates vLLM's --kv-transfer-config, and its flags for hidden-state extraction, into monoserve's settings."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta, Struct

from monoserve.core.errors import StartupError
from monoserve.core.flags import read_json_flag, restate
from monoserve.core.settings import ConnectorSettings, JsonObject, Settings, Writers
from monoserve.core.speculation import EXTRACTION, merge_shorthands
from monoserve.device.memory import GIB

_FLAG = "--kv-transfer-config"
_NIXL, _HIDDEN, _OFFLOAD = "NixlConnector", "ExampleHiddenStatesConnector", "OffloadingConnector"
_EXAMPLE = '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'


class _Entry(Struct):
    """One connector in --kv-transfer-config. Further keys are checked for NIXL, and ignored for other connectors."""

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
    block_size: int = 0  # has no effect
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
    nixl_config: JsonObject = field(default_factory=dict)  # NIXL's entry, which `nixl.settings` reads
    own: list[tuple[str, JsonObject]] = field(default_factory=list)  # the user's package.module:Class, with arguments
    with_lock_files: bool = False

    def set(self, flag: str, **values: object) -> None:
        self.settings = restate(self.settings, flag, **values)


def fold_configs(settings: Settings) -> Folded:
    ours, seen = settings.connectors, set()
    folded = Folded(dataclasses.replace(ours, hidden_states_layers=tuple(sorted(set(ours.hidden_states_layers)))))
    folded.own = [(name, {}) for name in ours.connector]
    if (speculation := merge_shorthands(settings.speculation)).get("method") == EXTRACTION:
        folded.set("--speculative-config", hidden_states_layers=_layers_of(speculation))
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
            _fold_hidden(folded, read_json_flag(extra, _Hidden, f"{_HIDDEN} in {_FLAG}"))
        elif name == _OFFLOAD:
            size = read_json_flag(extra, _Offload, f"{_OFFLOAD} in {_FLAG}").cpu_bytes_to_use
            folded.set(_FLAG, kv_offload_gb=size / GIB)
        else:
            raise StartupError(
                f"{_FLAG} is not usable: there is no kv_connector {name!r}; choose from {_NIXL}, {_HIDDEN}, "
                f"{_OFFLOAD} and MultiConnector, or give package.module:Class"
            )
    return folded


def _entries(given: JsonObject) -> Iterator[tuple[_Entry, JsonObject]]:
    entry = read_json_flag(given, _Entry, _FLAG, _EXAMPLE)
    if entry.kv_connector != "MultiConnector":
        yield entry, given
        return
    inherited = {"kv_load_failure_policy": given.get("kv_load_failure_policy")}  # vLLM reads it at the top
    for inner in read_json_flag(entry.kv_connector_extra_config, _Multi, f"MultiConnector in {_FLAG}").connectors:
        yield from _entries(inherited | inner)


def _fold_hidden(folded: Folded, extra: _Hidden) -> None:
    if extra.allow_custom_save_path:
        raise StartupError(f"the server alone chooses file names; drop allow_custom_save_path from {_FLAG}")
    folder = extra.shared_storage_path or folded.settings.hidden_states_dir or "/tmp"
    folded.set(_FLAG, hidden_states_dir=folder, hidden_states_writers=extra.num_writer_threads)
    folded.with_lock_files = extra.use_synchronization_lock


def _layers_of(given: JsonObject) -> tuple[int, ...]:
    config = read_json_flag(given, _Extraction, "--speculative-config").draft_model_config.hf_config
    return tuple(sorted(set(config.eagle_aux_hidden_state_layer_ids)))
