"""The requests of every case, and what came of them.

A *subject* has all the case's features. It is the second turn of a conversation, whose *opening* is sent first if a
feature needs that, so that it can reuse blocks which decoding filled. It shares its steps with a *companion* that came
just before it, samples by a seed, and asks for no feature.
"""

import re
from dataclasses import dataclass, field

from tests.checkpoints import random_tokens
from tests.combinations.witness import WATCHED
from tests.connectors.states import UNSAVED
from tests.operate.traffic import cached_in, in_background
from tests.pair.router import PATH, ask, send_prefill_request
from tests.servers import Server, wait_until
from tests.speculation.steps import LETTERS

BLOCK = 16
# Three letters are all but the only tokens, so that any drafter is sometimes right. The penalty keeps them level, so
# that there are many close calls, and a slight error in the KV changes the text.
BIAS, PENALTY = 9.0, 0.375
_USUAL = UNSAVED | {"logit_bias": dict.fromkeys(map(str, LETTERS), BIAS), "frequency_penalty": PENALTY}
OPENING_TOKENS, SUBJECT_TOKENS = 16, 32
COMPANION = ask(random_tokens(4, 3), 36, **UNSAVED, temperature=1, seed=5)

# The HTTP series are left out: each begins with its route's first request, so it may have no count from before.
_COUNT = re.compile(
    r'^(?!http_)(?:vllm:)?(witness|\w+_total|\w+_sum)\{.*?(?:(?:source|fact)="(\w+)")?\} (\S+)$', re.MULTILINE
)


@dataclass(frozen=True)
class Script:
    """The lengths of a story. The subject can reuse three blocks of the opening, and the companion grows to three."""

    first_tokens: int = 36
    added_tokens: int = 14
    tight_blocks: int = 7  # a pool of this size holds the subject, but not the companion too
    all_blocks: int = 10

    def opening(self, **fields):
        return ask(random_tokens(self.first_tokens, 1), OPENING_TOKENS, **_USUAL | fields)

    def subject(self, opening_output, **fields):
        prompt = [*self.opening()["prompt"], *opening_output, *random_tokens(self.added_tokens, 2)]
        return ask(prompt, SUBJECT_TOKENS, **_USUAL | {"priority": WATCHED} | fields)


@dataclass
class Turn:
    body: dict
    reply: dict
    growth: dict  # of the server's metrics

    @property
    def hits(self):
        return self.growth["prompt_tokens_by_source_total local_cache_hit"]

    @property
    def recalled(self):
        return cached_in(self.reply) - self.hits

    @property
    def fetched(self):
        return self.growth["prompt_tokens_by_source_total external_kv_transfer"] - self.recalled


@dataclass
class Story:
    """One run of the story. Each run has a cache salt of its own."""

    features: frozenset
    server: Server
    producer: Server | None
    number: int  # of those that the servers have heard before
    opening: Turn | None = None
    subject: Turn | None = None
    companion: dict | None = None
    producer_growth: dict = field(default_factory=dict)

    def tell(self, opening_body, subject_body):
        server, salted = self.server, {"cache_salt": str(self.number)}
        features = sorted(self.features)
        if any(feature.needs_opening for feature in features):
            for feature in features:
                feature.before(self)
            self.opening = self._open(opening_body | salted)
        for feature in features:
            feature.between(self)

        grown, producer_grown = _measure(server), _measure(self.producer)
        server.post("/pause?clear_cache=false")
        companion, reply = self._queue(COMPANION, 1), self._queue(subject_body | salted, 2)
        server.post("/resume")
        for feature in features:
            feature.during(self, reply)
        self.companion = companion.result()
        self.subject, self.producer_growth = Turn(subject_body, reply.result(), grown()), producer_grown()

    def send_aside(self, prompt, **fields):
        """Sends a request only for its KV, which is the base model's unless the fields name an adapter."""
        self.server.post(PATH, ask(prompt, 1, cache_salt=str(self.number), **UNSAVED, **fields))

    def seen(self, fact):
        return self.subject.growth[f"witness {fact}"]

    def _open(self, body):
        grown, sent = _measure(self.server), body
        if self.producer:  # as a router does. The subject goes the other way, by --prefill-peer
            handover = send_prefill_request(self.producer, body)["kv_transfer_params"]
            sent = body | {"kv_transfer_params": body["kv_transfer_params"] | handover}
        return Turn(body, self.server.post(PATH, sent), grown())

    def _queue(self, body, place):
        reply = in_background(self.server.post, PATH, body)
        wait_until(lambda: reply.done() or self.server.post("/get_load", None)["load"] == place)
        return reply


def counts_of(server):
    """Returns the metrics that serve as evidence. Parsing them all would take a quarter of a case's time."""
    with server.open("/metrics") as response:
        found = _COUNT.findall(response.read().decode())
    return {f"{name} {label}".strip(): float(value) for name, label, value in found}


def _measure(server):
    """Returns a function that gives the growth of its counts since now."""
    if not server:
        return dict
    before = counts_of(server)
    return lambda: {name: value - before[name] for name, value in counts_of(server).items()}
