"""Codex CLI, with its default tools, works through turns whose replies are scripted."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.api.test_responses_tools import call
from tests.chats import real
from tests.checkpoints import SMOLLM, make_checkpoint
from tests.interop.clients import BIN
from tests.scripted import script
from tests.servers import thread_server

pytestmark = pytest.mark.interop

CONTEXT = 16384
# Codex picks its tools by the model's name. It knows the second, and asks for the third if it is given none.
OPEN_MODEL, WITH_PATCHES, DEFAULT_MODEL = "m", "gpt-5.5", "gpt-6.3-astra"
CONFIG = """
model_provider = "monoserve"
check_for_update_on_startup = false

[model_providers.monoserve]
name = "monoserve"
base_url = "{url}/v1"
request_max_retries = 0
stream_max_retries = 0

[analytics]
enabled = false

[features]
plugins = false  # or it fetches a list of them from GitHub
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has a real vocabulary, in which Codex's prompt is a quarter as long as in bytes."""
    sizes = {"vocab_size": 49152, "max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
    heads = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = make_checkpoint(tmp_path_factory.mktemp("codex"), eos_token_id=2, **sizes, **heads)
    for path in Path(snapshot_download(SMOLLM, allow_patterns=["*.json"])).glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)
    names = OPEN_MODEL, WITH_PATCHES, DEFAULT_MODEL
    with thread_server(folder, names=names, chat_template=real("qwen3"), num_gpu_blocks_override=4096) as server:
        yield server


class Codex:
    def __init__(self, server, folder):
        self.server, self.home, self.work = server, folder / "home", folder / "work"
        self.home.mkdir()
        self.work.mkdir()
        (self.home / "config.toml").write_text(CONFIG.format(url=server.url))

    def run(self, *arguments, replies):
        """Returns Codex's events. The model gives each of `replies` in turn, and `prompts` then has what it read."""
        engine, self.prompts = self.server.model.engine, []
        generate = engine.generate

        def generate_next(requests, *rest):
            scripts.close()
            scripts.enter_context(script(self.server, replies[len(self.prompts)]))
            self.prompts.append(list(requests[0].prompt))
            return generate(requests, *rest)

        command = [BIN / "codex", "exec", "--json", "--skip-git-repo-check", "-s", "danger-full-access", *arguments]
        environment = {"HOME": self.home, "CODEX_HOME": self.home, "PATH": os.environ["PATH"]}
        with ExitStack() as scripts, pytest.MonkeyPatch.context() as patch:
            patch.setattr(engine, "generate", generate_next)
            done = subprocess.run(
                command, input="", text=True, capture_output=True, cwd=self.work, env=environment, timeout=300
            )
        assert len(self.prompts) == len(replies), done.stdout + done.stderr
        return [*map(json.loads, done.stdout.splitlines())]

    def turn(self, *arguments, calls):
        """Runs a turn in which the model makes each call and then answers. Returns its usage."""
        *_, answer, end = self.run(*arguments, replies=[*calls, "All done."])
        assert (end["type"], answer["item"]["text"]) == ("turn.completed", "All done.")
        return end["usage"]

    def prompt(self, number):
        return self.server.model.tokenizer.decode(self.prompts[number])

    def results(self):
        return self.prompt(-1).partition("<tool_response>")[2]


@pytest.fixture
def codex(server, tmp_path):
    return Codex(server, tmp_path)


def test_it_runs_a_command_and_its_next_prompt_is_cached(server, codex):
    server.post("/reset_prefix_cache")
    reply = "<think>\nA shell can multiply.\n</think>\n\n" + call("exec_command", cmd="echo =$((6 * 7)) | tee out")
    usage = codex.turn("-m", OPEN_MODEL, "Multiply six by seven.", calls=[reply])
    assert (codex.work / "out").read_text() == "=42\n"
    assert "=42" in codex.results()
    assert codex.prompt(1).startswith(codex.prompt(0) + reply)
    first, second = map(len, codex.prompts)
    assert usage["input_tokens"] == first + second
    assert usage["cached_input_tokens"] > first - 16  # all of its whole blocks


def test_it_runs_a_tool_of_a_namespace(codex):
    codex.turn("-m", OPEN_MODEL, "Set a goal.", calls=[call("goals__create_goal", objective="Tidy up")])
    assert '"objective":"Tidy up"' in codex.results()


def test_it_applies_a_patch_and_calls_a_tool_that_it_searched_for(codex):
    patch = call("apply_patch", input='*** Begin Patch\n*** Add File: note.txt\n+Say "hé"\n*** End Patch\n')
    calls = [patch, call("tool_search", query="create a goal"), call("goals__create_goal", objective="Tidy up")]
    codex.turn("-m", WITH_PATCHES, "Write a note.", calls=calls)
    assert (codex.work / "note.txt").read_text() == 'Say "hé"\n'
    assert ["goals__create_goal" in codex.prompt(number) for number in (1, 2)] == [False, True]
    assert '"objective":"Tidy up"' in codex.results()
    assert codex.prompt(3).startswith(codex.prompt(0))


def test_with_no_model_named_it_runs_a_command_from_a_script(codex):
    source = 'text((await tools.exec_command({cmd: "echo =$((6 * 7))"})).output)'
    codex.turn("Multiply six by seven.", calls=[call("functions__exec", input=source)])
    assert "=42" in codex.results()


def test_after_an_overflow_it_compacts_and_goes_on(codex):
    flood = call("exec_command", cmd="seq 1900")  # each digit is a token
    events = codex.run("-m", OPEN_MODEL, "Count.", replies=[flood])
    assert events[-1]["type"] == "turn.failed"
    assert "ran out of room" in events[-1]["error"]["message"]  # its own words for context_length_exceeded
    events = codex.run("-m", OPEN_MODEL, "resume", "--last", "Go on.", replies=["We counted far.", "All done."])
    assert events[-1]["type"] == "turn.completed"
    assert ["\n1900\n" in codex.prompt(number) for number in (0, 1)] == [True, False]
    assert "We counted far." in codex.prompt(1)
