"""guidellm completes a run on each generating route."""

import json

import pytest

from tests.interop.clients import run
from tests.servers import command_server

pytestmark = pytest.mark.interop

REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 12, 48, 16


@pytest.fixture(scope="module")
def server(tiny):
    with command_server(tiny, "--device=cpu", "--api-key=secret") as server:
        yield server


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/v1/responses"])
def test_every_request_of_a_run_succeeds(server, route, tmp_path):
    flags = ["--backend", f"kind=openai_http,target={server.url},request_format={route},api_key=secret"]
    flags += ["--profile", "kind=concurrent,streams=4", "--constraint", f"kind=max_requests,count={REQUESTS}"]
    flags += ["--data", f"kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}"]
    run("guidellm", "run", *flags, cwd=tmp_path, HF_DATASETS_CACHE=str(tmp_path / "cache"))
    [benchmark] = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"] and not requests["incomplete"] and len(requests["successful"]) == REQUESTS
    for request in requests["successful"]:
        assert request["output_tokens"] == OUTPUT_TOKENS and request["prompt_tokens"] >= PROMPT_TOKENS
        assert request["output"] and request["time_to_first_token_ms"] > 0
