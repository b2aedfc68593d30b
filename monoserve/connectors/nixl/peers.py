"""A consumer's producers: which hosts are allowed, how links are opened, and how loaded each producer is."""

import asyncio
import ipaddress
import time
from collections.abc import Callable
from contextlib import suppress

import aiohttp
from yarl import URL

from monoserve.connectors.nixl import messages as m
from monoserve.connectors.nixl.handshake import Credentials
from monoserve.connectors.nixl.identity import Mismatch
from monoserve.connectors.nixl.link import Link, hang_up
from monoserve.connectors.nixl.reader import RemoteKVReader
from monoserve.connectors.nixl.settings import split_peers
from monoserve.connectors.notices import Notices
from monoserve.core.errors import InvalidRequest, PeerError
from monoserve.core.settings import TransferSettings

_FRESH_S = 0.1  # how long a peer's report of its load stays valid
_POLL_S = 0.05  # how long a request waits for a new report
_PROMPT_S = 0.25  # a peer that takes longer to fail is not waited for again
_MOST_URLS = 4096
_REFUSALS = {
    401: "it is no producer, or an older release; start this release there with --kv-role producer",
    404: "it is no producer; start it with --kv-role producer",
    503: "it is asleep or shutting down",
}


class Allowlist:
    """The hosts that a request may make this server connect to. A name from a request is never looked up in DNS."""

    def __init__(self, settings: TransferSettings) -> None:
        self._networks, self._names = split_peers(settings.kv_peers)
        self._names |= {"localhost", *((URL(url).host or "").lower() for url in settings.prefill_peer)}

    async def check(self, host: str) -> None:
        if host.lower() in self._names:
            return
        with suppress(ValueError):
            address = ipaddress.ip_address(host)
            address = getattr(address, "ipv4_mapped", None) or address
            if address.is_loopback or any(address in network for network in self._networks):
                return
            for name in self._names - {"localhost"}:
                with suppress(OSError):
                    found = await asyncio.get_running_loop().getaddrinfo(name, None)
                    if any(entry[4][0] == str(address) for entry in found):
                        return
        message = f"this server does not connect to {host}; if that is a prefill server, add it to --kv-peers"
        raise InvalidRequest(message, "kv_transfer_params")


class Peers:
    """Opens and keeps the links to producers. It must be created on the event loop."""

    def __init__(
        self,
        settings: TransferSettings,
        credentials: Credentials,
        make_reader: Callable[[str, list[m.Region]], RemoteKVReader],
        greet: Callable[[Link], None],
    ) -> None:
        self._settings, self._make_reader, self._greet = settings, make_reader, greet
        self._credentials = credentials
        self._links: dict[str, Link] = {}  # by URL, of which a producer may have many
        self._attempts: dict[str, asyncio.Task[Link | PeerError]] = {}
        self._silent: set[str] = set()  # prefill peers that are retried in the background, and not waited for
        self._link_tasks: set[asyncio.Task[None]] = set()  # those of closed links too, until their reads have ended
        self._notices = Notices()
        no_redirects = aiohttp.TraceConfig()
        no_redirects.on_request_redirect.append(_refuse_redirect)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, use_dns_cache=False),  # a peer may restart at another address
            trace_configs=[no_redirects],
        )
        for url in settings.prefill_peer:
            self._attempt(url)

    async def link_to(self, url: str) -> Link:
        if link := self._open_link(url):
            return link
        outcome = await asyncio.shield(self._attempt(url))
        if isinstance(outcome, PeerError):
            raise outcome
        return outcome

    async def reach_all(self) -> tuple[list[Link], list[Mismatch]]:
        """Returns the links to prefill peers, with recent loads, and the errors of peers with another protocol."""
        urls = self._settings.prefill_peer
        attempts = {url: self._attempt(url) for url in urls if not self._open_link(url)}
        waited = {attempt for url, attempt in attempts.items() if url not in self._silent}
        while waited and not any(map(self._open_link, urls)):
            _, waited = await asyncio.wait(waited, return_when=asyncio.FIRST_COMPLETED)
        links, now = list(filter(None, map(self._open_link, urls))), time.monotonic()
        if len(links) > 1:
            due = [link for link in links if now > link.pinged_at + _FRESH_S or link.is_pinged]
            pongs = [link.ping() for link in due]
            if pongs := [pong for link, pong in zip(due, pongs, strict=True) if now < link.pinged_at + _POLL_S]:
                await asyncio.wait(pongs, timeout=_POLL_S)
        outcomes = [attempt.result() for attempt in attempts.values() if attempt.done() and not attempt.cancelled()]
        return links, [outcome for outcome in outcomes if isinstance(outcome, Mismatch)]

    def close_links(self, reason: str) -> list[asyncio.Task[None]]:
        """Closes all links. Returns a task for each, which ends when the link's reads have ended or timed out."""
        for link in self._links.values():
            link.close(reason)
        return list(self._link_tasks)

    async def close(self) -> None:
        tasks = [*self._attempts.values(), *self._link_tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()

    def _open_link(self, url: str) -> Link | None:
        link = self._links.get(url)
        return link if link and not link.closed.done() else None

    def _attempt(self, url: str) -> asyncio.Task[Link | PeerError]:
        if url not in self._attempts:
            self._attempts[url] = asyncio.create_task(self._connect(url))
        return self._attempts[url]

    async def _connect(self, url: str) -> Link | PeerError:
        started = time.monotonic()
        try:
            outcome: Link | PeerError = await self._shake_hands(url)
        except PeerError as error:
            self._notices.warn(f"The prefill server at {url} cannot be used: {error}")
            outcome = error
        finally:
            del self._attempts[url]
            self._silent.discard(url)
        if isinstance(outcome, Link):
            if url in (outcome.url, *self._settings.prefill_peer) or len(self._links) < _MOST_URLS:
                self._links[url] = outcome
        elif time.monotonic() > started + _PROMPT_S and not isinstance(outcome, Mismatch):
            self._keep_trying(url)
        return outcome

    def _adopt(self, link: Link) -> Link:
        self._link_tasks.add(link.task)
        link.task.add_done_callback(self._link_tasks.remove)
        link.closed.add_done_callback(lambda _: self._unlink(link))
        self._greet(link)
        return link

    def _unlink(self, link: Link) -> None:
        for url in [url for url, known in self._links.items() if known is link]:
            del self._links[url]
            if link.is_silent:
                self._keep_trying(url)

    def _keep_trying(self, url: str) -> None:
        if url in self._settings.prefill_peer and not self._session.closed:
            self._silent.add(url)
            self._attempt(url)

    async def _shake_hands(self, url: str) -> Link:
        timeout_s, socket = self._settings.kv_peer_timeout, None
        try:
            async with asyncio.timeout(timeout_s):
                socket = await self._session.ws_connect(url + m.LINK_PATH, max_msg_size=m.MAX_MESSAGE_BYTES)
                await self._credentials.greet_producer(socket, url, url in self._settings.prefill_peer)
                hello = await m.receive(socket, m.Hello)
            for link in self._links.values():  # or a client could have a link opened for each spelling of a host
                if link.hello.regions[0].agent == hello.regions[0].agent and not link.closed.done():
                    return link
            link, socket = self._adopt(Link(url, socket, hello, self._make_reader(url, hello.regions), timeout_s)), None
            return link
        except TimeoutError:
            raise PeerError(f"it has not answered for {timeout_s:g} s (--kv-peer-timeout)") from None
        except aiohttp.WSServerHandshakeError as error:
            raise PeerError(_REFUSALS.get(error.status, "it is no monoserve producer")) from None
        except (aiohttp.ClientError, OSError):
            raise PeerError("there is no connection") from None
        except (TypeError, ValueError):
            raise PeerError("it is no monoserve producer") from None
        finally:
            if socket:
                await hang_up(socket)


async def _refuse_redirect(session: object, context: object, redirect: aiohttp.TraceRequestRedirectParams) -> None:
    redirect.response.close()  # aiohttp would leave its connection to the garbage collector
    raise PeerError("it redirects, which could lead anywhere")
