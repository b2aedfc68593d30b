"""Files as people save them: a BOM, CRLF or blank lines change nothing, and a broken one is named with its line."""

import argparse
import json
import re

import pytest

from monoserve.core.errors import StartupError
from monoserve.core.flags import add_flags, parse_settings
from monoserve.core.settings import SourceSettings, TextSettings
from monoserve.models.checkpoint import Checkpoint
from monoserve.models.registry import read_config
from monoserve.observe.profile_options import read_profiler_config
from monoserve.text.chat_template import ChatTemplate
from monoserve.text.generation_config import GenerationConfig
from monoserve.text.tokenizer import Tokenizer

TEMPLATE = "{% for message in messages %}\n{{ message.role }}:\n{{ message.content }}\n{% endfor %}\nassistant:\n"
RENDERED = "user:\nHi\nassistant:"
CONFIG = "model: m\nport: 1\nserved-model-name:\n  - é\n  - b\napi-key: 0123\nhf-overrides:\n  rope_theta: 5\n"
JSON_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "model.safetensors.index.json",
]
HABITS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: f"\n \n{text}\n\n\t\n",
    "all three": lambda text: f"\ufeff\n{text}\n\n".replace("\n", "\r\n"),
}


@pytest.fixture(params=HABITS)
def save(request):
    return lambda path, text: path.write_bytes(HABITS[request.param](text).encode())


@pytest.fixture
def folder(editable):
    """With every JSON file that is read, each of several lines."""
    (editable / "chat_template.jinja").unlink(missing_ok=True)
    contents = {path.name: json.loads(path.read_text()) for path in editable.glob("*.json")}
    contents["tokenizer_config.json"].pop("chat_template", None)
    contents["generation_config.json"]["top_k"] = 7
    contents |= {"chat_template.json": {"chat_template": TEMPLATE}, "special_tokens_map.json": {"pad_token": "a"}}
    for name in JSON_FILES:
        (editable / name).write_text(json.dumps(contents[name], indent=1))
    return editable


def render(folder, **settings):
    return ChatTemplate(folder, {}, TextSettings(**settings)).render([{"role": "user", "content": "Hi"}], True, {})


def read(folder):
    tokenizer = Tokenizer(folder)
    return (
        read_config(folder, {}),
        GenerationConfig(folder, TextSettings(), 400).sampling_params({}, 1, 8),
        (tokenizer.encode("é\r\n", True), tokenizer.named_tokens),
        Checkpoint(str(folder), SourceSettings()).weight_files(),
        render(folder),
    )


def configured(path, *flags):
    add_flags(parser := argparse.ArgumentParser())
    return parse_settings(parser, ["--config", str(path), *flags])


def test_a_models_folder(folder, save):
    expected = read(folder)
    for name in JSON_FILES:
        save(folder / name, (folder / name).read_text().replace("\n", "\n\n"))
    assert read(folder) == expected


@pytest.mark.parametrize("name", JSON_FILES)
@pytest.mark.parametrize("damage", [b"oops", b"\xe9"])
def test_a_broken_json_file(folder, name, damage):
    first, rest = (folder / name).read_bytes().split(b"\n", 1)
    (folder / name).write_bytes(b"\xef\xbb\xbf\r\n" + first + b"\r\n" + damage + rest)
    with pytest.raises(StartupError, match=rf"{re.escape(str(folder / name))} .*line 3\b"):
        read(folder)


def test_chat_templates(tmp_path, save):
    save(path := tmp_path / "chat_template.jinja", TEMPLATE)
    assert render(tmp_path) == render(tmp_path / "elsewhere", chat_template=str(path)) == RENDERED


def test_a_broken_chat_template(tmp_path):
    (path := tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf\r\n\r\nfine\r\n{% iff x %}\r\n")
    for settings in ({}, {"chat_template": str(path)}):
        with pytest.raises(StartupError, match=rf"{re.escape(str(path))} .*line 4\b"):
            render(tmp_path, **settings)


def test_a_config(tmp_path, save):
    save(path := tmp_path / "serve.yaml", CONFIG.replace("\n", "\n\n"))
    settings = configured(path)
    assert (settings.source.model, settings.model.hf_overrides) == ("m", {"rope_theta": 5})
    assert (settings.server.port, settings.server.served_model_name) == (1, ("é", "b"))
    assert settings.server.api_key == ("0123",)


@pytest.mark.parametrize(
    "line", ["a: b: c", "\tport: 1", 'host: "open', "host: [open", "prot: 1", "port: many", "seed: 2025-13-45", "a: \0"]
)
def test_a_broken_config(tmp_path, line):
    (path := tmp_path / "serve.yaml").write_bytes(f"\ufeffmodel: 'm'\r\n\r\n{line}\r\nblock-size: 16\r\n".encode())
    with pytest.raises(StartupError, match=rf"{re.escape(str(path))}\W.*line 3\b"):
        configured(path)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("served-model-name:\xa0tiny", "no-break space"),
        ("served-model-name\xa0: tiny", "no-break space"),
        ("served-model-name: tiny\xa0", "no-break space"),
        ("\u3000\u3000rope_theta: 5", "ideographic space"),
        ("api-key: \u200bsecret", "zero width space"),
        ("api-key: \u201csecret\u201d", "quotes are curly"),
        ("port:1", "a space after its key"),
        ("port\uff1a1", "plain colon"),
        ("\trope_theta: 5", "has a tab"),
    ],
)
@pytest.mark.parametrize("ending", ["", "\nseed: 1\n"])
def test_a_config_with_a_character_that_only_looks_right(tmp_path, lines, cause, ending):
    (path := tmp_path / "serve.yaml").write_text(f"model: m\nhf-overrides:\n{lines}{ending}")
    with pytest.raises(StartupError, match=rf"line 3\b.*{cause}"):
        configured(path)


def test_such_characters_are_text_in_a_value_and_in_a_comment(tmp_path):
    names = "served-model-name: [a\xa0b, '\xa0', '\u201cc\u201d'] #\xa0d"
    (path := tmp_path / "serve.yaml").write_text(f"#\xa0e\n{names}\nchat-template: |\n  Question\xa0:\xa0\n")
    settings = configured(path, "m")
    assert settings.server.served_model_name == ("a\xa0b", "\xa0", "\u201cc\u201d")
    assert settings.text.chat_template == "Question\xa0:\xa0\n"


def test_a_config_with_quoted_numbers(tmp_path):
    text = "override-generation-config:\n  temperature: '0.5'\nprofiler-config:\n  max_iterations: '4'\n"
    (path := tmp_path / "serve.yaml").write_text(text)
    settings = configured(path, "m")
    assert GenerationConfig(tmp_path, settings.text, 400).sampling_params({}, 1, 8).temperature == 0.5
    assert read_profiler_config(settings.observe.profiler_config, on_gpu=False).max_iterations == 4


def test_an_empty_config_and_a_value_that_the_command_line_replaces(tmp_path):
    for text in ("", "# nothing yet\n", "---\n", "port: many\n"):
        (path := tmp_path / "serve.yaml").write_text(text)
        assert configured(path, "m", "--port", "2").server.port == 2


def test_origins_as_vllm_spells_them(tmp_path):
    for text in ("allowed-origins: ['*']", "allowed-origins: '[\"*\"]'", "allowed-origins: '*'"):
        (path := tmp_path / "serve.yaml").write_text(text)
        assert configured(path, "m").server.allowed_origins == ("*",)
    assert configured(path, "m", "--allowed-origins", "[]").server.allowed_origins == ()


@pytest.mark.parametrize("line", ["seed: !!bool x", "port: !!timestamp x", "port: !!int ''"])
def test_a_value_that_does_not_fit_its_tag(tmp_path, line):
    (path := tmp_path / "serve.yaml").write_text(f"model: m\n{line}\n")
    with pytest.raises(StartupError, match=rf"{re.escape(str(path))} .*line 2: .*tag"):
        configured(path)
