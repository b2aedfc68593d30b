"""A script: the requests of one run of a workload, in which order they are sent, and when. It is plain data."""

import random
import string
from functools import cache
from itertools import chain, count, islice, product
from typing import Any, NamedTuple, Self

FIRST_PROMPT_ID = 256  # special tokens often have lower ids
_TEMPLATE_TOKENS = 16  # the most that a chat template adds to a message
_IMAGE_TOKENS = range(4, 20000)  # their number depends on the model
_WARM_UP_IN, _WARM_UP_OUT = 4096, 16  # for one request
_WARM_UP_TOTAL_IN = 32768
_WARM_UP_LATE_LANES, _WARM_UP_STAGGER = 20, 4  # tokens between the ends of two such lanes

Body = dict[str, Any]  # of a request


def greedy(tokens_out: int, **fields: Any) -> Body:
    """Returns a request that ignores EOS, and is greedy unless `fields` say otherwise."""
    return {"max_tokens": tokens_out, "temperature": 0, "ignore_eos": True} | fields


def random_body(vocab_size: int, tokens_in: int, tokens_out: int, rng: random.Random | None = None) -> Body:
    """Returns a greedy completion request. Its prompt is random, so no prefix cache has it."""
    return greedy(tokens_out, prompt=Prompts(vocab_size, rng or random.Random()).ids(tokens_in))


@cache
def words(size: int) -> list[str]:
    """Returns "a" to "z", then "aa" and so on. After a space, each is one token in a checkpoint of ours."""
    spellings = chain.from_iterable(product(string.ascii_lowercase, repeat=letters) for letters in count(1))
    return ["".join(letters) for letters in islice(spellings, size)]


def run_seed(row: str, stretch: float, number: int) -> str:
    """Returns a seed for a run's prompts, which is the same for every server and another for every run."""
    return f"{row} {stretch:g} {number}"


def assistant(reply: str) -> Body:
    """Returns the message that feeds a reply back. The template puts back the space, so the tokens are the reply's."""
    return {"role": "assistant", "content": reply.removeprefix(" ")}


def prompt_tokens(body: Body) -> range:
    """Returns the counts that a server may report for the prompt. Those of a chat are known only within bounds."""
    if "prompt" in body:
        return range(len(body["prompt"]), len(body["prompt"]) + 1)
    least, most = 0, 0
    for message in body["messages"]:
        content = message["content"]
        if message["role"] == "assistant":  # a model can write stray bytes, and each comes back as U+FFFD
            most += len(content.encode())
            continue
        for part in [{"text": content}] if isinstance(content, str) else content:
            if "text" in part:
                least += part["text"].count(" ") + 1
            else:
                least, most = least + _IMAGE_TOKENS.start, most + len(_IMAGE_TOKENS)
    return range(least, least + most + _TEMPLATE_TOKENS * (len(body["messages"]) + 1))


def check_usage(asked_in: range, asked_out: int, tokens_in: int, tokens_out: int) -> None:
    if tokens_in not in asked_in or tokens_out != asked_out:
        asked, hint = str(asked_in[0]), ""
        if len(asked_in) > 1:
            asked, hint = f"{asked} to {asked_in[-1]}", "; chats need the tokenizer of `python -m bench checkpoint`"
        raise RuntimeError(
            f"asked for {asked} tokens in and {asked_out} out, but got {tokens_in} and {tokens_out}{hint}"
        )


class Prompts(NamedTuple):
    """Draws random prompts."""

    vocab_size: int
    rng: random.Random

    def ids(self, tokens: int) -> list[int]:
        return self.rng.choices(range(FIRST_PROMPT_ID, self.vocab_size), k=tokens)

    def text(self, tokens: int) -> str:
        return " ".join(self.rng.choices(words(self.vocab_size - FIRST_PROMPT_ID - 1), k=tokens))  # the last id is EOS


class Lane(NamedTuple):
    """Requests that are sent in order. Each of the lane's streams takes the next one when its last one has ended.

    A lane of bodies with `messages` is one chat. A body then has only the new messages, and the client puts the earlier
    ones and their replies in front, unless the lane `is_whole`.
    """

    bodies: list[Body]
    streams: int = 1
    start_s: float = 0
    tags: tuple[str, ...] = ()  # one for each body, if some of them have a figure of their own
    is_whole: bool = False  # each body has all of its messages


class Script(NamedTuple):
    lanes: list[Lane]  # they run at the same time
    primer: Body | None = None  # is answered before the clock starts, so that the prefix cache has its prompt

    def shortened(self) -> Self:
        """Returns the warm-up: one short request for each stream, all at once.

        Lanes that would start late end one by one, so that the batch has each size. vLLM compiles its top-p kernel when
        a batch first has 8 requests, and again at 16. That must not happen on the clock.
        """
        late = [lane for lane in self.lanes if lane.start_s][:_WARM_UP_LATE_LANES]
        lanes = [(lane, _WARM_UP_OUT) for lane in self.lanes if not lane.start_s]
        lanes += zip(late, count(_WARM_UP_OUT, _WARM_UP_STAGGER))
        tokens_in = min(_WARM_UP_IN, _WARM_UP_TOTAL_IN // sum(lane.streams for lane, _ in lanes))

        def cut(body: Body, tokens_out: int) -> Body:
            prompt = {"prompt": body["prompt"][:tokens_in]} if "prompt" in body else {}
            return body | prompt | {"max_tokens": min(body["max_tokens"], tokens_out)}

        short = [
            Lane([cut(body, out) for body in lane.bodies[: lane.streams]], lane.streams, is_whole=lane.is_whole)
            for lane, out in lanes
        ]
        return self._replace(lanes=short, primer=None)
