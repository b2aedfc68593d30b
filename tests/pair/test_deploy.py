"""The settings, and the files in deploy/."""

import argparse
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import yaml

from monoserve import LLM
from monoserve.api.routes import OPEN_ROUTES
from monoserve.connectors.nixl.settings import resolve_settings, split_peers
from monoserve.core.errors import StartupError
from monoserve.core.flags import add_flags, parse_settings
from tests.pair.router import BLOCKABLE, Blocker, port_of

ROOT = Path(__file__).parents[2]


def transfer(*flags):
    add_flags(parser := argparse.ArgumentParser())
    settings = resolve_settings(parse_settings(parser, ["model", *flags]).transfer)
    split_peers(settings.kv_peers)
    return settings


def vllm(more=""):
    return "--kv_transfer_config", f'{{"kv_connector": "NixlConnector", "kv_role": "kv_both"{more}}}'


def test_vllms_spelling_gives_the_same_settings(caplog):
    extra = '"kv_connector_extra_config": {"kv_lease_duration": 7, "backends": ["UCX"], "num_threads": 4}'
    settings = transfer(*vllm(f', "kv_load_failure_policy": "fail", "engine_id": "a", "kv_port": null, {extra}'))
    assert (settings.kv_role, settings.kv_lease_duration, settings.kv_load_failure_policy) == ("both", 7, "fail")
    assert "engine_id" in caplog.text and "num_threads" in caplog.text
    plain = transfer(*vllm(), "--kv-role=both")
    assert (plain.kv_lease_duration, plain.kv_load_failure_policy) == (30, "recompute")


def test_peers_may_be_repeated_and_make_a_consumer():
    settings = transfer("--prefill-peer", "http://a:1/v1", "--prefill-peer", "http://b:2/", "http://a:1")
    assert (settings.kv_role, settings.prefill_peer) == ("consumer", ("http://a:1", "http://b:2"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prefill-peer", "prefill:8100"], "must be a URL"),
        (["--prefill-peer", "http://a:port"], "must be a URL"),
        (["--prefill-peer", "http://a", "--kv-role", "producer"], "--kv-role both"),
        (["--kv-peers", "10.0.0.0/8,10.0.0.0/33"], "10.0.0.0/33 is neither"),
        (["--kv-lease-duration", "0"], "--kv-lease-duration"),
        (["--kv-host", "http://a"], "--kv-host"),
        ([*vllm(), "--kv-role", "producer"], "is producer, but --kv-transfer-config says both"),
        (["--kv-transfer-config", '{"kv_connector": "Other", "kv_role": "kv_both"}'], "'Other'"),
        (["--kv-transfer-config", '{"kv_connector": "NixlConnector"}'], "kv_role"),
        (vllm(', "kv_rol": 1'), "kv_rol"),
        (vllm(', "kv_connector_extra_config": {"backends": ["LIBFABRIC"]}'), "LIBFABRIC"),
        (vllm(', "kv_connector_extra_config": {"bidirectional_kv_xfer": true}'), "bidirectional_kv_xfer"),
    ],
)
def test_bad_settings_are_named(flags, message):
    with pytest.raises(StartupError, match=message):
        transfer(*flags)


def test_a_start_that_cannot_have_nixl_says_why(tiny, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "none_such")
    with pytest.raises(StartupError, match="NIXL could not start"):
        LLM(tiny, device="cpu", kv_role="consumer", num_gpu_blocks_override=8)
    with pytest.raises(StartupError, match="monoserve serve"):
        LLM(tiny, kv_role="producer")
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(StartupError, match=r"install monoserve\[nixl\]"):
        LLM(tiny, kv_role="consumer")


def test_the_deployments_flags_are_understood():
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    commands = [service["command"] for service in services.values()]
    for manifest in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()):
        if manifest["kind"] == "StatefulSet":
            commands.append(manifest["spec"]["template"]["spec"]["containers"][0]["args"])
    assert [transfer(*command[1:]).kv_role for command in commands] == ["producer", "consumer"] * 2


def test_the_manifest_for_one_server_fits_its_flags_its_routes_and_its_shutdown():
    manifests = yaml.safe_load_all((ROOT / "deploy/kubernetes-single.yaml").read_text())
    by_kind = {manifest["kind"]: manifest for manifest in manifests}
    service, template = by_kind["Service"]["spec"], by_kind["Deployment"]["spec"]["template"]
    pod, [container] = template["spec"], template["spec"]["containers"]
    add_flags(parser := argparse.ArgumentParser())
    settings = parse_settings(parser, container["args"]).server
    assert service["selector"] == template["metadata"]["labels"] and service["ports"][0]["targetPort"] == settings.port
    keyless = [{"path": route.path, "port": settings.port} for route in OPEN_ROUTES]
    assert all(container[f"{probe}Probe"]["httpGet"] in keyless for probe in ("startup", "liveness", "readiness"))
    delay = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] > delay + settings.shutdown_timeout
    assert container["envFrom"] == [{"secretRef": {"name": "monoserve"}}]
    mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    assert "emptyDir" in volumes[mounts["/tmp"]]  # the root is read-only
    claim = by_kind["PersistentVolumeClaim"]["metadata"]["name"]
    assert volumes[mounts["/cache"]]["persistentVolumeClaim"]["claimName"] == claim


def test_no_docker_run_in_the_manual_publishes_a_keyless_server():
    texts = [path.read_text().replace("\\\n", " ") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]]
    commands = [line for text in texts for line in text.splitlines() if line.startswith("docker run")]
    assert commands
    for command in commands:
        if re.search(r" -p (?!127\.0\.0\.1:)", command):
            assert "VLLM_API_KEY" in command or "--api-key" in command, command


def test_the_deployments_pass_on_both_keys_and_fence_in_what_takes_none():
    for service in yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"].values():
        assert ":?" in service["environment"]["VLLM_API_KEY"] and "MONOSERVE_ADMIN_KEY" in service["environment"]
    manifests = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    policies = [manifest["spec"] for manifest in manifests if manifest["kind"] == "NetworkPolicy"]
    rules = {policy["podSelector"]["matchLabels"]["app"]: policy["ingress"] for policy in policies}
    assert all("from" in rule for rule in rules["monoserve-router"])


def test_the_images_health_check_tells_the_servers_port_from_nixls(spawn):
    server = spawn(kv_role="both")
    files = {os.readlink(path): int(path.name) for path in Path(f"/proc/{server.process.pid}/fd").iterdir()}
    find = runpy.run_path(str(ROOT / "deploy/health.py"))["server_address"]
    assert find(files) == ("127.0.0.1", port_of(server))


def test_the_routes_that_a_router_asks(start):
    guarded, server = start(api_key="secret"), start(**BLOCKABLE)
    assert guarded.post("/get_load", None) == {"load": 0} and guarded.call("/health_generate")[0] == 200
    assert guarded.call("/get_server_info")[0] == 401
    assert server.post("/get_model_info", None)["served_model_name"] == "m"
    blocker = Blocker(server)
    assert server.post("/get_load", None) == {"load": 1}
    blocker.leave()
    server.post("/sleep")
    assert server.refusal("/health_generate", None) == (503, "the engine is paused or asleep")
