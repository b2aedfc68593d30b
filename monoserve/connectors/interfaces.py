"""Resolves the server's address. Connectors' own sockets take no key, so they must not listen more widely than it."""

import ipaddress
import socket

from monoserve.core.errors import StartupError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

LOOPBACK = ipaddress.ip_address("127.0.0.1")


def server_address(host: str) -> Address:
    """Returns the address that a server listens on, given its --host."""
    try:
        return resolve(host or "0.0.0.0")
    except OSError as error:
        raise StartupError(f"cannot listen on {host}: {error.strerror}; choose another --host") from None


def resolve(host: str) -> Address:
    return without_zone(str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0]))


def without_zone(address: str) -> Address:
    return ipaddress.ip_address(address.partition("%")[0])
