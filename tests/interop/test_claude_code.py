"""Claude Code, with its default tools, works through turns whose replies are scripted."""

import base64
import json

import pytest

from tests.api.test_responses_tools import call
from tests.chats import real
from tests.checkpoints import make_checkpoint
from tests.interop.clients import run_alone
from tests.scripted import script_each
from tests.servers import thread_server

pytestmark = pytest.mark.interop

CONTEXT = 70_000  # a token is a byte here, and the first prompt has about 50,000
BLOCK = 16
SETTINGS = {"ANTHROPIC_AUTH_TOKEN": "secret", "ANTHROPIC_MODEL": "m", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
SETTINGS |= {"DISABLE_AUTOUPDATER": "1", "DISABLE_TELEMETRY": "1", "CLAUDE_CODE_MAX_RETRIES": "0"}
THINKS = "<think>\nA tool can do that.\n</think>\n\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its attention has a short window, which makes such long prompts cheap."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = tmp_path_factory.mktemp("claude")
    make_checkpoint(folder, "Mistral", sliding_window=64, max_position_embeddings=CONTEXT, **sizes)
    settings = {"block_size": BLOCK, "num_gpu_blocks_override": 20_000, "api_key": ("secret",)}
    with thread_server(folder, chat_template=real("qwen3_6"), tool_call_parser="hermes", **settings) as server:
        yield server


@pytest.fixture
def claude(server, tmp_path):
    def run(*arguments, replies=(), **variables):
        """Returns Claude Code's result, and the prompts that the model read. It gives each of `replies` in turn."""
        variables |= SETTINGS | {"ANTHROPIC_BASE_URL": server.url}
        with script_each(server, replies) as prompts:
            result = json.loads(run_alone(tmp_path, "claude", "-p", *arguments, "--output-format", "json", **variables))
        assert len(prompts) == len(replies) and not result["is_error"] and not result["permission_denials"]
        return result, [*map(server.model.tokenizer.decode, prompts)]

    return run


def test_it_runs_a_command_and_every_later_prompt_is_cached(claude, tmp_path):
    replies = [THINKS + call("Bash", command="expr 6 '*' 7"), f"{THINKS}It is 42."]
    result, (first, second) = claude("Multiply six by seven.", "--allowedTools", "Bash(expr:*)", replies=replies)
    assert result["result"] == "It is 42."
    assert "<tool_response>\n42\n" in second and "x-anthropic-billing" not in first
    assert second.startswith(first + "A tool can do that.")  # the thinking came back, though it was not shown
    assert result["usage"]["cache_read_input_tokens"] > len(first.encode()) - BLOCK

    result, [third] = claude("Thanks.", "--continue", replies=[f"{THINKS}You are welcome."])
    assert third.startswith(second)
    assert result["usage"]["cache_read_input_tokens"] > len(second.encode()) - BLOCK


def test_it_calls_a_tool_that_it_searched_for(claude):
    replies = [THINKS + each for each in (call("ToolSearch", query="select:CronList"), call("CronList"), "None.")]
    _, (first, second, third) = claude("What is scheduled?", replies=replies)
    assert second.startswith(first) and '{"name":"CronList","description"' in second.removeprefix(first)
    assert third.startswith(second) and "No scheduled jobs" in third


def test_it_goes_on_without_a_screenshot(claude, tmp_path):
    pixel = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
    (tmp_path / "screen.png").write_bytes(base64.b64decode(pixel))
    replies = [THINKS + call("Read", file_path="screen.png"), f"{THINKS}I cannot see it."]
    result, (first, second) = claude("What is on the screen?", replies=replies)
    assert result["result"] == "I cannot see it."
    assert "the model takes only text" in second.removeprefix(first)


def test_after_an_overflow_it_compacts_and_goes_on(claude, tmp_path):
    (tmp_path / "notes").write_text("word word word\n" * 800)
    reads = [call("Bash", command="cat notes"), call("Bash", command="cat ./notes")]
    replies = [THINKS + each for each in (*reads, "<summary>The notes repeat a word.</summary>", "All read.")]
    result, prompts = claude("Read the notes twice.", replies=replies)
    assert result["result"] == "All read." and "The notes repeat a word." in prompts[-1]


def test_it_is_told_the_context_and_has_its_parts_counted(server, claude):
    def num_counts():
        return server.metrics().get("http_requests_total 200 /v1/messages/count_tokens POST 2xx", 0)

    before = num_counts()
    result, _ = claude("/context", CLAUDE_CODE_MAX_CONTEXT_TOKENS=str(CONTEXT))
    assert "/ 70k" in result["result"] and num_counts() > before
