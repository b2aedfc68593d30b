"""A tiny model that says what a test wants it to, so that parsers can be tested through a real server."""

from contextlib import contextmanager
from dataclasses import replace


@contextmanager
def script(server, text):
    """Every reply is then exactly `text`, and EOS. All but the choice of tokens runs as it always does.

    `text` may also be a list of tokens.
    """
    scheduler, tokenizer = server.model.engine.scheduler, server.model.tokenizer
    given = tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else text
    tokens, commit = [*given, *tokenizer.eos_tokens], scheduler.commit

    def scripted(result):
        members = scheduler.in_flight[0].members
        said = [tuple(tokens[len(m.output) :][: len(own)]) for m, own in zip(members, result.tokens, strict=True)]
        return commit(replace(result, tokens=said))

    scheduler.commit = scripted
    try:
        yield
    finally:
        del scheduler.commit
