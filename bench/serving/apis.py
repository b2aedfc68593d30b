"""Times a workload through chat, Responses and Messages, without tools and with them, on a monoserve that is up.

Each is compared, in turns, with completions whose prompts are the same tokens, so the card has the same work.
The checkpoint must come from `python -m bench checkpoint`. Start the server with `--reasoning-parser qwen3`, so that
replies are parsed as a reasoning model's are. Prints a line of JSON for each API.
"""

import argparse
from dataclasses import dataclass
from itertools import product

from bench.harness.arguments import add_load_flags
from bench.harness.calls import call, first_model
from bench.harness.client import Request, Target
from bench.harness.load import measure, warm_up
from bench.harness.readings import show, spread
from bench.harness.script import FIRST_PROMPT_ID, Body, words
from bench.harness.turns import take_turns
from bench.workloads import sized

_APIS = ("completions", "chat/completions", "responses", "messages")
_PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def _chat(api: str, text: str, num_tools: int) -> Body:
    named = [{"name": f"read_{number}", "description": "Reads a file."} for number in range(num_tools)]
    messages = [{"role": "user", "content": text}]
    if api == "responses":
        return {"input": messages, "tools": [{"type": "function", **tool, "parameters": _PATH} for tool in named]}
    if api == "messages":
        return {"messages": messages, "tools": [tool | {"input_schema": _PATH} for tool in named]}
    return {"messages": messages, "tools": [{"function": tool | {"parameters": _PATH}} for tool in named]}


@dataclass(frozen=True)
class _Spelling:
    """Turns a completion into a request whose user message is the prompt's words."""

    api: str
    num_tools: int
    vocab_size: int
    before: list[int]  # the tokens that the chat template puts around those words
    after: list[int]

    def __call__(self, body: Body, tag: str) -> Request:
        completion = Request.of(body | {"prompt": self.before + body["prompt"] + self.after}, tag)
        if self.api == "completions":
            return completion
        known = words(self.vocab_size - FIRST_PROMPT_ID - 1)  # the last id is EOS
        text = " ".join(known[(token - FIRST_PROMPT_ID) % len(known)] for token in body["prompt"])
        fields = {name: value for name, value in body.items() if name != "prompt"}
        return completion._replace(data=Request.encode(fields | _chat(self.api, text, self.num_tools)), route=self.api)


def _compare(args: argparse.Namespace, stretch: float, num_tools: int) -> None:
    model, workload = first_model(args.url, {}), sized(args.workload, stretch)
    ids = call(f"{args.url}/chat/completions/render", _chat("chat", "a", num_tools), {}, args.timeout)["token_ids"]
    place = len(ids) - 1 - ids[::-1].index(FIRST_PROMPT_ID)
    spellings = {api: _Spelling(api, num_tools, args.vocab_size, ids[:place], ids[place + 1 :]) for api in _APIS}
    targets = {api: Target(args.url, model, args.vocab_size, spell=spellings[api]) for api in _APIS}
    for target in targets.values():
        warm_up(target, workload, args.timeout)
    figure = workload.figures[0]
    runs = take_turns(_APIS, args.repeat, lambda api, _: measure(targets[api], workload, args.timeout)[figure.key])
    about = {"stretch": stretch, "tools": num_tools, "tokens_in": len(ids) - 1 + workload.parameters()["tokens_in"]}
    for api, values in runs.items():
        percent = round(100 * figure.speed(values) / figure.speed(runs["completions"]), 1)
        show(args.workload, api=api, **about, **{figure.key: spread(values)}, percent_of_completions=percent)


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("workload", nargs="?", choices=["throughput", "chat", "latency"], default="throughput")
    parser.add_argument("--tools", type=int, nargs="+", default=[0, 2], help="in a request; each number is run (0 2)")
    add_load_flags(parser)
    args = parser.parse_args(arguments)
    for stretch, num_tools in product(args.stretch, args.tools):
        _compare(args, stretch, num_tools)
