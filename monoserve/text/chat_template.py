"""Renders messages with a checkpoint's Jinja template, in a sandbox, with the names that such templates expect."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.core.files import read_json, read_text
from monoserve.core.settings import TextSettings


class ChatTemplate:
    def __init__(self, folder: Path, named_tokens: dict[str, str], settings: TextSettings) -> None:
        source = _given(settings.chat_template) if settings.chat_template else _stored(folder)
        self._template = _compile(source) if source else None
        self._variables = {"tools": None, "documents": None} | named_tokens | settings.default_chat_template_kwargs

    def render(self, messages: list[dict[str, Any]], add_generation_prompt: bool, variables: dict[str, Any]) -> str:
        if self._template is None:
            message = "this model has no chat template; use /v1/completions, or start the server with --chat-template"
            raise InvalidRequest(message, "messages")
        fixed = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return self._template.render(self._variables | variables | fixed)
        except Exception as error:  # a template is a program, and its input is the client's
            raise InvalidRequest(f"the model's chat template refused these messages: {error}", "messages") from None


def _given(setting: str) -> str:
    return setting if "{{" in setting or "{%" in setting else read_text(Path(setting).expanduser())


def _stored(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    for name in ("tokenizer_config.json", "chat_template.json"):
        stored = read_json(folder / name, optional=True).get("chat_template")
        if isinstance(stored, list):
            stored = next((entry["template"] for entry in stored if entry["name"] == "default"), None)
        if isinstance(stored, str):
            return stored
    return None


def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    # Jinja's own filter escapes for HTML.
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    # The `generation` tag marks the assistant's text for training, and renders as its body.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        message = f"the chat template is broken at line {error.lineno}: {error.message} Replace it with --chat-template"
        raise StartupError(message) from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
