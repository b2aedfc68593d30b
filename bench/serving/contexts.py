"""Counts the long contexts that the KV pool of a running server holds: at once while they decode, and in its cache."""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bench.harness.arguments import positive
from bench.harness.calls import DEFAULT_PORT, post, read_metric
from bench.harness.readings import show

_REPLY_TOKENS = 256  # enough that the first context still decodes when the last has been prefilled


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("count", type=positive, help="contexts to send, which should be more than fit")
    parser.add_argument("--tokens", type=positive, default=32000, help="in a context, its reply included")
    parser.add_argument("--port", type=positive, default=DEFAULT_PORT)
    args = parser.parse_args(arguments)
    if args.tokens <= _REPLY_TOKENS:
        parser.error(f"--tokens must be above {_REPLY_TOKENS}")
    prompts = [random.choices(range(256), k=args.tokens - _REPLY_TOKENS) for _ in range(args.count)]

    def complete(prompt: list[int], max_tokens: int) -> Any:
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "return_token_ids": True}
        return post(args.port, "/v1/completions", body)

    def serve(prompt: list[int]) -> None:
        reply = complete(prompt, _REPLY_TOKENS)["choices"][0]["token_ids"]
        ended.append(prompt + reply)

    started, decoding, ended = time.monotonic(), 0.0, list[list[int]]()
    before = {
        name: read_metric(args.port, name) for name in ("time_to_first_token_seconds_count", "num_preemptions_total")
    }
    with ThreadPoolExecutor(args.count) as threads:
        replies = [threads.submit(serve, prompt) for prompt in prompts]
        while not any(reply.done() for reply in replies):  # until then, each context with a first token is in the pool
            grown = {name: read_metric(args.port, name) - value for name, value in before.items()}
            if not ended and not grown["num_preemptions_total"]:
                decoding = grown["time_to_first_token_seconds_count"]
            time.sleep(0.02)
        for reply in replies:
            reply.result()
    seconds, cached = time.monotonic() - started, 0
    for context in reversed(ended):  # as each one's next turn would; the latest first, since a miss evicts others
        if complete(context, 1)["usage"]["prompt_tokens_details"]["cached_tokens"] < 0.99 * len(context) - 64:
            break
        cached += 1
    show("contexts", sent=args.count, decoding_at_once=int(decoding), cached=cached, seconds=round(seconds, 1))
