"""The chat templates that calls of `LLM.chat` bring."""

from dataclasses import replace
from functools import lru_cache

from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.core.settings import TextSettings
from monoserve.engine.build import LoadedModel
from monoserve.text.chat_format import control_tokens_of
from monoserve.text.chat_template import ChatTemplate, is_source

_FIELD = "chat_template"
_NUM_KEPT = 4  # probing a template takes far longer than rendering a chat


class RequestedTemplates:
    def __init__(self, model: LoadedModel, settings: TextSettings) -> None:
        self._model, self._settings = model, settings
        self._compiled = lru_cache(_NUM_KEPT)(self._compile)

    def model_with(self, source: object, content_format: object) -> LoadedModel:
        """Returns the model as it would be with this template. Its replies keep their format."""
        if content_format not in (None, "auto", "string"):
            message = f"a message without images is given as one string, so {_FIELD}_content_format must be `string`"
            raise InvalidRequest(f"{message} or `auto`", f"{_FIELD}_content_format")
        if source is None:
            return self._model
        if not (isinstance(source, str) and is_source(source)):
            raise InvalidRequest(
                f"{_FIELD} must be the text of a Jinja template; if it is in a file, read that", _FIELD
            )
        return self._compiled(source)

    def _compile(self, source: str) -> LoadedModel:
        model, settings = self._model, replace(self._settings, chat_template=source)
        try:
            template = ChatTemplate(model.text_folder, model.tokenizer.named_tokens, settings)
        except StartupError as error:
            raise InvalidRequest(str(error).replace("--chat-template", f"`{_FIELD}`"), _FIELD) from None
        controls = control_tokens_of(model.tokenizer, template, model.reply_format, settings)
        pieces = model.pieces.within(b"template" + source.encode(errors="surrogatepass"))  # each encoder needs its own
        return replace(model, chat_template=template, control_tokens=controls, pieces=pieces)
