"""A tiny model that says what a test wants it to, so that parsers can be tested through a real server."""

from contextlib import ExitStack, contextmanager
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


@contextmanager
def script_each(server, texts):
    """For a client that sends one request at a time, which get `texts` in turn. Yields a list of their prompts."""
    engine, prompts = server.model.engine, []
    generate = engine.generate

    def generate_next(requests, *rest):
        scripts.close()
        scripts.enter_context(script(server, texts[len(prompts)]))
        prompts.append(list(requests[0].prompt))
        return generate(requests, *rest)

    with ExitStack() as scripts:
        engine.generate = generate_next
        try:
            yield prompts
        finally:
            del engine.generate
