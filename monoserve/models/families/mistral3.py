"""Mistral 3's text model, which is a Mistral or a Ministral 3. The vision tower and its projector are not loaded."""

from pathlib import Path

from monoserve.core.errors import StartupError
from monoserve.models.families.ministral import Ministral3
from monoserve.models.families.mistral import Mistral
from monoserve.models.family import Family
from monoserve.models.raw_config import RawConfig

_TEXT_MODELS: dict[str, type[Family]] = {"mistral": Mistral, "ministral": Mistral, "ministral3": Ministral3}


def read(raw: RawConfig, path: Path) -> Family:
    kind = str(raw.get("text_model_type", "mistral"))
    if kind not in _TEXT_MODELS:
        raise StartupError(f"the text_config of {path} is a {kind}, and must be one of {', '.join(_TEXT_MODELS)}")
    return _TEXT_MODELS[kind].read(raw, path)


ARCHITECTURES = {"Mistral3ForConditionalGeneration": read}
