"""Counts the long contexts that the KV pool of a running server holds: at once while they decode, and in its cache."""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor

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

    def count_cached(prompt: list[int], max_tokens: int) -> int:
        reply = post(args.port, "/v1/completions", {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True})
        return int(reply["usage"]["prompt_tokens_details"]["cached_tokens"])

    def serve(prompt: list[int]) -> None:
        count_cached(prompt, _REPLY_TOKENS)
        ended.append(prompt)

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
    for prompt in reversed(ended):  # the latest first, since a miss evicts others
        if count_cached(prompt, 1) < 0.9 * len(prompt):
            break
        cached += 1
    show("contexts", sent=args.count, decoding_at_once=int(decoding), cached=cached, seconds=round(seconds, 1))
