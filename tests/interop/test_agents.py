"""openai-agents and pydantic-ai run an agent whose tools take paths, sets, UUIDs and dicts."""

import json
import shutil
from pathlib import Path

import pytest

from tests.checkpoints import EOS, edit_json
from tests.interop.clients import run
from tests.servers import thread_server

pytestmark = pytest.mark.interop

NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "OTEL_SDK_DISABLED": "true", "NO_PROXY": "*", "no_proxy": "*"}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("agents") / "model")
    edit_json(folder / "config.json", max_position_embeddings=4096)  # the tools take a token for each character
    with thread_server(folder) as server:
        yield server


@pytest.mark.parametrize("route", ["chat", "responses"])
@pytest.mark.parametrize("library", ["openai-agents", "pydantic-ai"])
def test_the_tools_get_values_of_their_own_types(server, library, route):
    # A bias for closing marks ends replies soon, and makes the strings so short that a list would repeat them.
    biases = dict.fromkeys(" \t\n", -5) | dict.fromkeys("]},", 4) | {'"': 6}
    logit_bias = {server.model.tokenizer.encode(mark, False)[0]: bias for mark, bias in biases.items()} | {EOS: 100}
    extra = {"seed": 0, "logit_bias": logit_bias, "min_tokens": 4}
    job = {"library": library, "route": route, "url": f"{server.url}/v1", "max_tokens": 900, "extra_body": extra}
    script = Path(__file__).with_name("agent_runs.py")
    result = json.loads(run("python", script, given=json.dumps(job), **NO_TELEMETRY).splitlines()[-1])
    tagged, limited = result["calls"]
    assert tagged == {
        "tool": "tag_file",
        "path": "Path",
        "tags": {"set": ["str"], "size": 4},
        "modes": {"set": ["str"], "size": 3},
        "owner": "UUID",
        "content": "bytes",
    }
    assert limited.pop("switches") in ({"dict": []}, {"dict": ["str: bool"]})
    assert limited == {"tool": "set_limits", "counts": {"dict": ["str: int"]}, "names": {"dict": ["UUID: str"]}}
    assert all(isinstance(answer, str) and answer for answer in result["answers"])
