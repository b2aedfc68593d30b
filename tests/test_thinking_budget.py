"""`thinking_token_budget`: where each format's reasoning is ended, and that only the steps around there have masks."""

import numpy as np
import pytest

from monoserve.core.errors import InvalidRequest
from monoserve.core.sampling import SamplingParams
from monoserve.text.replies.harmony import HarmonyFormat
from monoserve.text.replies.reply_format import choose_reply_format
from monoserve.text.replies.thinking_budget import BudgetState, ReasoningFormat, ThinkingBudget
from monoserve.text.tokenizer import Tokenizer
from tests.checkpoints import EOS, VOCAB
from tests.engines import load, run
from tests.harmony.vocabulary import write_small_tokenizer
from tests.speculation.steps import LURE, SMALL, assert_some_accepted_and_some_rejected, drafting, make_drafter
from tests.test_grammars import compiled

ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL, PREAMBLE = "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Harmony's markers and words are tokens, and any other text is spelled in bytes."""
    return Tokenizer(write_small_tokenizer(tmp_path_factory.mktemp("tokenizer"), VOCAB))


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny, reasoning_parser="qwen3", **SMALL)


def assert_forced(tokenizer, parser, count, is_open, marked):
    """`marked` is a reply in which the forced text, and only that, is within braces."""
    is_harmony = parser == "harmony"
    reply_format = HarmonyFormat(tokenizer.special_token) if is_harmony else choose_reply_format("", "auto", parser)
    budget = ThinkingBudget(ReasoningFormat(reply_format, tokenizer, VOCAB), count, is_open, is_raw=False)
    pieces = enumerate(marked.replace("}", "{").split("{"))
    script = [(token, bool(i % 2)) for i, piece in pieces for token in tokenizer.encode(piece, False)]
    state = BudgetState(budget, output := [])
    for token, is_forced in script:
        for each in (state, BudgetState(budget, output)):  # the second reads all the output at once
            masks = np.full((1, 13), 2**32 - 1, np.uint32)
            if each.may_bind(len(output)):
                each.restrict(masks)
            allowed = np.unpackbits(masks.view(np.uint8), bitorder="little")
            assert allowed[token] and (allowed.sum() <= 2) == is_forced, tokenizer.decode(output)
        output.append(token)


@pytest.mark.parametrize(
    ("count", "is_open", "marked"),
    [
        (4, True, "abc{\n</think>}answer"),
        (4, True, "ab\n{</think>}answer"),
        (0, True, "{</think>}answer"),
        (4, False, "\n <think>abc{\n</think>}an answer with <think> in it"),
        (0, False, "<think>{\n</think>}answer"),
        (0, False, "<thin ice> and <think> in the answer"),
        (12, True, "ab</think>a long answer"),
        (16, True, "a `</think>` bc{\n</think>}answer"),
        (16, True, "a `b</think>a long answer"),
        (16, True, "```\n</think>a long answer"),
        (9, True, "```py\nab{\n```\n</think>}answer"),
        (10, True, "~~~\na\n~~~{\n</think>}answer"),
        (300, True, "a" * 299 + "{\n</think>}answer"),
    ],
)
def test_a_think_block(tokenizer, count, is_open, marked):
    assert_forced(tokenizer, "qwen3", count, is_open, marked)


def test_the_label_of_gemmas_channel_is_neither_counted_nor_cut(tokenizer):
    assert_forced(tokenizer, "gemma4", 0, False, "<|channel>thought{\n<channel|>}answer")
    assert_forced(tokenizer, "gemma4", 4, False, "<|channel>thought\nab{\n<channel|>}answer")


@pytest.mark.parametrize(
    ("count", "is_open", "marked"),
    [
        (3, False, f"{ANALYSIS}abc{{{NEXT}<|channel|>final}}<|message|>answer"),
        (3, True, f"abc{{{NEXT}<|channel|>commentary}} to=functions.f<|message|>arguments"),
        (0, False, f"{ANALYSIS}{{{NEXT}<|channel|>final}}<|message|>answer"),
        (3, False, f"{ANALYSIS}ab{NEXT}{PREAMBLE}hello{NEXT}{ANALYSIS}c{{{NEXT}<|channel|>final}}<|message|>answer"),
        (3, False, f"{ANALYSIS}ab{NEXT}{FINAL}answer"),
        (0, False, "<|channel|>analysis to=functions.f<|message|>arguments"),
    ],
)
def test_harmony(tokenizer, count, is_open, marked):
    assert_forced(tokenizer, "harmony", count, is_open, marked)


@pytest.mark.parametrize("method", [None, "draft_model"])
def test_the_engine_forces_the_end_and_nothing_else(tiny, reference, tmp_path, device, method, monkeypatch):
    settings = drafting(make_drafter(method, tiny, tmp_path)) if method else SMALL
    settings = settings | {"device": device, "num_gpu_blocks_override": 12, "engine_loop": "tests.loops:DeepLoop"}
    model = load(tiny, reasoning_parser="qwen3", **settings)
    engine, masked_steps = model.engine, []
    prompt, ending = (model.tokenizer.encode(text, False) for text in ("A question<think>\n", "\n</think>"))
    usual = {"prompt": prompt, "max_tokens": 48, "logprobs": 0}
    counts, lured = (
        [2, 7, 8, 9, 30],
        usual | {"logit_bias": LURE, "frequency_penalty": 0.1, "temperature": 1, "seed": 3},
    )
    outputs, [free] = run(engine, [usual | {"thinking_token_budget": count} for count in counts], [lured])
    for count, output in zip(counts, outputs, strict=True):
        begun = reference.greedy(prompt, count - 1) + ending
        assert output.tokens == begun + reference.greedy(prompt + begun, 48 - len(begun))
        wanted = reference.score(prompt + output.tokens)[-48:].tolist()
        assert [each.logprob for each in output.logprobs] == pytest.approx(wanted, abs=2e-4)
    assert engine.scheduler.table.num_preemptions
    if method:
        assert_some_accepted_and_some_rejected(engine)

    model = load(tiny, reasoning_parser="qwen3", **settings)
    launch = model.engine.executor.launch
    monkeypatch.setattr(
        model.engine.executor, "launch", lambda *args, masked: masked_steps.append(masked) or launch(*args, masked)
    )
    [[cut]] = run(model.engine, [lured | {"thinking_token_budget": 25}])
    assert cut.tokens[: 24 + len(ending)] == free.tokens[:24] + ending
    assert len(ending) <= sum(map(bool, masked_steps)) <= len(ending) + 8


def admit(model, text, thinking=None, **fields):
    params = SamplingParams(**{"thinking_token_budget": 5} | fields)
    [request] = model.engine.admission.admit([model.tokenizer.encode(text, False)], params, thinking=thinking)
    return request


def test_a_budget_that_cannot_bind_is_dropped(model, tiny):
    assert admit(model, "<think>").thinking_budget
    assert not admit(model, "<think>", max_tokens=5).thinking_budget
    assert not admit(model, "<think>", thinking_token_budget=-1).thinking_budget
    assert not admit(model, "<think>", "closed").thinking_budget
    assert not admit(model, "<think></think>").thinking_budget
    assert not admit(load(tiny, **SMALL), "<think>").thinking_budget


def test_a_raw_prompt_is_judged_by_its_last_turn(model):
    assert admit(model, "</think><|end|><think>Let me").thinking_budget.is_open
    assert not admit(model, "What is <think>?<|end|>").thinking_budget.is_open


def test_a_raw_prompt_that_only_shows_the_markers_leaves_the_budget_in_force(model):
    assert not admit(model, "Reason as in <think>...</think>. Why?\nAssistant:").thinking_budget.is_open
    assert not admit(model, "Why?<think>\n\n</think>\n\n").thinking_budget


def test_a_raw_prompt_opens_harmonys_reasoning_only_on_its_channel(tokenizer):
    reasoning = ReasoningFormat(HarmonyFormat(tokenizer.special_token), tokenizer, VOCAB)
    prompts = [f"Why?{NEXT}{ANALYSIS}Let me", f"Why?{NEXT}{FINAL}An analysis", f"Why?{NEXT}", "An analysis of the"]
    states = [reasoning.state_after(tokenizer.encode(prompt, False)) for prompt in prompts]
    assert states == ["open", "closed", "may", "may"]


def test_a_peer_may_sample_the_first_token_unless_that_is_forced(model):
    assert admit(model, "<think>").first_token_params().thinking_token_budget is None
    assert admit(model, "a", thinking_token_budget=0).first_token_params()
    assert admit(model, "<think>", thinking_token_budget=1).first_token_params() is None


def test_what_could_forbid_the_end_is_refused(model):
    [close] = model.tokenizer.encode(">", False)
    for fields in [{"allowed_token_ids": [EOS]}, {"bad_words": ["->"]}, {"min_tokens": 1, "stop_token_ids": [close]}]:
        with pytest.raises(InvalidRequest, match=f"{next(iter(fields))} can forbid token"):
            admit(model, "<think>", **fields)
    with pytest.raises(InvalidRequest, match="the grammar covers the whole reply"):
        model.engine.admission.constrain([admit(model, "<think>")], compiled(model, regex="a+"))
