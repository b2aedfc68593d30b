"""Side channels listen no wider than the server, and files that hold prompts are private."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from monoserve import LLM
from monoserve.core.errors import StartupError
from tests.checkpoints import random_tokens
from tests.connectors.subscriber import EVENTS, Subscriber
from tests.pair.router import PATH, ask, tokens

NAMESPACE = ["unshare", "--map-root-user", "--net", "--mount"]
NETWORK = """
mount -t sysfs sysfs /sys; ip link set lo up; ip link add near type veth peer name far
ip addr add 10.1.0.1/24 dev near; ip addr add 10.2.0.1/24 dev far; ip link set near up; ip link set far up
ip route add default dev far
"""
# Makes the connectors of each case, in a process of its own, and prints the addresses that they listen on.
LISTEN = """
import json, os, sys
from contextlib import ExitStack
from pathlib import Path
import psutil, torch
from monoserve.connectors.build import build_connectors
from monoserve.connectors.nixl.agent import Agent
from monoserve.core.flags import make_settings
from monoserve.models.registry import read_config

for case in json.loads(sys.argv[2]):
    if os.fork():
        assert os.wait()[1] == 0
        continue
    is_offline, config = case.pop("is_offline", False), read_config(Path(sys.argv[1]), {})
    connectors = build_connectors(make_settings(case), config, False, is_offline, ExitStack())
    if "kv_events_config" not in case:
        (agent := Agent(None)).start()
        agent.open(pool := torch.zeros(4, 16), readable=True).result()
    hosts = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
    print(json.dumps(sorted(hosts)), flush=True)
    os._exit(0)
"""
LOOPBACK, NEAR, FAR = "127.0.0.1", "10.1.0.1", "10.2.0.1"


def events(**config):
    return {"kv_events_config": {"enable_kv_cache_events": True} | config}


@pytest.fixture
def listening(tiny):
    """Runs in a network namespace with two interfaces, where nothing else can be reached."""
    shell = [*NAMESPACE, "sh", "-ec"]
    if not shutil.which("unshare") or subprocess.run([*shell, NETWORK], capture_output=True).returncode:
        pytest.skip("needs a network namespace")

    def check(*cases):
        command = [*shell, NETWORK + 'exec "$@"', "sh", sys.executable, "-c", LISTEN, tiny]
        environment = {name: value for name, value in os.environ.items() if name != "UCX_NET_DEVICES"}
        given = json.dumps([settings for settings, _ in cases])
        output = subprocess.run([*command, given], env=environment, stdout=subprocess.PIPE, check=True).stdout
        for (settings, expected), line in zip(cases, output.splitlines(), strict=True):
            assert json.loads(line) == sorted(expected), settings

    return check


def test_kv_events_listen_where_the_server_does(listening):
    listening(
        (events(), [LOOPBACK]),
        (events(endpoint="tcp://0.0.0.0:5557", replay_endpoint="tcp://[::]:5558"), [LOOPBACK]),
        (events(endpoint="tcp://10.1.0.2:5557", replay_endpoint="tcp://*:5558"), [LOOPBACK]),
        (events() | {"host": "0.0.0.0", "is_offline": True}, [LOOPBACK]),
        (events(replay_endpoint="tcp://127.0.0.1:5558") | {"host": NEAR}, [NEAR, LOOPBACK]),
        (events(replay_endpoint="tcp://[::]:5558") | {"host": "0.0.0.0"}, ["0.0.0.0"]),
        (events(replay_endpoint=f"tcp://{FAR}:5558") | {"host": "0.0.0.0"}, ["0.0.0.0", FAR]),
        (events() | {"host": "::1"}, ["::1"]),
    )


def test_ucx_listens_where_the_server_does_and_towards_its_peers(listening):
    listening(
        ({"kv_role": "producer"}, [LOOPBACK]),
        ({"kv_role": "producer", "host": NEAR}, [LOOPBACK, NEAR]),
        ({"kv_role": "producer", "kv_host": FAR}, [LOOPBACK, FAR]),
        ({"kv_role": "producer", "host": "0.0.0.0"}, [LOOPBACK, NEAR, FAR]),
        ({"prefill_peer": "http://localhost:1", "host": "0.0.0.0"}, [LOOPBACK]),
        ({"prefill_peer": "http://10.1.0.2:1", "host": "0.0.0.0"}, [LOOPBACK, NEAR, FAR]),
        ({"prefill_peer": "http://10.1.0.2:1", "host": "0.0.0.0", "is_offline": True}, [LOOPBACK, NEAR]),
        ({"kv_role": "consumer", "kv_peers": "192.0.2.0/24"}, [LOOPBACK, FAR]),
    )


def test_events_are_refused_an_address_that_the_server_lacks(tiny):
    for endpoint in ("tcp://198.51.100.1:5558", "tcp://none0:5558"):
        with pytest.raises(StartupError, match="where the server does not"):
            LLM(tiny, device="cpu", **events(endpoint="tcp://127.0.0.1:*", replay_endpoint=endpoint))


def test_with_tenants_events_depend_on_no_key(start, stack, monkeypatch):
    """Two servers with the same keys would otherwise publish the same values, and so could whoever guessed a key."""
    key, published = {"Authorization": "Bearer a"}, []
    for _ in range(2):
        server = start(kv_events_config=EVENTS, api_key=["a", "b"], num_gpu_blocks_override=3)
        monkeypatch.setattr(server, "post", lambda path, body, _=None, post=server.post: post(path, body, key))
        subscriber = Subscriber(server, stack)
        for seed in range(2):
            tokens(server, ask(random_tokens(40, seed), 1, cache_salt="mine"))
        assert subscriber.catch_up()["GPU"] == {tuple(random_tokens(40, 1)[:end]) for end in (16, 32)}
        published.append({handle for event in subscriber.events for handle in event["block_hashes"]})
    assert len(published[0]) == 4 and published[0].isdisjoint(published[1])


@pytest.mark.parametrize(
    ("shared", "modes"), [(0o1777, (0o700, 0o600)), (0o2777, (0o750, 0o640))], ids=["all", "group"]
)
def test_files_are_private_unless_the_folder_is_a_groups(start, stack, tmp_path, monkeypatch, shared, modes):
    stack.callback(os.umask, os.umask(0o022))
    tmp_path.chmod(shared)
    seen, rename = {}, os.rename

    def look():
        seen.update({path: (path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.glob("*/*")})

    monkeypatch.setattr(os, "rename", lambda *paths: (look(), rename(*paths)))  # while the partial files exist
    extra = {"shared_storage_path": str(tmp_path / "states")}
    server = start(
        hidden_states_layers=1,
        kv_transfer_config={"kv_connector": "ExampleHiddenStatesConnector", "kv_connector_extra_config": extra},
        profiler_config={"torch_profiler_dir": str(tmp_path / "traces")},
    )
    server.post("/start_profile")
    server.post(PATH, ask([5, 6, 7], 1))
    server.post("/stop_profile")
    look()
    files = {path.suffix: mode for path, (is_folder, mode) in seen.items() if not is_folder}
    assert files == dict.fromkeys([".partial", ".lock", ".safetensors", ".gz", ".txt"], modes[1])
    assert {mode for is_folder, mode in seen.values() if is_folder} == {0o700}
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [modes[0]] * 2
