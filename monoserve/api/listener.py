"""The listening socket. It is bound before the model loads, so that a port in use is reported at once."""

import socket

from monoserve.core.errors import StartupError


def bind(host: str, port: int) -> socket.socket:
    """Bound but not yet listening: until the server is ready, connections are refused instead of left hanging."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise cannot_listen(f"{host}:{port}", error) from None
    return listener


def cannot_listen(where: str, error: OSError) -> StartupError:
    return StartupError(f"cannot listen on {where}: {error.strerror}; choose another --host or --port")


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
