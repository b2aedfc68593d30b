"""kv_transfer_params may have been written by anyone."""

import asyncio

import aiohttp
import pytest

from monoserve.connectors.nixl.messages import LINK_PATH
from monoserve.connectors.nixl.peers import Allowlist, Peers
from monoserve.core.errors import InvalidRequest
from monoserve.core.settings import TransferSettings
from tests.checkpoints import random_tokens
from tests.pair.router import LASTING, PATH, Growth, ask, prefill_body, send_prefill_request, tokens, wait_until_quiet
from tests.servers import wait_until

PROMPT = random_tokens(70)


def changed(body, **params):
    return body | {"kv_transfer_params": body["kv_transfer_params"] | params}


def test_a_lease_is_no_use_for_another_prompt(pair, reference, caplog):
    producer, consumer = pair(LASTING, enable_prefix_caching=False)
    for other in [
        *({"prompt": [*PROMPT[:place], 0, *PROMPT[place + 1 :]]} for place in (63, 69)),
        *({"prompt": prompt} for prompt in (PROMPT[:60], PROMPT[:69], [*PROMPT, 0], PROMPT * 2)),
        {"cache_salt": "x"},
    ]:
        body, growth = send_prefill_request(producer, ask(PROMPT)) | other, Growth(consumer)
        assert tokens(consumer, body) == reference.greedy(body["prompt"], 6)
        assert (growth.failed, growth["nixl_bytes_transferred_count"]) == (1, 0), other
    assert "the lease is for another prompt" in caplog.text
    wait_until_quiet(producer, consumer)


def test_a_client_can_neither_name_pages_nor_guess_a_lease(pair, reference):
    producer, consumer = pair(kv_load_failure_policy="fail")
    body = send_prefill_request(producer, ask(PROMPT), headers={"X-Request-Id": "mine"})
    [lease], [again] = (
        b["kv_transfer_params"]["remote_leases"] for b in (body, send_prefill_request(producer, ask(PROMPT)))
    )
    assert (int(lease, 16) ^ int(again, 16)).bit_count() > 30
    for guess in ("mine", "cmpl-mine", lease[:-1], "0"):
        assert consumer.refusal(PATH, changed(body, remote_leases=[guess]))[0] == 500
    growth = Growth(consumer)
    assert tokens(consumer, changed(body, remote_block_ids=[[9, 8, 7, 6]])) == reference.greedy(PROMPT, 6)
    assert growth.fetched == 70


def test_params_that_make_no_sense_are_refused(pair, start):
    producer, consumer = pair()
    body = send_prefill_request(producer, ask(PROMPT))
    faults = [{"remote_port": port} for port in (0, 2**16, "80", None)]
    faults += [{"remote_host": host} for host in ("", "localhost/x", "a@localhost", "localhost\n", 1)]
    faults += [{"remote_leases": leases} for leases in (None, "a", [], ["a", "b"], [1], ["a" * 999])]
    for fault in faults:
        assert consumer.refusal(PATH, changed(body, **fault))[0] == 400, fault
    assert consumer.refusal(PATH, body | {"kv_transfer_params": "all"})[0] == 400
    first = prefill_body(ask(PROMPT))
    for server, sent, cure in [
        (consumer, first, "--kv-role producer"),
        (producer, body, "--kv-role consumer"),
        (producer, first | {"stream": True}, "drop `stream`"),
        (start(), first, "--kv-role producer"),
        (start(kv_role="both"), changed(body, do_remote_decode=True), "not both"),
    ]:
        status, message = server.refusal(PATH, sent)
        assert status == 400 and cure in message


def test_a_host_that_is_not_allowed_is_never_connected_to(pair, monkeypatch):
    producer, consumer = pair()
    body, dialled = send_prefill_request(producer, ask(PROMPT)), []
    monkeypatch.setattr(Peers, "link_to", lambda _, url: dialled.append(url))
    for host in ("192.0.2.1", "prefill.invalid", "0.0.0.0", "2130706433", "::"):
        status, message = consumer.refusal(PATH, changed(body, remote_host=host))
        assert status == 400 and "--kv-peers" in message
        assert consumer.refusal(PATH, changed(body, remote_host=host) | {"max_tokens": -1})[0] == 400
    wait_until_quiet(consumer)
    assert not dialled


@pytest.mark.parametrize(
    ("host", "is_allowed"),
    [
        *((host, True) for host in ("127.0.0.9", "::1", "LocalHost", "192.0.2.7", "::ffff:192.0.2.7", "2001:db8::1")),
        *((host, True) for host in ("prefill.invalid", "named.invalid", "198.51.100.1", "203.0.113.5")),
        *((host, False) for host in ("192.0.2.200", "198.51.100.2", "other.invalid", "localhost.invalid", "127.1")),
    ],
)
def test_the_hosts_that_are_allowed(host, is_allowed):
    urls = ("http://prefill.invalid:8100", "http://198.51.100.1:8100")
    allowlist = Allowlist(
        TransferSettings(prefill_peer=urls, kv_peers=("192.0.2.0/25", "2001:db8::/32", "named.invalid"))
    )

    async def look_up(name, _):
        assert name in ("prefill.invalid", "named.invalid", "198.51.100.1")
        return [(0, 0, 0, "", ("203.0.113.5", 0))] if name == "prefill.invalid" else []

    async def check():
        asyncio.get_running_loop().getaddrinfo = look_up
        try:
            await allowlist.check(host)
        except InvalidRequest:
            return False
        return True

    assert asyncio.run(check()) == is_allowed


def test_all_spellings_of_a_host_share_one_link(pair, caplog):
    producer, consumer = pair(kv_load_failure_policy="fail")
    for seed, host in enumerate(["127.0.0.1", "localhost", "LOCALhost"]):
        tokens(consumer, changed(send_prefill_request(producer, ask(random_tokens(70, seed))), remote_host=host))
    [connector] = producer.model.engine.connections.connectors
    wait_until(lambda: len(connector._sessions) == 1)
    assert caplog.text.count("Linked to") == 1


def test_peers_need_the_same_api_key(pair, start, caplog):
    producer, consumer = pair({"api_key": "secret"}, api_key="secret")
    tokens(consumer, ask(PROMPT), {"Authorization": "Bearer secret"})
    assert consumer.metrics()["external_prefix_cache_hits_total"] == 70
    stranger = start(prefill_peer=producer.url, remote_prefill_min_tokens=0)
    tokens(stranger, ask(PROMPT))
    assert stranger.metrics()["nixl_num_local_prefills_total"] == 1 and "--api-key" in caplog.text


def test_the_link_is_closed_to_web_pages_and_to_nonsense(start):
    producer = start(kv_role="producer")
    assert producer.refusal(LINK_PATH, None)[0] == 400

    async def try_links():
        async with aiohttp.ClientSession() as session:
            with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                await session.ws_connect(producer.url + LINK_PATH, origin="http://page.invalid")
            async with session.ws_connect(producer.url + LINK_PATH) as socket:
                await socket.receive_bytes()  # the challenge
                await socket.receive_bytes()  # the hello
                await socket.send_bytes(b"\x01")
                assert (await socket.receive()).type is aiohttp.WSMsgType.CLOSE

    asyncio.run(try_links())
    assert tokens(producer, ask(PROMPT))


def test_a_producer_can_give_another_host_than_it_was_reached_at(pair):
    producer, consumer = pair({"kv_host": "localhost"}, kv_load_failure_policy="fail")
    body = send_prefill_request(producer, ask(PROMPT))
    assert body["kv_transfer_params"]["remote_host"] == "localhost" and tokens(consumer, body)
