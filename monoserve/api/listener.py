"""Opens the listening socket and loads its TLS certificate, before the model loads, so that mistakes show at once."""

import socket
import ssl
from pathlib import Path
from typing import NoReturn

from monoserve.core.errors import StartupError
from monoserve.core.files import read_bytes
from monoserve.core.settings import ServerSettings


def bind(host: str, port: int) -> socket.socket:
    """Returns a socket that is bound but not listening, so that connections are refused until the server is ready."""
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


def url_of(listener: socket.socket, tls: ssl.SSLContext | None = None) -> str:
    scheme, (host, port) = "https" if tls else "http", listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def load_certificate(settings: ServerSettings) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        if settings.ssl_keyfile is not None:
            raise StartupError("--ssl-keyfile needs --ssl-certfile, the certificate that goes with the key")
        return None
    certificate = Path(settings.ssl_certfile).expanduser()
    key = Path(settings.ssl_keyfile or certificate).expanduser()
    # OpenSSL's own errors do not say which file is at fault.
    if b"CERTIFICATE-----" not in read_bytes(certificate):
        raise StartupError(f"{certificate} holds no PEM certificate; give --ssl-certfile a file with BEGIN CERTIFICATE")
    if b"PRIVATE KEY-----" not in read_bytes(key):
        raise StartupError(f"{key} holds no PEM private key; give --ssl-keyfile a file with BEGIN PRIVATE KEY")

    def refuse_to_ask() -> NoReturn:
        raise StartupError(f"{key} is encrypted; remove its passphrase with `openssl pkey -in {key} -out NEW_FILE`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, refuse_to_ask)
    except ssl.SSLError as error:
        raise StartupError(
            f"cannot serve TLS with {certificate} and {key} ({error.reason or 'damaged PEM'}); check that both are "
            "whole, and that the key is that of the first certificate"
        ) from None
    return context
