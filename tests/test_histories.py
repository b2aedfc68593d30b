"""Any history that OpenAI takes is rendered, with all its text, by the real template of every family."""

import itertools
import json
import random
import re

import jinja2
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from monoserve.core.errors import Abandoned, InvalidRequest
from monoserve.core.memory_budget import Claim, MemoryBudget
from monoserve.text import template_sandbox
from monoserve.text.encoder import PromptLimits
from monoserve.text.history import calls_as_text
from tests.chats import TEMPLATES, Chats, calls, real, result, says, tool
from tests.checkpoints import write_tokenizer

ASK = says("user", "Carry on.")
SAVE = tool(description="Saves", parameters={"type": "object", "properties": {"text": {"type": "string"}}})
WORD = re.compile(r"w\d+w")
MENTIONS = [
    "{} the `</think>` tag ends it {}",
    "{} the </think> tag {}",
    "{}\n```\n</think>\n```\n{}",
    "{} <think>a</think> {}",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("bytes"), 300)
    return folder


def random_chat(rng):
    """Its messages and tools. Each text that must be shown is a different WORD."""
    words = (f"w{number}w" for number in itertools.count())

    def content():
        parts = [{"type": "text", "text": next(words)} for _ in range(2)]
        return rng.choice([next(words), f" {next(words)}\n", next(words), parts, ""])

    def answer():
        mention = rng.choice(MENTIONS).format(next(words), next(words))
        return rng.choice([content(), content(), mention, f"<think>\nHm.\n</think>\n\n{mention}"])

    def arguments():
        word = next(words)
        whole = [json.dumps({"text": word}), json.dumps({word: [1, {"b": None}], "c": "</think>"})]
        return rng.choice([*whole, *whole, f'{{"text": "{word}', f'["{word}"]', f'"{word}"', "null", "7", "{}", ""])

    messages = [says(rng.choice(["system", "developer"]), content()) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
    kinds = ["user", "assistant", "calls", "system", "developer", "refusal", "thought"]
    for kind in rng.choices(kinds, [8, 4, 6, 1, 1, 1, 1], k=rng.randint(not messages, 7)):
        if kind == "calls":
            forms = rng.choices(["call_{}_of_openai", "c{}", "{:09}"], k=rng.choice([1, 1, 2, 3]))
            ids = [form.format(len(messages) * 10 + number) for number, form in enumerate(forms)]
            messages.append(calls(*(arguments() for _ in ids), content=rng.choice([None, answer()]), ids=ids))
            messages += [says("tool", content(), tool_call_id=id) for id in rng.sample(ids, len(ids))]
        elif kind == "refusal":
            as_part = says("assistant", [{"type": "refusal", "refusal": next(words)}])
            messages.append(rng.choice([as_part, says("assistant", None, refusal=next(words))]))
        elif kind == "thought":
            messages.append(says("assistant", rng.choice([None, answer()]), reasoning="Hm."))
        else:
            messages.append(says(kind, answer() if kind == "assistant" else content()))
    return messages, rng.choice([[], [tool(next(words))], [SAVE, tool(next(words), description=next(words))]])


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_history_is_rendered_whole(folder, name):
    chats, rng = Chats(folder, real(name)), random.Random(name)
    for _ in range(120):
        messages, tools = random_chat(rng)
        shown = WORD.findall(chats.text(messages, tools=tools))
        assert set(shown) == set(WORD.findall(json.dumps([messages, tools]))), (messages, tools)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_mentioned_end_of_thought_is_rendered_as_it_was_written(folder, name):
    chats = Chats(folder, real(name))
    for mention in MENTIONS:
        assert mention in chats.text([ASK, says("assistant", mention), ASK])
    assert "a\n</think>\nb" in chats.text([ASK, says("assistant", "a\n</think>\nb", reasoning="Hm."), ASK])


@pytest.mark.parametrize(
    ("name", "content", "shown"),
    [
        ("qwen3", "<think>\nHm, `</think>`.\n</think>\n\nYes.", "Yes."),
        ("qwen3", "<think>\n```\nHm.\n</think>\n\nYes.", "Yes."),
        ("qwen3", "<think>Hm, `a`</think>Yes, `</think>`.", "Yes, `</think>`."),
        ("qwen3", "Hm.\n</think>\n\nYes.", "Hm.\n</think>\n\nYes."),
        ("qwen3_thinking_2507", "Hm.\n</think>\n\nYes, `</think>`.", "Yes, `</think>`."),
        ("deepseek_r1_distill", "Hm.</think>Yes.", "Yes."),
    ],
)
def test_only_a_leading_thought_is_left_to_the_template(folder, name, content, shown):
    chats = Chats(folder, real(name))
    expected = chats.text([ASK, says("assistant", "@"), ASK]).replace("@", shown)
    assert chats.text([ASK, says("assistant", content), ASK]) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_propertys_schema_may_be_a_boolean(folder, name):
    chats = Chats(folder, real(name))
    text = chats.text([ASK], tools=[tool(parameters={"type": "object", "properties": {"w1w": True, "w2w": False}})])
    assert set(WORD.findall(text)) == {"w1w", "w2w"}
    assert name.startswith(("qwen3_coder", "gemma4")) or '"w1w": true' in text


def test_every_family_has_its_templates():
    assert len(TEMPLATES) >= 43


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_history_that_the_template_shows_whole_is_left_as_it_is(folder, name):
    chats, rng, num_whole = Chats(folder, real(name)), random.Random(name), 0
    for _ in range(40):
        messages = []
        for role in rng.choices(["user", "assistant", "system", "calls"], [5, 3, 1, 2], k=rng.randint(1, 4)):
            word, id = f"w{len(messages)}w", f"{len(messages):09}"
            if role != "calls":
                messages.append(says(role, word))
            elif chats.template.shows_tools:
                beside = "" if name.startswith("gemma4") else rng.choice(["", f"w1{len(messages)}w"])  # see below
                asked = calls({"text": word}, content=beside, ids=[id])
                messages += [asked, says("tool", f"w2{len(messages)}w", tool_call_id=id)]
        try:
            [expected], _ = render_jinja_template(
                [messages or [ASK]],
                chat_template=real(name),
                add_generation_prompt=True,
                bos_token="",
                eos_token="<|end|>",
            )
        except (jinja2.TemplateError, TypeError):
            continue
        if set(WORD.findall(expected)) == set(WORD.findall(json.dumps(messages))):
            assert chats.text(messages or [ASK]) == expected
            num_whole += 1
    assert num_whole > 5


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [('{"text": "Dear neigh', '{"text": "Dear neigh'), ("[1, 2]", "[1, 2]"), ("null", None)],
)
def test_a_cut_call_is_taken_back(folder, arguments, shown):
    text = Chats(folder, real("qwen3_coder")).text([ASK, calls(arguments), result("noted")], tools=[SAVE])
    parameter = f"<parameter=arguments>\n{shown}\n</parameter>\n" if shown else ""
    assert f"<tool_call>\n<function=save>\n{parameter}</function>\n</tool_call>" in text


def test_llama_gets_one_call_a_turn_and_each_result_after_its_call(folder):
    messages = [ASK, calls('{"text": "x"}', '{"text": "y"}', content="Saving."), result("Y", 1), result("X", 0)]
    text = Chats(folder, real("llama3_1")).text(messages, tools=[SAVE])
    assert re.findall(r"(\w+)<\|end_header_id\|>\n\n(.*)<\|eot_id\|>", text) == [
        ("assistant", "Saving."),
        ("assistant", '{"name": "save", "parameters": {"text": "x"}}'),
        ("ipython", '"X"'),
        ("assistant", '{"name": "save", "parameters": {"text": "y"}}'),
        ("ipython", '"Y"'),
    ]


def test_gemma_gets_the_text_beside_a_call_before_the_call_and_can_answer_the_result(folder):
    asked = calls('{"text": "x", "n": [1, null]}', content="Saving.") | {"reasoning": "Hm."}
    text = Chats(folder, real("gemma4_v10")).text([ASK, asked, result("X")], tools=[SAVE], reasoning_effort="low")
    assert text.partition("<|turn>model\n")[2] == (
        '<|channel>thought\nHm.\n<channel|>Saving.<|tool_call>call:save{n:[1,null],text:<|"|>x<|"|>}<tool_call|>'
        '<|tool_response>response:save{value:<|"|>X<|"|>}<tool_response|><|channel>thought\n'
    )
    assert Chats(folder, real("gemma4")).text([ASK, asked, result("X")]).endswith("<tool_response|>")


@pytest.mark.parametrize("thought", ["", "<|channel>thought\nHm.<channel|>"])
@pytest.mark.parametrize("said", ["Use `<|channel>` and `<channel|>`.", "a <channel|> b <|channel> c"])
def test_only_a_leading_channel_is_left_to_gemmas_template(folder, thought, said):
    text = Chats(folder, real("gemma4_v10")).text([ASK, says("assistant", thought + said), ASK])
    assert f"<|turn>model\n{said}<turn|>" in text


def test_qwen3_5_gets_one_system_message_and_later_ones_from_the_user(folder):
    messages = [says("system", "Be brief."), says("developer", "In Dutch."), ASK, says("developer", "Hurry.")]
    text = Chats(folder, real("qwen3_5_think")).text(messages)
    assert re.findall(r"(?s)<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", text) == [
        ("system", "Be brief.\n\nIn Dutch."),
        ("user", "Carry on."),
        ("user", "Hurry."),
    ]


def test_an_effort_that_the_template_lacks_becomes_its_next_one(folder):
    chats = Chats(folder, real("qwen3_8"))
    for asked, given in {"minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}.items():
        expected = chats.text([ASK], chat_template_kwargs={"reasoning_effort": given})
        assert chats.text([ASK], reasoning_effort=asked) == expected
    with pytest.raises(InvalidRequest, match="reasoning effort utmost"):
        chats.text([ASK], reasoning_effort="utmost")
    assert Chats(folder, "{{ reasoning_effort }}").text([ASK], reasoning_effort="high") == "high"


def test_mistral_keeps_its_own_form_for_calls_and_its_ids_from_turn_to_turn(folder):
    chats = Chats(folder, real("mistral_nemo"))
    messages = [says("system", "Be brief."), ASK, calls("{}", "{}", content="Saving."), result("Y", 1), result("X", 0)]
    text = chats.text(messages, tools=[SAVE])
    first, second, *answered = re.findall(r'id": "([A-Za-z0-9]{9})"', text)
    assert first != second and answered == [second, first]
    assert "[INST]Be brief.\n\nCarry on.[/INST]Saving.<|end|>[TOOL_CALLS][" in text
    assert chats.text([*messages, calls("{}", ids=["z"]), says("tool", "Z")], tools=[SAVE]).startswith(text)


@pytest.mark.parametrize(
    "name", ["mistral_7b_v0_3", "mistral_nemo", "llama3_1", "qwen3_coder", "qwen3_8", "gemma4_v10"]
)
def test_repairs_suffice_to_keep_calls_in_the_familys_own_form(folder, name):
    chats, rng = Chats(folder, real(name)), random.Random(1)
    for _ in range(120):
        messages, tools = random_chat(rng)
        assert '<tool_call>\n{"name"' not in chats.text(messages, tools=tools), messages


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma3", "<start_of_turn>user\nBe brief.\n\nIn Dutch.\n\nCarry on.<end_of_turn>\n<start_of_turn>model\n"),
        ("mistral", " [INST] Be brief.\n\nIn Dutch.\n\nCarry on. [/INST]"),
        ("mistral_v3", "[INST] Be brief.\n\nIn Dutch.\n\nCarry on. [/INST]"),
        ("deepseek_r1_distill", "Be brief.\n\nIn Dutch.<\uff5cUser\uff5c>Carry on.<\uff5cAssistant\uff5c><think>\n"),
    ],
)
def test_system_and_developer_are_joined_where_only_one_is_shown(folder, name, expected):
    assert (
        Chats(folder, real(name)).text([says("system", "Be brief."), says("developer", "In Dutch."), ASK]) == expected
    )


def test_a_repaired_history_can_be_continued(folder):
    messages = [ASK, ASK, says("assistant", "Well,"), says("assistant", "so")]
    text = Chats(folder, real("gemma3")).text(messages, continue_final_message=True)
    assert text == "<start_of_turn>user\nCarry on.\n\nCarry on.<end_of_turn>\n<start_of_turn>model\nWell,\n\nso"


def test_a_template_that_shows_only_the_last_message_is_left_to_it(folder):
    messages = [says("user", "a" * 100_000), says("assistant", "b"), says("user", "c"), says("user", "d")]
    assert Chats(folder, "{{ messages[-1].content }}").text(messages, limits=PromptLimits(2)) == "d"


@pytest.mark.parametrize("thinking", ["Hm.", [{"type": "text", "text": "Hm."}]])
def test_thinking_and_refusal_parts(folder, thinking):
    chats = Chats(folder, "{% for m in messages %}[{{ m.reasoning_content }}|{{ m.content }}]{% endfor %}")
    parts = [{"type": "thinking", "thinking": thinking}, {"type": "refusal", "refusal": "No."}]
    for twice in ({}, {"reasoning": "Hm.", "refusal": "No."}):
        assert chats.text([says("assistant", parts, **twice)]) == "[Hm.|No.]"
    with pytest.raises(InvalidRequest, match="'thinking' is not text"):
        chats.text([says("user", parts)])


@pytest.mark.parametrize(
    ("message", "words"),
    [
        *(
            ({"role": role, "text": "Name a river"}, "needs `content`")
            for role in ("user", "system", "developer", "tool")
        ),
        (says("user", []), "needs `content`"),
        (calls("{}", content="a") | {"role": "user"}, "has `tool_calls`"),
    ],
)
def test_a_message_that_does_not_fit_its_role_is_refused(folder, message, words):
    with pytest.raises(InvalidRequest, match=rf"messages\[1\].*{words}"):
        Chats(folder, real("qwen2")).text([ASK, message])


@pytest.mark.parametrize("name", ["eos_token", "pad_token", "messages", "tools", "add_generation_prompt"])
def test_a_request_cannot_set_the_servers_variables(folder, name):
    with pytest.raises(InvalidRequest, match=f"cannot set `{name}`"):
        Chats(folder, real("mistral")).text([ASK], chat_template_kwargs={name: "a"})


REPEATS = "{% for m in messages %}{{ m.content }}{{ filler }}{% endfor %}"
GATHERS = "{% set ns = namespace(a='') %}{% for m in messages %}{% set ns.a = ns.a + filler %}{% endfor %}"
DEEP = json.loads("[" * 100 + "0," * 2000 + "0" + "]" * 100)


@pytest.mark.parametrize(
    ("source", "filler"),
    [(REPEATS, "a" * 20_000), (GATHERS, "a" * 20_000), ("{{ filler | tojson(indent=4) | length }}", DEEP)],
    ids=["written", "gathered", "indented"],
)
def test_rendered_text_has_a_limit(folder, monkeypatch, source, filler):
    monkeypatch.setattr(template_sandbox, "MAX_CHARACTERS", 100_000)
    with pytest.raises(InvalidRequest, match="more than 100,000 characters"):
        Chats(folder, source).tokens([says("user", "")] * 1000, chat_template_kwargs={"filler": filler})


def test_rendering_stops_at_the_budget(folder):
    limits, variables = PromptLimits(claim=Claim(MemoryBudget(2**23))), {"filler": "a" * 20_000}
    source = REPEATS + "{{ raise_exception('the end was reached') if filler }}"
    with pytest.raises(InvalidRequest, match="memory budget"):
        Chats(folder, source).tokens([says("user", "")] * 1000, limits, chat_template_kwargs=variables)


def test_a_template_that_copies_its_list_for_each_message_is_stopped(folder, monkeypatch):
    chats = Chats(
        folder, "{% set ns = namespace(a=[]) %}{% for m in messages %}{% set ns.a = ns.a + [m] %}{% endfor %}"
    )
    monkeypatch.setattr(template_sandbox, "MAX_STEPS", 20_000)
    assert chats.tokens([ASK] * 1000) == []
    with pytest.raises(InvalidRequest, match="more than 20,000 steps"):
        chats.tokens([ASK] * 4000)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10"])
def test_gemmas_template_takes_linear_time(folder, monkeypatch, name):
    chats = Chats(folder, real(name))
    monkeypatch.setattr(template_sandbox, "MAX_STEPS", 40_000)
    assert chats.text([ASK, *[calls("{}"), result("a")] * 300]).count("response:save") == 300


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{% if not ns.done %}{{ i }}{% set ns.done = i == 1 %}{% endif %}", "01"),
        ("{% if ns.done %}{% else %}{{ i }}{% set ns.done = i == 1 %}{% endif %}", "01"),
        ("{% if not ns.done %}{{ i }}{% set ns.done = true %}{% endif %}-", "0----"),
        ("{% if not ns.done %}{% set ns.done = true %}{% else %}{{ i }}{% endif %}", "123"),
        ("{% if not loop.first %}{{ i }}{% endif %}", "123"),
        ("{% if not ns.done == i %}{{ i }}{% endif %}", "123"),
    ],
)
def test_a_loop_is_left_early_only_if_the_rest_would_do_nothing(folder, body, expected):
    source = "{% set ns = namespace(done=false) %}{% for i in range(4) %}" + body + "{% endfor %}"
    assert Chats(folder, source).text([ASK]) == expected


def test_rendering_stops_when_the_client_leaves(folder):
    claim, seen = Claim(), []

    def look():
        seen.append(1)
        claim.is_abandoned = len(seen) >= 3

    chats = Chats(folder, "{% for m in messages %}{% set _ = look() if look and m.role %}{% endfor %}")
    with pytest.raises(Abandoned):
        chats.tokens([ASK] * 1000, PromptLimits(claim=claim), chat_template_kwargs={"look": look})
    assert len(seen) == 3


@pytest.mark.parametrize("messages", [[result("")] * 2000, [says("user", "1" * 2**20)]], ids=["many", "long"])
def test_a_chat_that_cannot_fit_is_refused_before_it_is_rendered(folder, messages):
    chats = Chats(folder, real("mistral_v2"))
    chats.template.render = None
    with pytest.raises(InvalidRequest, match="maximum context length is 1024 tokens"):
        chats.tokens(messages, PromptLimits(1024))


def test_a_run_of_results_is_joined_in_linear_time(folder):
    """Adding each to the text so far would copy terabytes, and never end."""
    messages = [{"role": "tool", "content": "a" * 100}] * 300_000
    [joined] = calls_as_text(messages, False)
    assert joined["content"].count("<tool_response>") == len(messages)
