"""schemathesis validates /openapi.json, and finds no 5xx with the requests that it derives from it."""

import json
import os
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.interop.clients import run
from tests.servers import command_server

pytestmark = pytest.mark.interop

CONFIG = Path(__file__).with_name("schemathesis.toml")
HOOKS = CONFIG.with_name("schemathesis_hooks.py")
KEY = {"Authorization": "Bearer secret"}
VALIDATE = "import json, sys, schemathesis; schemathesis.openapi.from_dict(json.load(sys.stdin)).validate()"


@pytest.fixture(scope="module")
def server(tiny):
    """It has no connector, so no kv_transfer_params can make it connect anywhere, and KEY opens no control route."""
    flags = ["--device=cpu", "--served-model-name=m", "--api-key=secret", "--admin-key=other", "--max-model-len=512"]
    flags += ["--override-generation-config", json.dumps({"max_new_tokens": 8})]
    with command_server(tiny, *flags, env=os.environ | {"OMP_NUM_THREADS": "1"}) as server:
        yield server


def test_the_document_is_valid_openapi(server):
    document = server.post("/openapi.json", None, KEY)
    run("python", "-c", VALIDATE, given=json.dumps(document))
    del document["paths"]["/health"]["get"]["responses"]["200"]["description"]
    with pytest.raises(AssertionError, match='"description" is a required property'):
        run("python", "-c", VALIDATE, given=json.dumps(document))


def test_no_request_makes_the_server_fail(server, tmp_path):
    flags = [f"{server.url}/openapi.json", f"--header=Authorization: {KEY['Authorization']}", "--exclude-tag=control"]
    flags += ["--max-examples=40", "--report-har-path=calls.har"]
    run("schemathesis", "--config-file", CONFIG, "run", *flags, cwd=tmp_path, SCHEMATHESIS_HOOKS=str(HOOKS))
    calls = json.loads((tmp_path / "calls.har").read_bytes())["log"]["entries"]
    counts = Counter((urlsplit(call["request"]["url"]).path, call["response"]["status"]) for call in calls)
    for path in ("/v1/completions", "/v1/chat/completions", "/v1/responses"):
        assert counts[path, 200] > 50 and counts[path, 400] > 50, path
    # A stream has sent its 200 by the time it fails.
    texts = [call["response"]["content"].get("text") or "" for call in calls]
    streams = [text for text in texts if text.startswith(("data: ", "event: "))]
    assert streams and not [text for text in streams if '"error":{' in text]
    assert server.call("/health") == (200, None)
