"""Chooses how a checkpoint's chats are rendered and its replies parsed."""

from pathlib import Path
from typing import NamedTuple

from monoserve.core.settings import TextSettings
from monoserve.text.chat_template import ChatTemplate, stored_source
from monoserve.text.control_tokens import ControlTokens
from monoserve.text.harmony_prompt import IDENTITY, HarmonyTemplate
from monoserve.text.replies import harmony_header
from monoserve.text.replies.harmony import HarmonyFormat
from monoserve.text.replies.reply_format import ReplyFormat, choose_reply_format, is_harmony_chosen
from monoserve.text.tokenizer import Tokenizer


class ChatFormat(NamedTuple):
    template: ChatTemplate | HarmonyTemplate
    reply_format: ReplyFormat
    control_tokens: ControlTokens


def read_chat_format(folder: Path, tokenizer: Tokenizer, settings: TextSettings, reasoning_parser: str) -> ChatFormat:
    has_markers = None not in map(tokenizer.special_token, harmony_header.MARKERS)
    is_replaced = has_markers and not settings.chat_template and _is_of_gpt_oss(stored_source(folder))
    template = None if is_replaced else ChatTemplate(folder, tokenizer.named_tokens, settings)
    is_shown = not template or (has_markers and harmony_header.CHANNEL in template.markup)
    reply_format: ReplyFormat
    if is_harmony_chosen(is_shown, settings.tool_call_parser, reasoning_parser) or not template:
        reply_format = HarmonyFormat(tokenizer.special_token)
    else:
        reply_format = choose_reply_format(template.source, settings.tool_call_parser, reasoning_parser)
    controls = control_tokens_of(tokenizer, template, reply_format, settings)
    return ChatFormat(template or HarmonyTemplate(settings, controls), reply_format, controls)


def control_tokens_of(
    tokenizer: Tokenizer, template: ChatTemplate | None, reply_format: ReplyFormat, settings: TextSettings
) -> ControlTokens:
    markup = [template.markup if template else "", *reply_format.markers]
    return ControlTokens(tokenizer, markup, settings.parse_special_tokens)


def _is_of_gpt_oss(source: str) -> bool:
    """A template with another identity is a fine-tuned model's own, and may differ in more. So it stays in use."""
    return not source.strip() or (IDENTITY in source and harmony_header.CHANNEL in source)
