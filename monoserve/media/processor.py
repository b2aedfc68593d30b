"""Reads the settings of a checkpoint's image processor, and applies mm_processor_kwargs to them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.core.files import read_json
from monoserve.core.images import ImageShape
from monoserve.media.families import FAMILIES, Family

Channels = tuple[float, float, float]
_FIELD = "mm_processor_kwargs"


@dataclass(frozen=True)
class Processor:
    """The tower's input is (pixel / 255 - mean) / std."""

    family: Family  # with the server's options
    mean: Channels
    std: Channels
    largest: ImageShape  # no image has more pixels or more tokens, whatever its request's options

    def with_options(self, options: Mapping[str, Any] | None) -> Family:
        """Returns the settings for a request that has these mm_processor_kwargs."""
        if not options:
            return self.family
        try:
            family = _with_options(self.family, options)
        except ValueError as error:
            raise InvalidRequest(f"{_FIELD} is not usable: {error}", _FIELD) from None
        if (asked := family.largest().num_tokens) > (most := self.largest.num_tokens):
            problem = f"{_FIELD} allows images of {asked:,} tokens, and this server takes at most {most:,}"
            raise InvalidRequest(f"{problem}; ask for less, or raise that with --mm-processor-kwargs", _FIELD)
        return family


class _Normalization(msgspec.Struct):
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | Channels = 0.5
    image_std: float | Channels = 0.5  # msgspec crashes on a union of a constrained number and a tuple

    def folded(self) -> tuple[Channels, Channels]:
        """Returns the mean and the deviation that give the same result for pixels between 0 and 1."""
        scale = 255 * (self.rescale_factor if self.do_rescale else 1)
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        if min(_divided(std, scale)) <= 0:
            raise ValueError("`image_std` must be positive")
        return _divided(mean, scale), _divided(std, scale)


class UnusableOptions(StartupError):
    """--mm-processor-kwargs is at fault, and not the checkpoint."""


def read_processor(
    folder: Path, raw_config: dict[str, Any], kwargs: Mapping[str, Any] | None, needs_file: bool = True
) -> Processor | None:
    """Returns None for a model of no known family, or a checkpoint that lacks the processor's file.

    `raw_config` is the whole of config.json, and `kwargs` are those of --mm-processor-kwargs. Unless `needs_file`, the
    family's defaults stand in for the file.
    """
    if (kind := FAMILIES.get(str(raw_config.get("model_type")))) is None:
        return None
    outer = read_json(path := folder / "processor_config.json", optional=True)
    if not (inner := outer.get("image_processor")):  # only transformers 5 nests it there
        inner = read_json(path := folder / "preprocessor_config.json", optional=True)
    if needs_file and not inner:
        return None
    try:
        given = _without_nulls(outer | msgspec.convert(inner, dict[str, Any]) | dict.fromkeys(kind.ONLY_OPTIONS))
        required = kind.required(_without_nulls(raw_config), _without_nulls(raw_config.get("vision_config") or {}))
        for key, value in required.items():
            if given.get(key, value) != value:
                raise ValueError(f"`{key}` is {given[key]}, but the model needs {value}")
        family = msgspec.convert(kind.renamed(given) | required, kind)
        mean, std = msgspec.convert(kind.NORMALIZATION | given, _Normalization).folded()
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise StartupError(f"{path} is not usable with config.json: {error}") from None
    try:
        family = _with_options(family, kwargs or {})
    except ValueError as error:
        raise UnusableOptions(f"--mm-processor-kwargs is not usable: {error}") from None
    return Processor(family, mean, std, family.largest())


def _with_options(family: Family, options: Mapping[str, Any]) -> Family:
    given = _without_nulls(options)
    if unknown := [key for key in given if key not in family.OPTIONS]:
        raise ValueError(f"this model has no option `{str(unknown[0])[:100]}`; it has {', '.join(family.OPTIONS)}")
    return msgspec.convert(msgspec.to_builtins(family) | family.renamed(given), type(family))


def _without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    """In transformers' files, null stands for the default."""
    return {
        key: _without_nulls(value) if key == "size" and isinstance(value, dict) else value
        for key, value in settings.items()
        if value is not None
    }


def _divided(values: float | Channels, scale: float) -> Channels:
    red, green, blue = values if isinstance(values, tuple) else (values,) * 3
    return red / scale, green / scale, blue / scale
