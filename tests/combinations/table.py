"""Which features go together. The tests' cases and the page in docs/ both come from here."""

from dataclasses import dataclass
from itertools import combinations

from tests.combinations import features as f
from tests.connectors.states import UNSAVED

_COVERING_SIZE = 5


@dataclass(frozen=True)
class Limit:
    """On a request that uses all of `feature`, the `idle` ones do nothing. With the fields `instead`, they act."""

    feature: f.Feature
    idle: tuple[f.Feature, ...]
    instead: dict
    text: str


_REUSE = (f.PREFIX_CACHE, f.PREFILL_DECODE, f.HOST_TIER)
# Where two of these set one field, the later wins.
LIMITS = [
    Limit(
        f.LOGPROBS,
        _REUSE,
        {"prompt_logprobs": None},
        "A request for its **prompt's** logprobs computes its whole prompt, since KV holds no logits. "
        "Logprobs of the output have no such limit.",
    ),
    Limit(
        f.HIDDEN_STATES,
        f.DRAFTERS,
        {"kv_transfer_params": {}},
        "A request that saves its **output's** hidden states makes no drafts. One that saves only its prompt's does.",
    ),
    Limit(
        f.HIDDEN_STATES,
        _REUSE,
        UNSAVED,
        "A request whose hidden states are saved computes its whole prompt, since KV holds none. "
        "Its blocks serve later requests, and those with `save_hidden_states: false` have no such limit.",
    ),
]


def are_alternatives(one, other):
    return one.family is not None and one.family == other.family


def limits_of(case):
    return [limit for limit in LIMITS if limit.feature in case and not case.isdisjoint(limit.idle)]


PAIRS = [frozenset(pair) for pair in combinations(f.FEATURES, 2) if not are_alternatives(*pair)]


def _cover():
    """Few cases among which every pair occurs. Each grows by the feature that brings the most new pairs."""
    cases, left = [], list(PAIRS)
    while left:
        case = left[0]
        while len(case) < _COVERING_SIZE:
            fitting = [new for new in f.FEATURES if not any(new is old or are_alternatives(new, old) for old in case)]
            case = max((case | {new} for new in fitting), key=lambda grown: sum(pair <= grown for pair in left))
        cases.append(case)
        left = [pair for pair in left if not pair <= case]
    return cases


COVERING = _cover()
ALL_AT_ONCE = [
    frozenset([*(feature for feature in f.FEATURES if not feature.family), loop, drafter, *state])
    for loop, drafter, state in zip(
        [f.SYNC, f.OVERLAP, f.OVERLAP], f.DRAFTERS, [[f.RECURRENT], [], [f.WINDOWS]], strict=True
    )
]
