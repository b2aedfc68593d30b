"""Whatever moves state into or out of the engine. `protocol.py` says how; these are the names that your own needs."""

from monoserve.connectors.protocol import Connector, EngineView, Exchange, Prompt
from monoserve.core.cache import BlockKey, CacheChange
from monoserve.core.needs import Needs
from monoserve.scheduler.ring import HiddenSpan

__all__ = ["BlockKey", "CacheChange", "Connector", "EngineView", "Exchange", "HiddenSpan", "Needs", "Prompt"]
