"""Fetches images over HTTP, without letting a client reach the server's own network.

A host is judged by its addresses, inside the resolver, so the addresses that were checked are the ones that are
connected to. aiohttp does not resolve a literal address, so `_check_url` judges those. It sees every redirect too.

No error repeats anything that a remote host has sent, apart from its status.
"""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Self

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from monoserve.core.errors import InvalidRequest
from monoserve.core.memory_budget import Claim
from monoserve.core.settings import ImageSettings
from monoserve.media.sources import check_size

_MAX_REDIRECTS = 5
_MAX_URL_LENGTH = 2**14  # parsing a URL holds the event loop
_MAX_AT_ONCE = 16  # for one request
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "monoserve", "Accept": "image/jpeg, image/png, image/webp, */*;q=0.5"}
_READ_BYTES = 2**18
# All public IPv6 addresses are in here. IPv4-mapped and NAT64 addresses, which may stand for private ones, are not.
_GLOBAL_UNICAST = ip_network("2000::/3")
# Some releases of Python call these global: protocol assignments, 6to4, documentation, and Azure's host agent.
_NOT_PUBLIC = [*map(ip_network, ["192.0.0.0/24", "192.88.99.0/24", "2002::/16", "3fff::/20", "168.63.129.16/32"])]
_PRIVATE = "is not public; to allow it, start the server with --allowed-media-domains"


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not address.is_multicast and not any(address in each for each in _NOT_PUBLIC)


class _SystemResolver(AbstractResolver):
    """A lookup cannot be cancelled, so slow ones must not fill the event loop's threads, as aiohttp's own would."""

    _threads = ThreadPoolExecutor(2 * _MAX_AT_ONCE, "lookups")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        lookup = self._threads.submit(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
        return [
            ResolveResult(hostname=host, host=str(address[0]), port=port, family=kind, proto=protocol, flags=0)
            for kind, _, protocol, _, address in await asyncio.wrap_future(lookup)
        ]

    async def close(self) -> None:
        pass


class _PublicOnly(AbstractResolver):
    def __init__(self, resolver: AbstractResolver) -> None:
        self._resolver = resolver

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        answers = await self._resolver.resolve(host, port, family)
        if not all(is_public(ip_address(answer["host"])) for answer in answers):
            raise InvalidRequest(f"its host has an address that {_PRIVATE}")
        return answers

    async def close(self) -> None:
        await self._resolver.close()


class Fetcher:
    """Fetches the images of one request. Requests share no connections, cookies or DNS answers."""

    def __init__(self, settings: ImageSettings, claim: Claim, resolver: AbstractResolver | None = None) -> None:
        """Each byte that arrives is added to `claim`."""
        self._settings, self._claim = settings, claim
        self._allowed = {_canonical(host) for host in settings.allowed_media_domains}
        self._places = asyncio.Semaphore(_MAX_AT_ONCE)
        resolver = resolver or _SystemResolver()
        # With a list of hosts no other is ever resolved, and those may be private.
        connector = aiohttp.TCPConnector(resolver=resolver if self._allowed else _PublicOnly(resolver))
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            trust_env=False,  # a proxy would resolve names by itself, and .netrc has the operator's passwords
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def fetch(self, url: str) -> bytes:
        seconds = self._settings.image_fetch_timeout
        try:
            async with self._places, asyncio.timeout(seconds):
                return await self._follow(url)
        except InvalidRequest:
            raise
        except TimeoutError:
            cause = f"fetching it took over {seconds:g} s (--image-fetch-timeout)"
        except aiohttp.ClientConnectorDNSError:
            cause = "its host was not found"
        except aiohttp.ClientSSLError:
            cause = "its host's TLS certificate or handshake was not accepted"
        except aiohttp.ClientConnectorError:
            cause = "its host could not be reached"
        except ValueError:
            cause = "its URL, or one that it redirects to, is malformed"
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            cause = "its host's reply was broken or cut short"
        raise InvalidRequest(f"{cause}; check the URL, or send the file as a data: URL")

    async def _follow(self, given: str) -> bytes:
        if len(given) > _MAX_URL_LENGTH:
            raise InvalidRequest(f"its URL has over {_MAX_URL_LENGTH:,} characters; send the file as a data: URL")
        url = URL(given.strip())
        for count in range(_MAX_REDIRECTS + 1):
            self._check_url(url, "the URL that it redirects to" if count else "its URL")
            async with self._session.get(url, allow_redirects=False) as reply:
                if reply.status == 200:
                    return await self._read(reply)
                if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                    raise InvalidRequest(f"its host answered with status {reply.status}; check the URL")
                if not self._settings.media_url_allow_redirects:
                    raise InvalidRequest("its URL redirects, and this server has --no-media-url-allow-redirects")
                url = url.join(URL(reply.headers["Location"]))
        raise InvalidRequest(f"its URL redirects more than {_MAX_REDIRECTS} times; send the final one")

    def _check_url(self, url: URL, subject: str) -> None:
        if url.scheme not in ("http", "https") or not (host := url.raw_host):
            raise InvalidRequest(f"{subject} is not an http or https URL with a host")
        if self._allowed:
            if _canonical(host) not in self._allowed:
                raise InvalidRequest(f"{subject} has a host that this server's --allowed-media-domains does not name")
        elif ":" in host or host.rstrip(".").rpartition(".")[2].isdigit():  # no name ends in a number
            with suppress(ValueError):  # a spelling such as 127.1 or 2130706433 is never public
                if is_public(ip_address(host)):
                    return
            raise InvalidRequest(f"{subject} has an address that {_PRIVATE}")

    async def _read(self, reply: aiohttp.ClientResponse) -> bytes:
        check_size(reply.content_length or 0, self._settings)
        file = BytesIO()
        async for part in reply.content.iter_chunked(_READ_BYTES):  # these are already decompressed
            check_size(file.tell() + len(part), self._settings)
            self._claim.grow(len(part))
            file.write(part)
            await asyncio.sleep(0)  # a compressed body yields many parts without waiting for the network
        return file.getvalue()


def _canonical(host: str) -> str:
    """Returns one spelling for all spellings of a name or an address."""
    host = host.strip("[]").rstrip(".").lower()
    with suppress(ValueError):
        return str(ip_address(host))
    with suppress(ValueError):
        return URL.build(host=host).raw_host or host
    return host
