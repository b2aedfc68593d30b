"""Two producers and two consumers behind the real vllm-router, started as in deploy/kubernetes.yaml."""

import json
import os
import re
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import openai
import pytest
import yaml

from monoserve.api.listener import bind
from tests.interop.clients import BIN
from tests.pair.router import Growth, wait_until_quiet
from tests.servers import Server, command_server, thread_server, wait_until

pytestmark = pytest.mark.interop

ROOT = Path(__file__).parents[2]
KEY = {"Authorization": "Bearer secret"}


def manifest_flags(urls):
    [router] = [
        m for m in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()) if m["kind"] == "Deployment"
    ]
    flags, urls = router["spec"]["template"]["spec"]["containers"][0]["args"], iter(urls)
    return [re.sub("http://.*", lambda _: next(urls), flag).replace("0.0.0.0", "127.0.0.1") for flag in flags]


@pytest.fixture(scope="module")
def servers(tiny):
    def start(role):
        config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_load_failure_policy": "fail"}
        config["kv_connector_extra_config"] = {"kv_lease_duration": 3600}
        flags = ["--device=cpu", "--block-size=16", "--num-gpu-blocks-override=256", "--served-model-name=m"]
        flags += ["--api-key=secret", "--admin-key=other", "--kv-transfer-config", json.dumps(config)]
        return stack.enter_context(command_server(tiny, *flags, env=os.environ | {"OMP_NUM_THREADS": "1"}))

    with ExitStack() as stack:
        yield [start(role) for role in ("kv_producer", "kv_producer", "kv_consumer", "kv_consumer")]


@pytest.fixture(scope="module")
def alone(tiny):
    with thread_server(tiny) as server:
        yield server.client()


@pytest.fixture(scope="module", params=["power_of_two", "cache_aware"])
def router(request, servers):
    with bind("127.0.0.1", 0) as one, bind("127.0.0.1", 0) as other:
        port, metrics_port = one.getsockname()[1], other.getsockname()[1]
    command = [BIN / "vllm-router", *manifest_flags(server.url for server in servers)]
    command += [f"--port={port}", f"--prometheus-port={metrics_port}", f"--policy={request.param}"]
    router = Server(f"http://127.0.0.1:{port}")

    def is_ready():
        assert process.poll() is None
        with suppress(OSError):
            return router.call("/readiness")[0] == 200

    with subprocess.Popen(command, env=os.environ | {"OPENAI_API_KEY": "secret"}) as process:
        try:
            wait_until(is_ready)
            yield router
        finally:
            process.kill()


def answer(client, chat, stream, text, **options):
    """The text of each choice, and the tokens of the prompt."""
    options |= {"model": "m", "max_tokens": 8} | (
        {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    )
    if chat:
        reply = client.chat.completions.create(messages=[{"role": "user", "content": text}], **options)
    else:
        reply = client.completions.create(prompt=text, **options)
    parts, texts = list(reply) if stream else [reply], {}
    for choice in (choice for part in parts for choice in part.choices):
        piece = (choice.delta if stream else choice.message).content if chat else choice.text
        texts[choice.index] = texts.get(choice.index, "") + piece
    return texts, parts[-1].usage.prompt_tokens


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1, "seed": 3, "n": 2}])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("chat", [False, True])
def test_the_fleet_answers_as_one_server_does(servers, alone, router, chat, stream, options):
    text, growths = "The keeper climbed the lighthouse and counted ships. " * 3, list(map(Growth, servers[2:]))
    options = options | {"extra_body": {"cache_salt": f"{router.url} {chat} {stream} {options}"}}
    texts, length = answer(router.client("secret"), chat, stream, text, **options)
    assert (texts, length) == answer(alone, chat, stream, text, **options) and all(texts.values())
    assert sum(growth.fetched for growth in growths) == length > 16
    wait_until_quiet(*servers)


def test_a_request_that_only_the_consumer_refuses_leaves_no_lease(servers, router):
    with pytest.raises(openai.APIStatusError, match="max_tokens"):
        router.client("secret").completions.create(model="m", prompt="A long enough prompt. " * 9, max_tokens=10**6)
    wait_until_quiet(*servers)


def test_the_routers_own_routes_work(router):
    loads = router.post("/get_loads", None)
    assert list(loads["loads"].values()) == [0] * 4 and not loads.get("errors")
    assert router.post("/v1/models", None, KEY)["data"][0]["id"] == "m"
    assert router.post("/get_model_info", None, KEY)["served_model_name"] == "m"
    with router.open("/health_generate") as response:
        assert response.status == 200
