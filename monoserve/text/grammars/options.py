"""Reads --structured-outputs-config, with vLLM's keys."""

from typing import Literal

from msgspec import Struct

from monoserve.core.flags import read_json_flag, restate
from monoserve.core.settings import TextSettings

_FLAG = "--structured-outputs-config"


class _Config(Struct, forbid_unknown_fields=True):
    backend: Literal["auto", "guidance", "xgrammar", "outlines"] = "auto"  # llguidance is used whichever is named
    disable_any_whitespace: bool = False
    reasoning_parser: str = ""
    disable_additional_properties: Literal[False] = False
    enable_in_reasoning: Literal[False] = False


def read_options(settings: TextSettings) -> tuple[bool, str]:
    """Reads --structured-outputs-config.

    Returns whether JSON is compact by default, and the reasoning parser's name.
    """
    config = read_json_flag(settings.structured_outputs_config, _Config, _FLAG)
    settings = restate(settings, _FLAG, reasoning_parser=config.reasoning_parser or None)
    return config.disable_any_whitespace, settings.reasoning_parser
