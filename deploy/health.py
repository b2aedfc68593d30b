#!/usr/bin/env python3
"""The image's health check: exits with 0 if the server in this container answers /health with 200.

The address comes from the kernel, since a flag, a config file or `--port 0` may have chosen it.
"""

import http.client
import ipaddress
import os
import ssl
import struct
import sys
from contextlib import suppress
from pathlib import Path

_LISTEN = "0A"
_TIMEOUT_S = 8


def server_files() -> dict[str, int]:
    """Returns the server's open files, with their descriptors.

    The server is found by its name, since under `docker run --init` it is not PID 1.
    """
    files = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # a process may end, or belong to another user
            if (process / "comm").read_text() == "monoserve\n":
                for descriptor in (process / "fd").iterdir():
                    with suppress(FileNotFoundError):  # connections close all the time
                        files[os.readlink(descriptor)] = int(descriptor.name)
    return files


def server_address(files: dict[str, int]) -> tuple[str, int]:
    listening = []
    for table in Path("/proc/net").glob("tcp*"):  # under `--network host` these list other programs' sockets too
        for row in table.read_text().splitlines()[1:]:
            _, local, _, state, _, _, _, _, _, inode, *_ = row.split()
            if state == _LISTEN and f"socket:[{inode}]" in files:
                listening.append((files[f"socket:[{inode}]"], local))
    if not listening:
        sys.exit("monoserve is not listening")
    digits, port = min(listening)[1].split(":")  # NIXL listens too, but the server's own socket is opened first
    words = struct.iter_unpack(">I", bytes.fromhex(digits))  # each is printed in the machine's byte order
    host = ipaddress.ip_address(b"".join(struct.pack("=I", *word) for word in words))
    loopback = "127.0.0.1" if host.version == 4 else "::1"
    return loopback if host.is_unspecified else str(host), int(port, 16)


def ask(connection: http.client.HTTPConnection) -> int:  # urllib would go through http_proxy
    connection.request("GET", "/health")
    return connection.getresponse().status


def health(host: str, port: int) -> int:
    try:
        return ask(http.client.HTTPConnection(host, port, timeout=_TIMEOUT_S))
    except (ConnectionError, http.client.BadStatusLine):  # a server with TLS hangs up on plain HTTP
        # The certificate is for the server's public name, and the kernel has already said whose socket this is.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        return ask(http.client.HTTPSConnection(host, port, timeout=_TIMEOUT_S, context=tls))


def main() -> None:
    try:
        status = health(*server_address(server_files()))
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"/health did not answer: {error}")
    if status != 200:
        sys.exit(f"/health answered {status}")


if __name__ == "__main__":
    main()
