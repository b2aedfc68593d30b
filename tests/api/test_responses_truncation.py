"""`truncation: auto`, in a context of 1,024 tokens, each of which is a byte."""

import re
from itertools import pairwise

import openai
import pytest

from monoserve.api import truncation
from tests.api import test_responses
from tests.api.test_responses import PATH, create
from tests.scripted import script

shared_server, responses, prompts = test_responses.shared_server, test_responses.responses, test_responses.prompts

CONTEXT = 1024
AUTO = {"truncation": "auto", "instructions": "Obey.", "max_output_tokens": 1}


def says(role, text):
    return {"role": role, "content": text}


def chat(count):
    """Ends with the user's message of that number."""
    pairs = ((says("user", f"u{n} asks this"), says("assistant", f"a{n} answers")) for n in range(count + 1))
    return [message for pair in pairs for message in pair][:-1]


def call(number):
    return {"type": "function_call", "call_id": f"c{number}", "name": "f", "arguments": "{}"}


def result(number, text="found"):
    return {"type": "function_call_output", "call_id": f"c{number}", "output": text}


def work(count):
    return [item for number in range(count) for item in (call(number), result(number))]


@pytest.fixture
def kept(server, prompts):
    """Returns the prompt that is left of some items."""

    def prompt_of(items, **fields):
        count = server.post(f"{PATH}/input_tokens", {"input": items} | AUTO | fields)["input_tokens"]
        assert count == len(prompts[-1]) < CONTEXT
        return prompts[-1]

    return prompt_of


def test_without_it_an_overflow_has_the_code_that_clients_look_for(responses):
    for is_stream in (False, True):
        with pytest.raises(openai.BadRequestError) as refusal:
            create(responses, chat(40), stream=is_stream)
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")


def test_a_chat_that_fits_is_whole_and_rendered_once(kept, prompts):
    assert kept(chat(10)) == kept(chat(10), truncation="disabled")
    assert len(prompts) == 2


def test_it_keeps_the_instructions_and_the_latest_turns(server, responses, prompts):
    items = [says("developer", "Be kind."), *chat(60)]
    response = create(responses, items, **AUTO)
    first = int(re.match(r"\[system]Obey.\n\nBe kind.\[user]u(\d+) ", prompt := prompts[-1])[1])
    assert prompt.endswith("".join(f"[{m['role']}]{m['content']}" for m in chat(60)[2 * first :]) + "[assistant]")
    assert CONTEXT / 2 < response.usage.input_tokens == len(prompt) < CONTEXT
    assert response.truncation == "auto"
    assert server.post(f"{PATH}/input_tokens", {"input": items} | AUTO)["input_tokens"] == len(prompt)


@pytest.mark.parametrize(("asked", "room"), [(None, CONTEXT // 8), (300, 300), (CONTEXT, CONTEXT // 2)])
def test_it_leaves_room_for_the_reply(kept, asked, room):
    longest = max(len(kept(chat(count), max_output_tokens=asked)) for count in range(40, 50))
    assert room <= CONTEXT - longest < room + 50  # a turn has 43 tokens


@pytest.mark.parametrize("items", [chat(60), [says("user", "Task"), *work(60)]], ids=["chat", "one long turn"])
def test_the_cut_seldom_moves_as_a_conversation_grows(kept, items):
    texts = [kept(items[:end]) for end in range(41, 122, 2)]
    moves = [len(earlier) - len(later) for earlier, later in pairwise(texts) if not later.startswith(earlier)]
    assert 2 <= len(moves) < len(texts) / 2
    assert min(moves) > CONTEXT // 16  # of an eighth that is dropped, the new messages take some back


def test_a_truncated_prompt_comes_from_the_cache(responses, kept):
    count = next(n for n in range(50, 60) if kept(chat(n + 1)).startswith(kept(chat(n))))
    first, second = (create(responses, chat(n), **AUTO).usage for n in (count, count + 1))
    assert second.input_tokens_details.cached_tokens > first.input_tokens - 16


def test_a_long_turn_keeps_its_task_and_its_latest_work_also_after_it_ends(kept):
    items = [*chat(3), says("assistant", "So."), says("user", "Task"), *work(60)]
    during = kept(items)
    assert during.startswith("[system]Obey.[user]Task[assistant]<tool_call>")
    assert ("c0 " in during, "c59 " in during) == (False, True)
    after = kept([*items, says("assistant", "Done."), says("user", "Next")])
    assert after.startswith("[system]Obey.[user]Task[assistant]<tool_call>")
    assert after.endswith("[tool c59]found[assistant]Done.[user]Next[assistant]")


def test_a_huge_old_message_does_not_take_the_later_turns_with_it(kept):
    prompt = kept([says("user", "x" * 2000), *work(2), *chat(3)])
    assert prompt.startswith("[system]Obey.[user]u0 ")


@pytest.mark.parametrize("between", [says("user", "Hurry"), says("assistant", "Waiting")], ids=["user", "assistant"])
def test_no_result_loses_its_call(kept, between):
    items = [says("user", "Task")]
    for number in range(0, 60, 2):
        items += [call(number), call(number + 1), result(number, "x" * (7 * number % 90)), between, result(number + 1)]
        prompt = kept(items)
        assert re.findall(r"<tool_call>(c\d+)", prompt) == re.findall(r"\[tool (c\d+)", prompt) != []
    assert "c0 " not in prompt


@pytest.mark.parametrize(
    "items",
    [
        [*chat(3)[:-1], says("user", "x" * CONTEXT)],
        [says("user", "Task"), *work(3), call(3), result(3, "x" * CONTEXT)],
        [says("developer", "x" * CONTEXT), *chat(3)],
        [says("developer", "x" * CONTEXT)],
    ],
    ids=["message", "result", "instructions", "only instructions"],
)
def test_what_must_stay_is_never_cut_short(server, items):
    status, reply = server.call(PATH, {"input": items} | AUTO)
    assert (status, reply["error"]["code"], reply["error"]["param"]) == (400, "context_length_exceeded", "input")


def test_a_last_message_may_take_the_room_of_the_reply(kept):
    prompt = kept([*chat(3)[:-1], says("user", "x" * 950)], max_output_tokens=400)
    assert prompt == f"[system]Obey.[user]{'x' * 950}[assistant]"


def test_the_store_keeps_what_the_prompt_dropped(server, responses):
    with script(server, "Y"):
        first = create(responses, chat(60), **AUTO)
    whole = responses.input_tokens.count(model="m", input=chat(60)).input_tokens
    assert responses.input_tokens.count(model="m", previous_response_id=first.id).input_tokens > whole > 2 * CONTEXT


def test_the_search_reads_each_message_a_few_times_however_long_the_chat(kept, monkeypatch):
    counts, chat_prompt = [], truncation.chat_prompt

    def counting(model, chat, *rest):
        counts.append(len(chat.messages))
        return chat_prompt(model, chat, *rest)

    monkeypatch.setattr(truncation, "chat_prompt", counting)
    for turns in (200, 5000):
        counts.clear()
        kept(items := chat(turns))
        assert len(items) < sum(counts) < 3 * len(items)
