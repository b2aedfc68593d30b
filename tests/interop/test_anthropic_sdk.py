"""The anthropic SDK, which validates every reply against its own types here."""

import json
import shutil
from pathlib import Path

import pytest

from tests.api.test_responses_tools import call
from tests.chats import real
from tests.checkpoints import edit_json
from tests.interop.clients import run_alone
from tests.scripted import script, script_each
from tests.servers import thread_server

pytestmark = pytest.mark.interop

ARGUMENTS = {"city": "Zürich", "days": 3}
CALLS = f"<think>\nI should look.\n</think>\n\nOne moment.\n{call('weather', **ARGUMENTS)}"


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("sdk") / "model")
    edit_json(folder / "config.json", max_position_embeddings=2048)
    with thread_server(folder, chat_template=real("qwen3"), api_key=("secret",)) as server:
        yield server


@pytest.fixture
def sdk(server, tmp_path):
    program = Path(__file__).with_name("anthropic_runs.py")
    return lambda name: json.loads(run_alone(tmp_path, "python", program, server.url, name))


def test_the_streaming_helpers_gather_the_whole_reply(server, sdk):
    with script(server, CALLS):
        seen = sdk("stream")
    assert seen["snapshots"] == {"thinking": "I should look.", "text": "One moment.", "input_json": ARGUMENTS}
    assert seen["text"] == "One moment."
    for message in seen["messages"]:
        thought, said, used = message["content"]
        assert (thought["thinking"], said["text"], used["input"]) == ("I should look.", "One moment.", ARGUMENTS)
        assert (message["stop_reason"], used["name"]) == ("tool_use", "weather")
        usage = message["usage"]
        assert usage["input_tokens"] + usage["cache_read_input_tokens"] == seen["count"]
        assert usage["output_tokens"] == len(CALLS.encode()) + 1


def test_the_tool_runner_makes_a_round_trip(server, sdk):
    with script_each(server, [CALLS, "It is cold."]) as prompts:
        first, second = sdk("round_trip")
    before, after = map(server.model.tokenizer.decode, prompts)
    assert first["content"][0]["thinking"] == ""
    assert after.startswith(before + CALLS) and "<tool_response>\nZürich has 6 degrees.\n" in after
    assert (second["stop_reason"], second["content"][0]["text"]) == ("end_turn", "It is cold.")
    assert second["usage"]["cache_read_input_tokens"] > len(prompts[0])


def test_a_random_models_reply_is_parsed_into_a_class(sdk):
    assert isinstance(sdk("parse"), bool)


def test_errors_become_its_own_exceptions(sdk):
    assert sdk("errors") == [
        ["AuthenticationError", "authentication_error"],
        ["NotFoundError", "not_found_error"],
        ["BadRequestError", "invalid_request_error"],
    ]
