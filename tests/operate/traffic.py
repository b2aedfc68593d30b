"""Greedy requests that run in the background while a test works the controls."""

import threading
from concurrent.futures import Future

from tests.checkpoints import random_tokens
from tests.pair.router import PATH, ask
from tests.servers import wait_until

PROMPT = random_tokens(40)


def in_background(function, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def complete(server, prompt=PROMPT, max_tokens=12, **fields):
    return server.post(PATH, ask(prompt, max_tokens, **fields))


def tokens_of(reply):
    return reply["choices"][0]["token_ids"]


def cached_in(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def generated(server):
    return server.model.engine.meter.metrics.totals.generation_tokens


def begin(server, prompt=PROMPT, max_tokens=150, **fields):
    """Returns once the request has some of its tokens."""
    scheduler = server.model.engine.scheduler
    before = set(scheduler.table.running)
    reply = in_background(complete, server, prompt, max_tokens, **fields)
    wait_until(lambda: any(len(sequence.output) >= 3 for sequence in set(scheduler.table.running) - before))
    return reply


def queue(server, prompt=PROMPT, max_tokens=12, **fields):
    """Returns once the request waits."""
    scheduler = server.model.engine.scheduler
    before = scheduler.table.num_waiting
    reply = in_background(complete, server, prompt, max_tokens, **fields)
    wait_until(lambda: scheduler.table.num_waiting > before)
    return reply


def is_sleeping(server):
    return server.post("/is_sleeping", None)["is_sleeping"]
