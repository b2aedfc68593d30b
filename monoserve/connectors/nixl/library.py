"""Imports NIXL, after setting UCX's environment variables and without letting the import reconfigure logging."""

import logging
import logging.config
import os

from monoserve.connectors.interfaces import LOOPBACK, Address
from monoserve.core.errors import StartupError
from monoserve.core.settings import TransferSettings

log = logging.getLogger(__name__)

_UCX_ON_GPU = {
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",  # or a read between two GPUs without NVLink, or within one, goes over TCP
    # By default UCX keeps a producer's pool mapped for good, so its memory would stay in use after it slept or died.
    # The agent holds its own mapping instead, which makes UCX's mapping for each read cost nothing.
    "UCX_CUDA_IPC_CACHE": "n",
}
_UCX = {
    "UCX_RCACHE_MAX_UNRELEASED": "1024",  # UCX notes every munmap in the process, by default without limit
    "UCX_DEBUG_SIGNO": "0",  # UCX would otherwise take over SIGHUP
    "UCX_LOG_FILE": "stderr",
}


def import_nixl(on_gpu: bool, settings: TransferSettings, server: Address, own: Address = LOOPBACK) -> None:
    """Imports NIXL. `own` is the address by which this machine reaches the model's other ranks."""
    try:
        _import(on_gpu, settings, server, own)
    except ImportError as error:
        raise StartupError(f"KV transfer needs NIXL and psutil ({error}); install monoserve[nixl]") from None


def _import(on_gpu: bool, settings: TransferSettings, server: Address, own: Address) -> None:
    from monoserve.connectors.nixl.devices import net_devices

    wanted = _UCX | (_UCX_ON_GPU if on_gpu else {}) | {"UCX_NET_DEVICES": net_devices(settings, server, own)}
    if unset := {name: value for name, value in wanted.items() if name not in os.environ}:
        os.environ.update(unset)
        log.info("For NIXL, setting %s", " ".join(f"{name}={value}" for name, value in unset.items()))
    # NIXL's Python wrapper, which is not used here, calls dictConfig on import. That closes every log handler in the
    # process, and a handler that overwrites its file never reopens it.
    theirs = logging.config.dictConfig, logging.raiseExceptions
    logging.config.dictConfig = lambda config: None
    try:
        import nixl  # noqa: F401
    finally:
        logging.config.dictConfig, logging.raiseExceptions = theirs
