"""Features together give the plain run's answer, each is seen to act, and no page is held afterwards."""

import json
from contextlib import ExitStack, contextmanager

import pytest

from tests.combinations import features as f
from tests.combinations import page
from tests.combinations.shelf import Shelf
from tests.combinations.story import Story
from tests.combinations.table import ALL_AT_ONCE, COVERING, PAIRS, limits_of
from tests.operate.traffic import tokens_of
from tests.pair.router import wait_for_metric, wait_until_quiet
from tests.servers import command_server, thread_server


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    return Shelf(tmp_path_factory.mktemp("shelf"))


def name_of(case):
    return "+".join(feature.name for feature in sorted(case))


@contextmanager
def serving(case, shelf, device):
    """Gives the server and its producer, if it has one."""
    folder, (shared, own) = shelf.checkpoint(f.model_of(case)), f.settings_for(case, shelf)

    def start(**settings):
        settings = shared | {"device": device} | settings
        if device == "cpu" or f.PREFILL_DECODE not in case:
            return stack.enter_context(thread_server(folder, **settings))
        (config := shelf.folder / "config.yaml").write_text(json.dumps(settings))
        return stack.enter_context(command_server(folder, "--config", config))

    with ExitStack() as stack:
        producer = start(kv_role="producer", num_gpu_blocks_override=32) if f.PREFILL_DECODE in case else None
        yield start(**own | ({"prefill_peer": [producer.url]} if producer else {})), producer


def said(reply):
    [choice] = reply["choices"]
    return choice["token_ids"], choice["text"], choice["finish_reason"]


def tell(story, shelf, opening_fields, subject_fields):
    """Checks every answer, and returns the features that were not seen to act."""
    plain, oracle, script = shelf.plain(story.features), shelf.oracle(story.features), f.script_for(story.features)
    opening = script.opening(**opening_fields | {"priority": 0})
    story.tell(opening, script.subject(tokens_of(plain.opening), **subject_fields))
    for turn, wanted in [(story.opening, plain.opening), (story.subject, plain.subject)]:
        if turn:
            assert said(turn.reply) == said(wanted)
            oracle.assert_logprobs(turn.body, turn.reply)
            oracle.assert_states(turn.body, turn.reply, shelf.layers)
    assert said(story.companion) == said(plain.companion)
    return {feature for feature in story.features if not feature.acted(story, shelf)}


def check(case, shelf, device):
    fields, limits = f.fields_for(case), limits_of(case)
    with serving(case, shelf, device) as (server, producer):
        idle = tell(Story(case, server, producer, 0), shelf, fields, fields)
        assert idle == case & {feature for limit in limits for feature in limit.idle}
        if limits:  # again, for a subject that asks for less. Its opening does so only if that is to be fetched
            less = fields | {name: value for limit in limits for name, value in limit.instead.items()}
            idle = tell(Story(case, server, producer, 1), shelf, less if producer else fields, less)
            assert idle <= {limit.feature for limit in limits}
        wait_until_quiet(*filter(None, [server, producer]))
        if f.HIDDEN_STATES in case:
            wait_for_metric(server, "hidden_states_pool_usage_perc", 0)


@pytest.mark.parametrize("case", PAIRS, ids=name_of)
def test_a_pair(case, shelf):
    check(case, shelf, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("case", COVERING, ids=name_of)
def test_several(case, shelf):
    check(case, shelf, "cuda")


@pytest.mark.parametrize("case", ALL_AT_ONCE, ids=name_of)
def test_all_at_once(case, shelf, device):
    check(case, shelf, device)


@pytest.fixture(scope="session")
def gpt_oss_shelf(tmp_path_factory):
    return Shelf(tmp_path_factory.mktemp("gpt-oss"), {"windows": ("GptOss", {}), "dense": ("Llama", {})})


@pytest.mark.parametrize(
    "features",
    [
        (f.NGRAM, f.SLEEP, f.FP8_KV, f.CHUNKING),
        (f.DRAFT_MODEL, f.LORA, f.PREFIX_CACHE, f.PREEMPTION),
        (f.EAGLE3, f.PREFILL_DECODE, f.HOST_TIER),
    ],
    ids=name_of,
)
def test_gpt_oss(features, gpt_oss_shelf):
    check(frozenset([f.WINDOWS, *features]), gpt_oss_shelf, "cpu")


def test_the_page_has_this_table():
    assert page.PATH.read_text() == page.rewritten(), f"run {page.COMMAND}"
