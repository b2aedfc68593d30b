"""Sends requests as a router does, and reads their effects from a server's metrics."""

import http.client
import json

from tests.servers import wait_until

TO_PRODUCER = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None, "remote_host": None}
PATH = "/v1/completions"
LASTING = {"kv_lease_duration": 3600}  # so that only a release can end a lease


def ask(prompt, max_tokens=6, **fields):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return body | fields


def prefill_body(body):
    kept = {name: value for name, value in body.items() if name != "stream_options"}
    return kept | {"stream": False, "max_tokens": 1, "min_tokens": 1, "kv_transfer_params": TO_PRODUCER}


def send_prefill_request(producer, body, headers=None):
    """Returns the body of the decode request."""
    return body | {"kv_transfer_params": producer.post(PATH, prefill_body(body), headers)["kv_transfer_params"]}


def tokens(server, body, headers=None):
    return server.post(PATH, body, headers)["choices"][0]["token_ids"]


class Growth:
    """How far a server's metrics have moved since this was made."""

    def __init__(self, server):
        self._server, self._before = server, server.metrics()

    def __getitem__(self, name):
        return self._server.metrics()[name] - self._before[name]

    @property
    def fetched(self):
        return self["prompt_tokens_by_source_total external_kv_transfer"]

    @property
    def computed(self):
        return self["prompt_tokens_by_source_total local_compute"]

    @property
    def failed(self):
        return self["nixl_num_failed_transfers_total"]


def is_quiet(server):
    metrics = server.metrics()
    held = ("kv_cache_usage_perc", "nixl_leased_blocks", "nixl_quarantined_blocks")
    return not any(metrics[name] for name in (*held, "num_requests_running", "num_requests_waiting"))


def wait_until_quiet(*servers):
    wait_until(lambda: all(map(is_quiet, servers)))


def wait_for_metric(server, name, value):
    wait_until(lambda: server.metrics()[name] == value)


def port_of(server):
    return int(server.url.rpartition(":")[2])


def send_only(server, body):
    """Returns the connection, for the test to close."""
    connection = http.client.HTTPConnection("127.0.0.1", port_of(server), timeout=60)
    connection.request("POST", PATH, json.dumps(body))
    return connection


class Blocker:
    """Takes the only row of a server that is BLOCKABLE, so that other requests wait."""

    def __init__(self, server, max_tokens=1000):
        self._connection = send_only(server, ask([7], max_tokens))
        wait_for_metric(server, "num_requests_running", 1)

    def leave(self):
        self._connection.close()


BLOCKABLE = {"max_num_seqs": 1, "engine_loop": "tests.loops:CrawlingLoop"}
