"""From settings to the list of connectors."""

from monoserve.connectors.nixl.identity import Model
from monoserve.connectors.nixl.params import FOR_CONSUMER, FOR_PRODUCER
from monoserve.connectors.nixl.settings import is_local, resolve_settings
from monoserve.connectors.protocol import Connector
from monoserve.core.settings import Settings
from monoserve.models.config import ModelConfig, arithmetic_of

FLAG_CURES = {
    FOR_PRODUCER: "a server started with --kv-role producer or both",
    FOR_CONSUMER: "a server started with --kv-role consumer or both",
}


def load_connectors(settings: Settings, config: ModelConfig, on_gpu: bool) -> list[Connector]:
    transfer = resolve_settings(settings.transfer)
    if transfer.kv_role == "none":
        return []
    # Only now, since these bring aiohttp, which an LLM otherwise does without.
    from monoserve.connectors.nixl.agent import Agent, prepare_nixl
    from monoserve.connectors.nixl.consumer import Consumer
    from monoserve.connectors.nixl.producer import Producer

    model, connectors = Model(settings.source.model, config.vocab_size, arithmetic_of(config)), list[Connector]()
    if transfer.kv_role in ("producer", "both"):
        connectors.append(Producer(transfer, model, Agent()))
    if transfer.kv_role in ("consumer", "both"):
        connectors.append(Consumer(transfer, model, Agent(), next(iter(settings.server.api_key), None)))
    prepare_nixl(on_gpu, is_local(transfer, settings.server.host))
    return connectors
