"""Checks the transfer settings, and folds vLLM's --kv-transfer-config into them."""

import dataclasses
import ipaddress
import logging
import re
from typing import Any, Literal

import msgspec
from msgspec import Struct
from yarl import URL

from monoserve.connectors.nixl.params import WORD
from monoserve.core.errors import StartupError
from monoserve.core.flags import read_json_flag, restate
from monoserve.core.settings import Seconds, TransferSettings

log = logging.getLogger(__name__)

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_HOST_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
# These tune parts of vLLM that have no counterpart here.
_IGNORED = {"engine_id", "kv_buffer_device", "kv_buffer_size", "kv_ip", "kv_port", "kv_rank", "kv_parallel_size"}
_IGNORED |= {"enable_permute_local_kv", "enforce_handshake_compat", "engine_ttl", "num_threads"}
_IGNORED |= {"decoder_kv_blocks_ttl", "kv_recompute_threshold", "push_registration_timeout"}


class _Extra(Struct, forbid_unknown_fields=True):
    kv_lease_duration: Seconds | None = None
    backends: tuple[Literal["UCX"], ...] = ()
    bidirectional_kv_xfer: bool = False


class _Config(Struct, forbid_unknown_fields=True):
    kv_connector: Literal["NixlConnector", "NixlPullConnector"]
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"]
    kv_load_failure_policy: Literal["recompute", "fail"] | None = None
    kv_connector_extra_config: _Extra = msgspec.field(default_factory=_Extra)


def resolve_settings(settings: TransferSettings) -> TransferSettings:
    changes = _from_vllm(settings.kv_transfer_config) if settings.kv_transfer_config else {}
    settings = restate(settings, "--kv-transfer-config", **changes)
    role = settings.kv_role
    if settings.kv_host and not re.search(WORD, settings.kv_host):
        raise StartupError(f"--kv-host {settings.kv_host} must be an address or a host name alone")
    if settings.prefill_peer and role == "producer":
        raise StartupError("a producer sends no prompt to a --prefill-peer; drop that, or use --kv-role both")
    return dataclasses.replace(
        settings,
        kv_role="consumer" if settings.prefill_peer and role == "none" else role,
        prefill_peer=tuple(dict.fromkeys(map(_peer_url, settings.prefill_peer))),
        kv_peers=tuple(part.strip() for entry in settings.kv_peers for part in entry.split(",") if part.strip()),
        kv_host=None if settings.kv_host in ("", "0.0.0.0", "::") else settings.kv_host,
    )


def split_peers(entries: tuple[str, ...]) -> tuple[list[Network], set[str]]:
    """Splits the entries of --kv-peers into networks and host names."""
    networks, names = [], set()
    for entry in entries:
        try:
            networks.append(ipaddress.ip_network(entry, strict=False))
        except ValueError:
            if not _HOST_NAME.fullmatch(entry):
                raise StartupError(f"--kv-peers {entry} is neither a network, like 10.0.0.0/8, nor a host") from None
            names.add(entry.lower())
    return networks, names


def _from_vllm(given: dict[str, Any]) -> dict[str, Any]:
    def without_ignored(values: dict[str, Any]) -> dict[str, Any]:
        if ignored := sorted(values.keys() & _IGNORED):
            log.info("In --kv-transfer-config, these change nothing here: %s", ", ".join(ignored))
        kept = {key: value for key, value in values.items() if key not in _IGNORED and value is not None}
        return {key: without_ignored(value) if isinstance(value, dict) else value for key, value in kept.items()}

    example = '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
    config = read_json_flag(without_ignored(given), _Config, "--kv-transfer-config", example)
    if config.kv_connector_extra_config.bidirectional_kv_xfer:
        raise StartupError("KV moves only from prefill to decode; drop bidirectional_kv_xfer from --kv-transfer-config")
    return {
        "kv_role": config.kv_role.removeprefix("kv_"),
        "kv_load_failure_policy": config.kv_load_failure_policy,
        "kv_lease_duration": config.kv_connector_extra_config.kv_lease_duration,
    }


def _peer_url(given: str) -> str:
    try:
        url = URL(given)
        is_usable = url.scheme in ("http", "https") and url.host and not (url.user or url.query or url.fragment)
    except ValueError:
        is_usable = False
    if not is_usable:
        raise StartupError(f"--prefill-peer {given} must be a URL such as http://prefill:8100")
    return str(url).rstrip("/").removesuffix("/v1")
