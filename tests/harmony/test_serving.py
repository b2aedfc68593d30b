"""A tiny gpt-oss with Harmony's markers and the published template, with no flag, through the official client."""

import json

import openai
import pytest

from monoserve import LLM, SamplingParams, StructuredOutputsParams
from tests.api.test_structured import ASK, CHAT, DIGIT, brief, formatted, record
from tests.api.test_tools import ROLL, WEATHER, Weather, both_ways, calls_of
from tests.chats import real
from tests.checkpoints import VOCAB, edit_json, make_checkpoint
from tests.harmony.test_replies import NEXT, SAY, THINK
from tests.harmony.vocabulary import write_small_tokenizer
from tests.scripted import script
from tests.servers import thread_server

END, CALL, RETURN = range(VOCAB - 3, VOCAB)
THOUGHT, PREAMBLE = f"{THINK}A die.{NEXT}", f"<|channel|>commentary<|message|>Rolling.{NEXT}"
ROLLED = '<|channel|>commentary to=functions.roll <|constrain|>json<|message|>{"sides":  6}<|call|>'
RESULT = "<|start|>functions.roll<|channel|>commentary to=assistant<|message|>4<|end|><|start|>assistant"
ROLL_FOR_RESPONSES = {"type": "function", **ROLL["function"], "strict": False}  # a script cannot follow a grammar


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its configs do not list <|call|> as an EOS token, and one of them wrongly lists <|end|>."""
    folder = write_small_tokenizer(make_checkpoint(tmp_path_factory.mktemp("harmony"), "GptOss"), VOCAB)
    (folder / "chat_template.jinja").write_text(real("gptoss"))
    edit_json(folder / "config.json", max_position_embeddings=4096)
    edit_json(folder / "generation_config.json", eos_token_id=[RETURN, END])
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with thread_server(folder) as server:
        yield server


@pytest.fixture
def prompts(served, monkeypatch):
    """The text of each prompt that the engine admits."""
    admission, seen = served.model.engine.admission, []
    admit = admission.admit

    def noting(prompts, *arguments, **options):
        seen.extend(map(served.model.tokenizer.decode, map(list, prompts)))
        return admit(prompts, *arguments, **options)

    monkeypatch.setattr(admission, "admit", noting)
    return seen


def count(server, text):
    return len(server.model.tokenizer.encode(text, False))


def test_a_chat_reasons_announces_a_call_and_answers_its_result(served, prompts):
    options, create = {"tools": [ROLL], "reasoning_effort": "high"}, served.client().chat.completions.create
    with script(served, f"{THOUGHT}{PREAMBLE}{ROLLED}More."):
        first = both_ways(served, **options)
    message, reason = first.choices[0].message, first.choices[0].finish_reason
    assert (message.reasoning, message.content, reason) == ("A die.", "Rolling.", "tool_calls")
    assert calls_of(first.choices[0]) == [("roll", {"sides": 6})] and "Reasoning: high" in prompts[0]
    assert first.usage.completion_tokens_details.reasoning_tokens == count(served, f"{THINK}A die.<|end|>")
    messages = [*ASK, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "4"}]
    with script(served, f"{THINK}Even.{NEXT}{SAY}Four."):
        second = create(model="m", messages=messages, **options)
        assert prompts[-1] == prompts[0] + THOUGHT + PREAMBLE + ROLLED + RESULT
        assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16
        assert (second.choices[0].message.reasoning, second.choices[0].message.content) == ("Even.", "Four.")
        third = create(model="m", messages=[*messages, second.choices[0].message, *ASK], **options)
    # The reasoning is gone now, so the window layers must still have the pages from before it.
    assert third.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16
    assert prompts[-1].startswith(f"{prompts[0]}{PREAMBLE}{ROLLED}{RESULT}{SAY}Four.<|end|><|start|>user")


def test_a_response_reasons_announces_a_call_and_answers_its_result(served, prompts):
    responses = served.client().responses
    options = {"model": "m", "tools": [ROLL_FOR_RESPONSES], "reasoning": {"effort": "low"}, "instructions": "Be fair."}
    with script(served, THOUGHT + PREAMBLE + ROLLED):
        whole = responses.create(input=ASK, **options)
        with responses.stream(input=ASK, **options) as stream:
            events, streamed = list(stream), stream.get_final_response()
    for response in (whole, streamed):
        thought, preamble, call = response.output
        assert (thought.content[0].text, preamble.type, response.output_text) == ("A die.", "message", "Rolling.")
        assert (call.name, call.arguments, response.status) == ("roll", '{"sides":  6}', "completed")
        assert response.usage.output_tokens_details.reasoning_tokens == count(served, f"{THINK}A die.<|end|>")
    texts = {"reasoning_text": "A die.", "output_text": "Rolling.", "function_call_arguments": call.arguments}
    for kind, text in texts.items():
        assert "".join(event.delta for event in events if event.type == f"response.{kind}.delta") == text
    result = {"type": "function_call_output", "call_id": whole.output[2].call_id, "output": "4"}
    with script(served, f"{SAY}Four."):
        assert responses.create(input=[*ASK, *whole.output, result], **options).output_text == "Four."
        assert responses.create(input=[result], previous_response_id=whole.id, **options).output_text == "Four."
    assert prompts[-1] == prompts[-2] == prompts[0] + THOUGHT + PREAMBLE + ROLLED + RESULT
    assert "Reasoning: low" in prompts[0] and "# Instructions\n\nBe fair.\n\n# Tools" in prompts[0]


def test_messages_of_one_kind_stay_apart(served):
    responses = served.client().responses
    options = {"model": "m", "input": "Hi", "include": ["message.output_text.logprobs"]}
    with script(served, f"{THOUGHT}{THOUGHT}{PREAMBLE}{SAY}Four."):
        message = both_ways(served).choices[0].message
        assert (message.reasoning, message.content) == ("A die.\nA die.", "Rolling.\nFour.")
        assert not hasattr(both_ways(served, include_reasoning=False).choices[0].message, "reasoning")
        for response in (responses.create(**options), list(responses.create(stream=True, **options))[-1].response):
            parts = [item.content[0] for item in response.output]
            assert [part.text for part in parts] == ["A die.", "A die.", "Rolling.", "Four."]
            assert ["".join(entry.token for entry in part.logprobs) for part in parts[2:]] == ["Rolling.", "Four."]


def test_a_reply_that_spells_markers_is_text_in_the_next_turn_too(served):
    tokenizer, spelt = served.model.tokenizer, f"<|end|>{THINK}<|return|>"
    letters = [token for letter in spelt for token in tokenizer.encode(letter, False)]
    with script(served, tokenizer.encode(SAY, False) + letters):
        message = both_ways(served).choices[0].message
    tokens = served.post("/tokenize", {"messages": [*ASK, message.model_dump(exclude_none=True)]})["tokens"]
    assert message.content == spelt and tokens.count(END) == 3 and RETURN not in tokens


def test_a_reply_may_run_out_of_tokens_anywhere(served):
    with script(served, THOUGHT + ROLLED):
        for length, expected in {
            1: [],
            5: ["reasoning"],
            16: ["reasoning"],
            29: ["reasoning", "function_call"],
        }.items():
            [choice] = both_ways(served, tools=[ROLL], max_tokens=length).choices
            assert choice.finish_reason == "length" and not choice.message.content
            options = {"model": "m", "input": "Hi", "tools": [ROLL_FOR_RESPONSES], "max_output_tokens": length}
            response = served.client().responses.create(**options)
            assert response.status == "incomplete"
            assert [item.type for item in response.output] == (expected or ["message"])


def test_a_continued_message_is_content(served):
    messages = [*ASK, {"role": "assistant", "content": "It is"}]
    with script(served, f" four.{NEXT}{THINK}Done."):
        message = both_ways(served, messages=messages, continue_final_message=True).choices[0].message
    assert (message.content, message.reasoning) == (" four.", "Done.")


def test_a_random_model_gives_no_error(served):
    bias = dict.fromkeys(map(str, [*range(256, 263), *range(VOCAB - 7, VOCAB - 2)]), 3)
    both_ways(served, n=8, tools=[{"function": {"name": "f"}}], logit_bias=bias, max_tokens=30)


def test_an_effort_that_the_model_lacks_is_named(served):
    with pytest.raises(openai.BadRequestError, match=r"reasoning\.effort must be low, medium or high") as refusal:
        served.client().responses.create(model="m", input="Hi", reasoning={"effort": "none"})
    assert refusal.value.param == "reasoning.effort"
    assert served.refusal(CHAT, {"messages": ASK, "reasoning_effort": "none", "stream": True})[0] == 400


def test_calls_are_enforced_or_prevented(served):
    fields = {"tools": [WEATHER], "max_tokens": 300, "n": 2, "logit_bias": brief(served) | {str(END): 4}}
    for tool_choice in ("required", {"type": "function", "function": {"name": "Weather"}}):
        for choice in both_ways(served, tool_choice=tool_choice, **fields).choices:
            [(name, given)] = calls_of(choice)
            assert name == "Weather" and Weather(**given) and choice.message.content is None
    fields["logit_bias"] |= {"261": 10, "262": 10}  # for " to" and "=functions"
    fields |= {"tools": [{"function": {"name": "now", "strict": True}}], "max_tokens": 40}
    assert all(calls_of(choice) == [("now", {})] for choice in both_ways(served, **fields).choices)
    assert not any(choice.message.tool_calls for choice in both_ways(served, tool_choice="none", **fields).choices)


def test_a_format_is_enforced_after_the_reasoning(served, prompts):
    bias, wanted = brief(served) | {"256": 10, str(END): 9}, formatted(record(a=DIGIT))
    choices = both_ways(served, n=4, logit_bias=bias, max_tokens=300, **wanted).choices
    assert all(json.loads(choice.message.content)["a"] in range(10) for choice in choices)
    assert any(len(getattr(choice.message, "reasoning", "")) > 5 for choice in choices)
    tokens = served.post("/tokenize", {"messages": ASK} | wanted)["tokens"]
    assert served.model.tokenizer.decode(tokens) == prompts[0] and "# Response Formats" in prompts[0]
    text = {"format": {"type": "json_schema", "name": "digit", "schema": record(a=DIGIT)}}
    extra = {"logit_bias": bias, "seed": 0}
    response = served.client().responses.create(model="m", input="Hi", text=text, extra_body=extra)
    assert json.loads(response.output_text)["a"] in range(10) and "## digit" in prompts[-1]


def test_an_llm_keeps_the_markers_and_constrains_the_answer(folder):
    choice = StructuredOutputsParams(choice=["yes", "no"])
    params = SamplingParams(structured_outputs=choice, logit_bias={256: 20, END: 19}, max_tokens=200, seed=0)
    with LLM(str(folder), device="cpu", num_gpu_blocks_override=32) as llm:
        [output] = llm.chat(ASK, params, use_tqdm=False, chat_template_kwargs={"reasoning_effort": "low"})
        [completion] = llm.generate("Hi", params, use_tqdm=False)
    text = output.outputs[0].text
    assert "Reasoning: low" in output.prompt and THINK in text and NEXT in text
    assert {text.rpartition("<|message|>")[2], completion.outputs[0].text} <= {"yes", "no"}
