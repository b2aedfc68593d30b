from types import SimpleNamespace

import pytest

from monoserve.core.settings import TextSettings
from monoserve.text.chat_format import read_chat_format
from monoserve.text.tokenizer import Tokenizer
from tests.chats import real
from tests.harmony.vocabulary import write_real_tokenizer

DATE = "2025-06-28"


def text_model(folder, tokenizer, reasoning_parser="auto", **settings):
    settings = TextSettings(system_start_date=DATE, **settings)
    template, reply_format, controls = read_chat_format(folder, tokenizer, settings, reasoning_parser)
    return SimpleNamespace(
        folder=folder, tokenizer=tokenizer, chat_template=template, reply_format=reply_format, control_tokens=controls
    )


@pytest.fixture(scope="package")
def gpt_oss(tmp_path_factory):
    """What a server knows of gpt-oss's text, from its real vocabulary and its published template."""
    folder = write_real_tokenizer(tmp_path_factory.mktemp("gpt-oss"))
    (folder / "chat_template.jinja").write_text(real("gptoss"))
    return text_model(folder, Tokenizer(folder))
