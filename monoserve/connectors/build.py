"""Builds the list of connectors from settings, in the order in which they are asked for a prompt's KV."""

import dataclasses
import logging
import pkgutil
from contextlib import ExitStack

from monoserve.connectors.events.wire import read_config
from monoserve.connectors.hidden.saver import SAVE, WITH_OUTPUT, Saver
from monoserve.connectors.host_tier import HostTier
from monoserve.connectors.interfaces import LOOPBACK, Address, resolve, server_address
from monoserve.connectors.nixl.identity import Model
from monoserve.connectors.nixl.params import FOR_CONSUMER, FOR_PRODUCER
from monoserve.connectors.nixl.settings import resolve_settings
from monoserve.connectors.protocol import ONE_GPU_ONLY
from monoserve.connectors.roles import BaseConnector
from monoserve.connectors.vllm_config import Folded, fold_configs
from monoserve.core.errors import StartupError
from monoserve.core.settings import JsonObject, Settings, TransferSettings
from monoserve.models.config import ModelConfig, arithmetic_of

log = logging.getLogger(__name__)

KEY_CURES = {
    FOR_PRODUCER: "a server started with --kv-role producer or both",
    FOR_CONSUMER: "a server started with --kv-role consumer or both",
    **dict.fromkeys([SAVE, WITH_OUTPUT], "a server started with --hidden-states-dir and --hidden-states-layers"),
}


def build_connectors(
    settings: Settings, config: ModelConfig, on_gpu: bool, is_offline: bool, undo: ExitStack
) -> list[BaseConnector]:
    """Builds the connectors. Closing `undo` closes every one that was built, even if a later one failed."""
    folded = fold_configs(settings)
    transfer = resolve_settings(dataclasses.replace(settings.transfer, kv_transfer_config=folded.nixl_config))
    if is_offline and transfer.kv_role in ("producer", "both"):
        raise StartupError("an LLM has no port for consumers to reach; start a producer with `monoserve serve`")
    connectors = _saver(folded, config, is_offline, settings.engine.stall_timeout)
    undo.callback(close_connectors, connectors)
    if size := folded.settings.kv_offload_gb:
        connectors.append(HostTier(size, settings.parallel.nnodes))
    for name, arguments in folded.own:
        connectors.append(_own(name, arguments))
    for connector in connectors:
        _check_needs(connector, config, settings)
    server = LOOPBACK if is_offline else server_address(settings.server.host)
    connectors += _nixl(settings, transfer, config, on_gpu, server)
    connectors += _publisher(settings, server)
    return connectors


def close_connectors(connectors: list[BaseConnector]) -> None:
    for connector in connectors:
        try:
            connector.close()
        except Exception:  # the other connectors must still be closed, and the memory released
            log.exception("The connector %s could not be closed", type(connector).__name__)


def _saver(folded: Folded, config: ModelConfig, is_offline: bool, timeout_s: float) -> list[BaseConnector]:
    settings, last = folded.settings, config.num_layers
    folder, layers = settings.hidden_states_dir, settings.hidden_states_layers
    if folder is not None and not layers:
        usual = ",".join(map(str, sorted({min(2, last), last // 2, max(last - 3, 0), last})))
        raise StartupError(f"say which layers to save; for a draft model, --hidden-states-layers {usual} is usual")
    if layers and folder is None and not is_offline:
        raise StartupError("say where to save hidden states, with --hidden-states-dir")
    return [Saver(layers, folder, settings.hidden_states_writers, folded.with_lock_files, timeout_s)] if layers else []


def _own(name: str, arguments: JsonObject) -> BaseConnector:
    if ":" not in name:
        raise StartupError(f"--connector {name} must be of the form package.module:Class")
    try:
        kind = pkgutil.resolve_name(name)
    except Exception as error:  # importing it runs the user's code
        raise StartupError(f"the connector {name} could not be loaded: {error!r}; is it on PYTHONPATH?") from error
    if not (isinstance(kind, type) and issubclass(kind, BaseConnector)):
        raise StartupError(f"the connector {name} must be a subclass of monoserve.connectors.Connector or of a role")
    try:
        return kind(**arguments)
    except Exception as error:
        raise StartupError(f"the connector {name} could not be made: {error!r}") from error


def _check_needs(connector: BaseConnector, config: ModelConfig, settings: Settings) -> None:
    layers, last = connector.needs.hidden_layers, config.num_layers
    if wrong := [layer for layer in layers if not 0 <= layer <= last]:
        raise StartupError(f"there are no hidden states of layer {wrong[0]}: ids run from 0, the embedding, to {last}")
    if list(layers) != sorted(set(layers)):
        raise StartupError(f"{type(connector).__name__} must name its hidden layers in rising order, each once")
    if connector.needs.evicted_blocks and settings.parallel.num_ranks > 1 and not isinstance(connector, HostTier):
        raise StartupError(f"{type(connector).__name__} is refused: {ONE_GPU_ONLY}")
    if connector.needs.evicted_blocks and not settings.scheduler.enable_prefix_caching:
        tier = "--kv-offload-gb" if isinstance(connector, HostTier) else type(connector).__name__
        raise StartupError(f"{tier} keeps what the prefix cache evicts; drop --no-enable-prefix-caching, or that")


def _nixl(
    settings: Settings, transfer: TransferSettings, config: ModelConfig, on_gpu: bool, server: Address
) -> list[BaseConnector]:
    if transfer.kv_role == "none":
        return []
    # Imported only here, since these modules import aiohttp, which an LLM does not otherwise need.
    from monoserve.connectors.nixl.agents import Agents
    from monoserve.connectors.nixl.consumer import Consumer
    from monoserve.connectors.nixl.handshake import Credentials
    from monoserve.connectors.nixl.library import import_nixl
    from monoserve.connectors.nixl.producer import Producer

    model, connectors = Model(settings.source.model, config.vocab_size, arithmetic_of(config)), list[BaseConnector]()
    credentials = Credentials(settings.server)
    if transfer.kv_role in ("producer", "both"):
        connectors.append(Producer(transfer, model, Agents("producer", transfer, str(server)), credentials))
    if transfer.kv_role in ("consumer", "both"):
        connectors.append(Consumer(transfer, model, Agents("consumer", transfer, str(server)), credentials))
    own = resolve(settings.parallel.master_addr) if settings.parallel.nnodes > 1 else LOOPBACK
    import_nixl(on_gpu, transfer, server, own)  # now, so that a missing package is reported before the weights load
    return connectors


def _publisher(settings: Settings, server: Address) -> list[BaseConnector]:
    config = read_config(given := settings.connectors.kv_events_config)
    if not config.enable_kv_cache_events or config.publisher == "null":
        if given and "enable_kv_cache_events" not in given:
            log.warning('No KV event is published, since --kv-events-config lacks "enable_kv_cache_events": true')
        return []
    if not settings.scheduler.enable_prefix_caching:
        log.warning("With --no-enable-prefix-caching, KV events have no blocks to tell of")
    try:
        from monoserve.connectors.events.publisher import Publisher
    except ImportError as error:
        raise StartupError(f"KV events need pyzmq ({error}); install monoserve with its `events` extra") from None
    return [Publisher(config, server, settings.server.has_tenants)]
