"""Connectors move state into or out of the engine. These are the names that your own may use.

`roles.py` has what a connector is told, and `protocol.py` what it may ask.
"""

from monoserve.connectors.protocol import EngineView, Exchange, Params, Prompt, WeightsId
from monoserve.connectors.roles import CacheObserver, Connector, PoolUser, RequestHandler, Tier
from monoserve.core.cache import BlockKey, CacheChange
from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.core.needs import Needs
from monoserve.device.streams import Event
from monoserve.scheduler.hidden_ring import HiddenSpan

__all__ = [
    "BlockKey",
    "CacheChange",
    "CacheObserver",
    "Connector",
    "EngineView",
    "Event",
    "Exchange",
    "HiddenSpan",
    "InvalidRequest",
    "Needs",
    "Params",
    "PoolUser",
    "Prompt",
    "RequestHandler",
    "StartupError",
    "Tier",
    "WeightsId",
]
