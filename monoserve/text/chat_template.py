"""Loads a checkpoint's chat template, probes what it can render, and fits any chat history to it."""

import itertools
import re
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.core.files import read_json, read_text
from monoserve.core.settings import TextSettings
from monoserve.text import history, image_marks
from monoserve.text.encoder import UNLIMITED, PromptLimits
from monoserve.text.history import (
    ANSWER,
    CALL,
    END_OF_CHANNEL,
    END_OF_THOUGHT,
    START_OF_CHANNEL,
    START_OF_THOUGHT,
    SYSTEM,
    USER,
    Messages,
)
from monoserve.text.template_sandbox import TemplateRefusal, compile_template, run_template

_PROBE = "probe_of_the_template"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
_FUNCTION = {"name": _PROBE, "description": "A", "parameters": _PARAMETERS}
_TOOL = {"type": "function", "function": _FUNCTION}
_TOOL_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}
_LABEL = re.compile(r"text[0-9]+ofprobe")
# These replace the markers of reasoning while a template runs. No client can guess them.
_DISGUISES = {marker: secrets.token_hex(12) for marker in (END_OF_THOUGHT, START_OF_CHANNEL, END_OF_CHANNEL)}
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_THINKING = {"enable_thinking": True, "thinking": True}  # Qwen's switch, and DeepSeek's
_SET_BY_SERVER = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}
_NAMED_TOKENS = {f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}


class _Source(NamedTuple):
    text: str
    origin: str  # for errors


def nearest_effort(effort: str, known: Sequence[str]) -> str:
    """Returns the lowest known reasoning effort from `effort` up, or else the highest.

    Clients choose from OpenAI's levels, of which a model may know only some.
    """
    if effort not in _EFFORTS or not known:
        return effort
    return next((level for level in _EFFORTS[_EFFORTS.index(effort) :] if level in known), known[-1])


class ChatTemplate:
    def __init__(self, folder: Path, named_tokens: dict[str, str], settings: TextSettings) -> None:
        found = {"default": _given(settings.chat_template)} if settings.chat_template else _stored(folder)
        sources = {name: source.text for name, source in found.items()}
        self._templates = {name: _compile(*source) for name, source in found.items() if source.text.strip()}
        self._variables = {"tools": None, "documents": None} | named_tokens | settings.default_chat_template_kwargs
        # Variables that a request may not set.
        self.reserved_names = _SET_BY_SERVER | _NAMED_TOKENS | named_tokens.keys()
        self.source = sources.get("tool_use") or sources.get("default", "")  # the template for requests with tools
        self.knows_developer = bool(re.search("[\"']developer[\"']", sources.get("default", "")))
        # Templates drop or refuse what they do not support, and only rendering a sample reveals that.
        self._needs_parts = False
        self._needs_parts = self._is_text_only_in_parts()
        self.shows_images = self._shows_images_in([USER])
        self._shows_tool_images = self.shows_images and self._shows_images_in([USER, *CALL])
        self.shows_tools = _PROBE in self._try([USER], {"tools": [_TOOL]})
        self.tool_defaults = {key: value for key, value in _TOOL_DEFAULTS.items() if self._needs_in_tools(key)}
        boolean = _TOOL | {"function": _FUNCTION | {"parameters": _PARAMETERS | {"properties": {"a": True}}}}
        self.refuses_boolean_schemas = self.shows_tools and _PROBE not in self._try([USER], {"tools": [boolean]})
        self.shows_system = _PROBE in self._try([SYSTEM | {"content": _PROBE}, USER], {})
        thought = ANSWER | {"content": f"{_PROBE}{END_OF_THOUGHT}a"}
        self.drops_thoughts = _PROBE not in self._try([USER, thought, USER], {})
        self._drops_channels = _PROBE not in self._try(
            [USER, ANSWER | {"content": START_OF_CHANNEL + _PROBE}, USER], {}
        )
        self._puts_text_after_results = self._is_text_after_result()
        self.efforts = [effort for effort in _EFFORTS if self._try([USER], _THINKING | {"reasoning_effort": effort})]
        self._opens_thought = self._try([USER], _THINKING).rstrip().endswith(START_OF_THOUGHT)
        self.shows_every_turn = self._takes([USER, ANSWER, USER])
        self._takes_plain = self.shows_every_turn and self._takes([SYSTEM, USER, ANSWER, USER])
        self._repairs = [repair.apply for repair in history.REPAIRS if not all(map(self._takes, repair.samples))]
        self.keeps_late_system = history.give_late_system_to_user not in self._repairs and not self._moves_late_system()
        # A template may build a tag from pieces, so that only rendered samples contain the whole tag.
        samples = ([SYSTEM, USER], [USER, ANSWER, USER], [USER, *CALL])
        self.markup = "\n".join([*sources.values(), *(self._try(sample, {}) for sample in samples)])

    def render(
        self,
        messages: Messages,
        add_generation_prompt: bool,
        variables: dict[str, Any],
        limits: PromptLimits = UNLIMITED,
    ) -> str:
        """Renders the messages unchanged if the template shows all their text, and otherwise reshapes them so that it
        does.
        """
        return self._fit(messages, add_generation_prompt, variables, limits)[0]

    def render_with_images(
        self, messages: Messages, add_generation_prompt: bool, variables: dict[str, Any], limits: PromptLimits
    ) -> tuple[str, list[int]]:
        """Also returns the numbers of the marked images in the order of the text, which reshaping may have changed."""
        if not self._shows_tool_images:
            messages = image_marks.give_tool_images_to_user(messages)
        text, shape = self._fit(messages, add_generation_prompt, variables, limits)
        return text, image_marks.numbers_in(shape)

    def _fit(
        self, messages: Messages, add_generation_prompt: bool, variables: dict[str, Any], limits: PromptLimits
    ) -> tuple[str, Messages]:
        """Returns the text, and the shape of the history that gave it."""
        refusals, lossy = [], []
        for shape in self._shapes(messages):
            try:
                if (self._takes_plain and history.is_plain(shape)) or self._shows_all(shape, variables, limits):
                    return self._write(shape, add_generation_prompt, variables, limits), shape
                lossy.append(shape)
            except TemplateRefusal as refusal:
                refusals.append(str(refusal))
        # The template omits text in every shape, so it does so on purpose, as when it grades only the last message.
        if lossy:
            return self._write(lossy[0], add_generation_prompt, variables, limits), lossy[0]
        raise TemplateRefusal(refusals[0], "messages")

    def _write(
        self, messages: Messages, add_generation_prompt: bool, variables: dict[str, Any], limits: PromptLimits
    ) -> str:
        """Renders a history that is in its final shape, keeping stray markers of reasoning in its text.

        The markers are judged only now, because merging messages changes which reasoning leads a message.
        """
        markers = [END_OF_THOUGHT] * self.drops_thoughts + [START_OF_CHANNEL, END_OF_CHANNEL] * self._drops_channels
        for marker in markers:
            count = sum(message["content"].count(marker) for message in messages)
            limits.grow(count * len(_DISGUISES[marker]) * 4)  # a character may take four bytes
        if self.drops_thoughts:
            messages = [history.hide_stray_ends(m, _DISGUISES[END_OF_THOUGHT], self._opens_thought) for m in messages]
        if self._drops_channels:
            messages = [history.hide_stray_channels(message, _DISGUISES) for message in messages]
        text = self._run(messages, add_generation_prompt, variables, limits)
        for marker in markers:
            text = text.replace(_DISGUISES[marker], marker)
        return text

    def _shapes(self, messages: Messages) -> Iterator[Messages]:
        """Yields versions of the history, each changed more from what the client sent."""
        repaired = history.split_text_from_calls(messages) if self._puts_text_after_results else messages
        yield repaired
        for repair in self._repairs:
            repaired = repair(repaired)
        if repaired:
            yield repaired
        yield history.as_plain_turns(history.calls_as_text(messages, self.drops_thoughts))

    def _shows_all(self, messages: Messages, variables: dict[str, Any], limits: PromptLimits) -> bool:
        """Returns whether the template renders every text of this history, and the tools if there are any."""
        numbers = itertools.count()
        labelled = history.with_labels(messages, (f"text{number}ofprobe" for number in numbers))
        has_tools = self.shows_tools and bool(variables.get("tools"))
        text = self._run(labelled, True, variables | ({"tools": [_TOOL]} if has_tools else {}), limits)
        return len(set(_LABEL.findall(text))) >= next(numbers) and (_PROBE in text or not has_tools)

    def _takes(self, sample: Messages) -> bool:
        """Returns whether the template renders all of a sample, with and without tools.

        Returns True for a sample that this template would never be given.
        """
        if not self.shows_tools and any("tool_calls" in message for message in sample):
            return True
        if not self.knows_developer and any(message["role"] == "developer" for message in sample):
            return True
        try:
            return all(self._shows_all(sample, {"tools": tools}, UNLIMITED) for tools in (None, [_TOOL]))
        except InvalidRequest:
            return False

    def _is_text_only_in_parts(self) -> bool:
        """Returns whether the template drops or refuses content that is a string, and shows a list of parts."""
        as_parts = USER | {"content": image_marks.marked([_PROBE, "a"])}
        return _PROBE not in self._try([USER | {"content": _PROBE}], {}) and _PROBE in self._try([as_parts], {})

    def _shows_images_in(self, sample: Messages) -> bool:
        """Returns whether the template writes the text of the sample's last message, and something for each image."""
        one, two = (
            self._try([*sample[:-1], sample[-1] | {"content": image_marks.marked([_PROBE, *numbers])}], {})
            for numbers in ([0], [0, 1])
        )
        return _PROBE in one and len(two) > len(one) and not re.search(f"[\"']{_PROBE}", one)  # as in a printed list

    def _is_text_after_result(self) -> bool:
        """Returns whether the template takes the text beside a call for the answer that follows the call's result.

        Such a template also ends the assistant's turn there, so the model could not respond to the result.
        """
        asked, answered = CALL
        text = self._try([USER, asked | {"content": _PROBE}, answered | {"content": f"{_PROBE}_result"}], {})
        return _PROBE in text.partition(f"{_PROBE}_result")[2]

    def _moves_late_system(self) -> bool:
        """Returns whether the template writes a later system message before the turns that it follows."""
        text = self._try([SYSTEM, USER, ANSWER | {"content": _PROBE}, SYSTEM | {"content": f"late_{_PROBE}"}, USER], {})
        return _PROBE in text.partition(f"late_{_PROBE}")[2]

    def _needs_in_tools(self, key: str) -> bool:
        without = _TOOL | {"function": {name: value for name, value in _FUNCTION.items() if name != key}}
        return self.shows_tools and _PROBE not in self._try([USER], {"tools": [without]})

    def _try(self, messages: Messages, variables: dict[str, Any]) -> str:
        try:
            return self._run(messages, True, variables, UNLIMITED)
        except InvalidRequest:
            return ""

    def _run(
        self, messages: Messages, add_generation_prompt: bool, variables: dict[str, Any], limits: PromptLimits
    ) -> str:
        for_tools = variables.get("tools") and "tool_use" in self._templates
        if not (template := self._templates.get("tool_use" if for_tools else "default")):
            message = "this model has no chat template; use /v1/completions, or start the server with --chat-template"
            raise InvalidRequest(message, "messages")
        if self._needs_parts or image_marks.has_images(messages):
            messages = [image_marks.with_parts(message, self._needs_parts) for message in messages]
        fixed = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        return run_template(template, self._variables | variables | fixed, limits)


def stored_source(folder: Path) -> str:
    """Returns the text of the checkpoint's own templates."""
    return "".join(source.text for source in _stored(folder).values())


def is_source(setting: str) -> bool:
    """Returns whether this is a template's text, and not a path."""
    return "{{" in setting or "{%" in setting


def _given(setting: str) -> _Source:
    if is_source(setting):
        return _Source(setting, "--chat-template")
    return _file(Path(setting).expanduser())


def _file(path: Path) -> _Source:
    # Leading and trailing blank lines, which editors leave, would reach every prompt. The leading ones become a Jinja
    # comment, to keep line numbers in errors right.
    text = re.sub(r"\n\s*\Z", "", read_text(path))
    return _Source(re.sub(r"\A\s*\n(?=.)", lambda blank: "{#" + blank[0] + "#}", text), str(path))


def _stored(folder: Path) -> dict[str, _Source]:
    if (path := folder / "chat_template.jinja").exists():
        for_tools = folder / "additional_chat_templates/tool_use.jinja"
        return {"default": _file(path)} | ({"tool_use": _file(for_tools)} if for_tools.exists() else {})
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        stored = read_json(path, optional=True).get("chat_template")
        if isinstance(stored, str):
            return {"default": _Source(stored, str(path))}
        if isinstance(stored, list):
            named = {entry["name"]: entry["template"] for entry in stored}
            return {name: _Source(named[name], str(path)) for name in ("default", "tool_use") if name in named}
    return {}


def _compile(source: str, origin: str) -> jinja2.Template:
    try:
        return compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(
            f"the chat template in {origin} is broken at line {error.lineno}: {error.message} Fix it, or give another "
            "with --chat-template"
        ) from None
