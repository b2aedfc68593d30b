"""Chooses UCX's network devices. UCX listens, without a key, on a TCP port of each interface that it may use."""

import ipaddress
import socket
from contextlib import suppress

import psutil
from yarl import URL

from monoserve.connectors.interfaces import LOOPBACK, Address, resolve, without_zone
from monoserve.connectors.nixl.settings import split_peers
from monoserve.core.settings import TransferSettings

# No host has these addresses, so the way to them is the default route.
_ELSEWHERE = (ipaddress.ip_address("203.0.113.1"), ipaddress.ip_address("2001:db8::1"))


def net_devices(settings: TransferSettings, server: Address, own: Address = LOOPBACK) -> str:
    """Returns UCX_NET_DEVICES: loopback, the server's interface, and the interfaces that lead to its peers.

    `own` is this machine's address if the model has several machines, whose peers cannot all be on loopback.
    """
    networks, names = split_peers(settings.kv_peers)
    hosts = [*names, *(URL(url).host or "" for url in settings.prefill_peer)]
    hosts += [str(network[network.num_addresses // 2]) for network in networks]
    interfaces = _interfaces()
    needed = {own} | {address for host in hosts for address in _own_addresses_towards(host)}
    needed |= {each for held in interfaces.values() for each in held if any(each in network for network in networks)}
    if settings.kv_role != "consumer":  # a producer's peers are whoever reaches its HTTP port
        needed |= {server, *(_own_addresses_towards(settings.kv_host) if settings.kv_host else ())}
    if all(address.is_loopback for address in needed):
        return "lo"
    if server.is_unspecified:
        return "all"
    # The list names what to leave out, so that RDMA devices, which have no TCP port, stay in use.
    unused = [name for name, addresses in interfaces.items() if name != "lo" and needed.isdisjoint(addresses)]
    return "^" + ",".join(unused) if unused else "all"


def _own_addresses_towards(host: str) -> list[Address]:
    try:
        targets: tuple[Address, ...] = (resolve(host),)
    except OSError:  # a peer's name may not exist until that peer has started
        targets = _ELSEWHERE
    addresses = []
    for target in targets:
        family = socket.AF_INET if target.version == 4 else socket.AF_INET6
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((str(target), 9))  # for UDP this only looks up the route, and sends nothing
            addresses.append(without_zone(probe.getsockname()[0]))
    return addresses


def _interfaces() -> dict[str, set[Address]]:
    found: dict[str, set[Address]] = {}
    for label, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                found.setdefault(label.partition(":")[0], set()).add(without_zone(entry.address))  # eth0:1 is eth0
    return found
