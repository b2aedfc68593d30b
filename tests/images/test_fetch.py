"""Where an image's file may come from.

Every URL and every DNS answer here leads to one of this file's own two servers on loopback, so a broken guard could
reach nothing else. One of them plays a public host. Other kinds of address are only given to `is_public`.
"""

import asyncio
import base64
import os
import random
import socket
from ipaddress import ip_address
from urllib.parse import quote

import pytest
from aiohttp.abc import AbstractResolver

from monoserve.core.errors import InvalidRequest
from monoserve.core.memory_budget import Claim, MemoryBudget
from monoserve.core.settings import ImageSettings
from monoserve.media import fetch as fetching
from monoserve.media.fetch import Fetcher, is_public
from monoserve.media.sources import read_url
from tests.images.hosts import SECRET, file_host

FILE = random.Random(0).randbytes(400_001)  # more than one slice of base64, with padding
INSIDE, OUTSIDE = "127.0.0.1", "127.0.0.2"


class Resolver(AbstractResolver):
    """Gives each list of addresses in turn, and then repeats the last."""

    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    async def resolve(self, host, port=0, family=socket.AF_INET):
        self.asked.append(host)
        if not (addresses := self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]):
            raise OSError("no such host")
        return [
            {"hostname": host, "host": each, "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}
            for each in addresses
        ]

    async def close(self):
        pass


@pytest.fixture
def inside():
    with file_host({"a": FILE}, INSIDE) as host:
        yield host


@pytest.fixture
def outside(monkeypatch):
    monkeypatch.setattr(fetching, "is_public", lambda address: str(address) == OUTSIDE or is_public(address))
    with file_host({"a": FILE}, OUTSIDE) as host:
        yield host


def fetch(url, resolver=None, claim=None, **settings):
    async def run():
        async with Fetcher(ImageSettings(**settings), claim or Claim(), resolver or Resolver([])) as fetcher:
            return await fetcher.fetch(url)

    return asyncio.run(run())


def read(url, **settings):
    file = read_url(url, ImageSettings(**settings), claim := Claim())
    assert claim.size == len(file)
    return file


def test_which_addresses_are_public():
    others = """127.0.0.1 127.9.9.9 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1 100.100.100.200 0.0.0.0
    0.1.2.3 224.0.0.1 239.1.1.1 255.255.255.255 240.0.0.1 198.18.0.1 192.0.0.192 168.63.129.16 :: ::1 fe80::1 fe80::1%1
    fec0::1 fd00:ec2::254 ff0e::1 ::ffff:10.0.0.1 ::ffff:8.8.8.8 ::10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:a00:1::
    2001::1 2001:db8::1"""
    assert [each for each in others.split() if is_public(ip_address(each))] == []
    assert all(is_public(ip_address(each)) for each in ("8.8.8.8", "172.32.0.1", "100.128.0.1", "2606:4700::1111"))


def test_a_public_host_is_resolved_once_and_its_bytes_are_claimed(outside):
    resolver, claim = Resolver([OUTSIDE], []), Claim()
    assert fetch(f"http://pictures.test:{outside.port}/a", resolver, claim) == FILE
    assert (resolver.asked, claim.size) == (["pictures.test"], len(FILE))
    assert fetch(f"{outside.url}/to/%2Fa") == FILE


@pytest.mark.parametrize(
    "host", [INSIDE, "localhost", "inner.test", "127.1", "2130706433", "0x7f000001", "0177.0.0.1", "[::ffff:127.0.0.1]"]
)
def test_loopback_is_refused_in_any_spelling_and_after_a_redirect(inside, outside, host):
    url = f"http://{host}:{inside.port}/a"
    for each in (url, f"{outside.url}/to/{quote(url, safe='')}"):
        with pytest.raises(InvalidRequest, match=r"is not public.*--allowed-media-domains"):
            fetch(each, Resolver([INSIDE]))
    assert not inside.seen and len(outside.seen) == 1


def test_a_second_dns_answer_is_checked_too(inside, outside):
    turned = f"http://turns.test:{outside.port}/to/{quote(f'http://turns.test:{inside.port}/a', safe='')}"
    with pytest.raises(InvalidRequest, match="is not public"):
        fetch(turned, Resolver([OUTSIDE], [INSIDE]))
    with pytest.raises(InvalidRequest, match="is not public"):
        fetch(f"http://both.test:{inside.port}/a", Resolver([INSIDE, INSIDE]))
    assert not inside.seen and len(outside.seen) == 1


def test_a_list_of_hosts_allows_those_and_no_others(inside, outside):
    allowed = {"allowed_media_domains": ("Inner.test", INSIDE)}
    assert fetch(f"http://inner.TEST.:{inside.port}/a", Resolver([INSIDE]), **allowed) == FILE
    assert fetch(f"{inside.url}/a", **allowed) == FILE
    others = [f"{outside.url}/a", f"{inside.url}/to/{quote(f'{outside.url}/a', safe='')}"]
    others += [f"http://sub.inner.test:{outside.port}/a", f"http://inner.test@{OUTSIDE}:{outside.port}/a"]
    for url in others:
        with pytest.raises(InvalidRequest, match="--allowed-media-domains does not name"):
            fetch(url, Resolver([OUTSIDE]), **allowed)
    assert not outside.seen


@pytest.mark.parametrize(
    ("path", "settings", "cause"),
    [
        ("a", {"max_image_mb": 0.25}, "over this server's limit of 0.25 MiB"),
        ("silent/99999999999", {}, "over this server's limit of 32 MiB"),
        ("endless", {"max_image_mb": 1}, "over this server's limit"),
        ("zipped/4000000", {"max_image_mb": 1}, "over this server's limit"),
        ("silent/100", {"image_fetch_timeout": 0.05}, "took over 0.05 s"),
        ("short/100", {}, "cut short"),
        ("garbled", {}, "broken"),
        ("missing", {}, "status 404"),
        ("loop", {}, "redirects more than 5 times"),
        ("to/%2Fa", {"media_url_allow_redirects": False}, "--no-media-url-allow-redirects"),
        (f"to/file:{quote(SECRET)}", {}, "not an http or https URL"),
        ("to/http:%2F%2F%5B", {}, "malformed"),
    ],
)
def test_a_bad_host_gets_an_error_that_does_not_quote_it(outside, path, settings, cause):
    with pytest.raises(InvalidRequest, match=cause) as raised:
        fetch(f"{outside.url}/{path}", **settings)
    assert SECRET not in str(raised.value)


def test_an_unknown_host_and_a_file_beyond_the_budget(outside):
    with pytest.raises(InvalidRequest, match="host was not found"):
        fetch("http://nowhere.test/a")
    with pytest.raises(InvalidRequest, match="--request-memory-bytes"):
        fetch(f"{outside.url}/endless", claim=Claim(MemoryBudget(2**20)))


def test_no_proxy_password_or_cookie_is_used(inside, outside, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login operator password secret")
    for name, value in {"http_proxy": inside.url, "no_proxy": "", "NETRC": str(tmp_path / "netrc")}.items():
        monkeypatch.setenv(name, value)
    assert fetch(f"http://pictures.test:{outside.port}/to/%2Fa", Resolver([OUTSIDE])) == FILE
    assert not inside.seen
    assert [{"Cookie", "Authorization"} & headers.keys() for _, headers in outside.seen] == [set(), set()]


def test_data_urls_as_clients_write_them():
    plain = base64.b64encode(FILE).decode()
    spellings = [plain, plain.rstrip("="), plain + "=\n", base64.encodebytes(FILE).decode().replace("\n", "\r\n")]
    spellings += [base64.urlsafe_b64encode(FILE).decode(), quote(plain, safe=""), f" {plain} "]
    assert all(read(f"data:image/png;base64,{each}") == FILE for each in spellings)
    heads = ["data:;base64", "data:base64", "DATA:text/plain;charset=utf-8;BASE64", " data:image/jpg;base64"]
    assert all(read(f"{head},{plain}") == FILE for head in heads)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:image/png,abc", "must have the form"),
        ("data:image/png;base64,b'QUJD'", "not valid base64"),
        ("data:image/png;base64,QUJDR", "not valid base64"),
        ("data:image/png;base64,QQ==QUJD", "not valid base64"),
        ("data:image/png;base64,QUJé", "not valid base64"),
        ("data:image/png;base64," + "A" * 1400, "--max-image-mb"),
        ("iVBORw0KGgo=", "must begin with data:"),
        ("/home/me/cat.png", "must begin with data:"),
        ("file:///cat.png", "needs --allowed-local-media-path"),
    ],
    ids=lambda each: each[:32],
)
def test_bad_urls(url, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read(url, max_image_mb=1 / 1024)


def test_files_come_only_from_the_allowed_folder(tmp_path):
    (folder := tmp_path / "media").mkdir()
    (tmp_path / "media-private").mkdir()
    for name in ("media/a cat.png", "media-private/b.png"):
        (tmp_path / name).write_bytes(FILE)
    (folder / "in").symlink_to("a cat.png")
    (folder / "out").symlink_to(tmp_path / "media-private")
    (folder / "circle").symlink_to("circle")
    (tmp_path / "alias").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    allowed = {"allowed_local_media_path": str(tmp_path / "alias")}
    for url in (f"file://{folder}/a%20cat.png", f"file://localhost{folder}/in", f"file:{tmp_path}/alias/a cat.png"):
        assert read(url, **allowed) == FILE
    for name in (
        "../media-private/b.png",
        "%2e%2e/media-private/b.png",
        "out/b.png",
        "circle",
        "pipe",
        "",
        "no",
        "%00",
    ):
        with pytest.raises(InvalidRequest, match=r"^it is not a readable file under --allowed-local-media-path$"):
            read(f"file://{folder}/{name}", **allowed)
    with pytest.raises(InvalidRequest, match="--max-image-mb"):
        read(f"file://{folder}/in", max_image_mb=0.1, **allowed)
