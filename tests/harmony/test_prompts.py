"""Prompts equal oss-harmony's, token for token."""

import json
import random

import msgspec
import pytest
from openai_harmony import (
    Author,
    Conversation,
    DeveloperContent,
    Message,
    RenderConversationConfig,
    Role,
    SystemContent,
    ToolDescription,
)

from monoserve.api.chat_prompt import chat_prompt
from monoserve.api.neutral import chat_of
from monoserve.api.wire import ChatBody
from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.core.piece_cache import NO_CACHE, PieceCache
from monoserve.text.chat_template import ChatTemplate
from monoserve.text.encoder import UNLIMITED, PromptLimits
from monoserve.text.harmony_prompt import IDENTITY, HarmonyTemplate
from monoserve.text.tokenizer import Tokenizer
from tests.chats import real, says
from tests.harmony.conftest import DATE, text_model
from tests.harmony.samples import NAMES, schema, text, value
from tests.harmony.vocabulary import harmony, write_small_tokenizer
from tests.test_encoder import Meter

NUM_CONVERSATIONS = 1000
ASK = [says("user", "Hi")]


def tokens_of(model, messages, limits=UNLIMITED, cache=NO_CACHE, **fields):
    chat = chat_of(msgspec.convert({"messages": messages} | fields, ChatBody))
    return chat_prompt(model, chat, limits, cache).tokens.tolist()


def text_of(model, messages, **fields):
    """The prompt after the system message."""
    return model.tokenizer.decode(tokens_of(model, messages, **fields)).partition("<|end|>")[2]


def call(name, arguments="{}", **fields):
    return {"function": {"name": name, "arguments": arguments}} | fields


def assistant(channel, content):
    return Message.from_role_and_content(Role.ASSISTANT, content).with_channel(channel)


def developer(content):
    return Message.from_role_and_content(Role.DEVELOPER, content)


class Chat:
    """A random conversation, built side by side as a chat's body and as oss-harmony's messages."""

    def __init__(self, rng):
        self.rng, self.messages, self.fields = rng, [], {}
        self.theirs = [self.system(), *self.developer()]
        for _ in range(rng.randint(1, 4)):
            self.user()
            for _ in range(rng.choice([0, 0, 1, 2])):
                self.calls()
            if rng.random() < 0.7:
                self.assistant(text(rng), "final")
                self.later_instructions()
        if rng.random() < 0.5:
            self.user()

    def system(self):
        content = SystemContent.new().with_conversation_start_date(DATE)
        if effort := self.rng.choice([None, "low", "medium", "high"]):
            self.fields["reasoning_effort"] = effort
            content = SystemContent(conversation_start_date=DATE, reasoning_effort=effort.title())
        if self.rng.random() < 0.1:
            self.fields["chat_template_kwargs"] = {"model_identity": (identity := text(self.rng))}
            content = content.with_model_identity(identity)
        return Message.from_role_and_content(Role.SYSTEM, content)

    def developer(self):
        rng, content, tools = self.rng, DeveloperContent.new(), []
        if rng.random() < 0.6:
            self.messages.append(says(rng.choice(["system", "developer"]), instructions := text(rng, 1)))
            content = content.with_instructions(instructions)
        for name in rng.sample(NAMES, rng.choice([0, 1, 3])):
            description, parameters = rng.choice([None, text(rng), text(rng)]), schema(rng)
            if isinstance(parameters, dict) and rng.random() < 0.8:
                parameters["type"] = "object"
            parameters = parameters if isinstance(parameters, dict) else None
            function = {"name": name, "description": description, "parameters": parameters}
            self.fields.setdefault("tools", []).append({"function": function})
            tools.append(ToolDescription.new(name, description or "", parameters))
        content = content.with_function_tools(tools) if tools else content
        return [developer(content)] if tools or self.messages else []

    def later_instructions(self):
        if self.rng.random() < 0.2:
            self.messages.append(says(self.rng.choice(["system", "developer"]), said := text(self.rng, 1)))
            self.theirs.append(developer(DeveloperContent.new().with_instructions(said)))

    def user(self):
        said, name = text(self.rng), self.rng.choice([None, None, None, text(self.rng, 1)])
        self.messages.append(says("user", said, name=name))
        self.theirs.append(Message.from_author_and_content(Author(role=Role.USER, name=name), said))

    def assistant(self, said, channel):
        thought, key = self.rng.choice(["", text(self.rng)]), self.rng.choice(["reasoning", "reasoning_content"])
        self.messages.append(says("assistant", said, **{key: thought}))
        self.theirs += [assistant(*pair) for pair in (("analysis", thought), (channel, said)) if pair[1]]

    def calls(self):
        rng, results = self.rng, []
        self.assistant(rng.choice(["", text(rng)]), "commentary")
        calls, has_ids = self.messages[-1].setdefault("tool_calls", []), rng.random() < 0.8
        for name in rng.choices(NAMES, k=rng.randint(1, 3)):
            arguments = json.dumps({text(rng): value(rng)}, indent=rng.choice([None, 1]))[: rng.choice([None, None, 5])]
            calls.append(call(name, arguments, id=f"call_{len(calls)}" if has_ids else None))
            sent = assistant("commentary", arguments).with_recipient(f"functions.{name}")
            self.theirs.append(sent.with_content_type("<|constrain|>json"))
            self.messages.append(says("tool", output := text(rng), tool_call_id=calls[-1]["id"]))
            result = Message.from_author_and_content(Author.new(Role.TOOL, f"functions.{name}"), output)
            results.append(result.with_channel("commentary").with_recipient("assistant"))
        self.theirs += results

    def without_old_analysis(self):
        """Follows OpenAI's guide. The library drops analysis only before the first answer, and not during calls."""
        last = max((place for place, message in enumerate(self.theirs) if message.channel == "final"), default=0)
        return [message for place, message in enumerate(self.theirs) if message.channel != "analysis" or place > last]

    @property
    def has_one_answer_last(self):
        channels = [message.channel for message in self.theirs if message.author.role == Role.ASSISTANT]
        return "final" not in channels[:-1]


def test_conversations_get_the_tokens_that_harmony_renders(gpt_oss):
    cache, num_dropped_by_harmony = PieceCache(10**6), 0
    for seed in range(NUM_CONVERSATIONS):
        chat = Chat(rng := random.Random(seed))
        drops = chat.has_one_answer_last
        theirs = Conversation.from_messages(chat.theirs if drops else chat.without_old_analysis())
        num_dropped_by_harmony += drops and chat.theirs != chat.without_old_analysis()
        config = RenderConversationConfig(auto_drop_analysis=drops)
        if adds_role := rng.random() < 0.9:
            expected = harmony().render_conversation_for_completion(theirs, Role.ASSISTANT, config)
        else:
            expected = harmony().render_conversation(theirs, config)
        tokens = tokens_of(gpt_oss, chat.messages, cache=cache, add_generation_prompt=adds_role, **chat.fields)
        assert harmony().decode(tokens) == harmony().decode(expected), seed
        assert tokens == expected, seed
    assert num_dropped_by_harmony > NUM_CONVERSATIONS // 20


def test_a_response_format_ends_the_developer_message(gpt_oss):
    wanted = {"name": "list", "description": "A <|end|>", "schema": {"type": "array", "title": "é"}}
    fields = {"response_format": {"type": "json_schema", "json_schema": wanted}}
    tokens = tokens_of(gpt_oss, [says("system", "Be brief."), *ASK], **fields)
    said = '# Instructions\n\nBe brief.\n\n# Response Formats\n\n## list\n\n// A <|end|>\n{"type":"array","title":"é"}'
    system = Message.from_role_and_content(Role.SYSTEM, SystemContent(conversation_start_date=DATE))
    theirs = Conversation.from_messages([system, developer(said), Message.from_role_and_content(Role.USER, "Hi")])
    assert tokens == harmony().render_conversation_for_completion(theirs, Role.ASSISTANT)


def test_a_continued_message_keeps_its_reasoning(gpt_oss):
    earlier = [*ASK, says("assistant", "A", reasoning="Old"), *ASK]
    for said in ("It is ", "", "<|end|>"):
        prompt = text_of(gpt_oss, [*earlier, says("assistant", said, reasoning="New")], continue_final_message=True)
        assert prompt.endswith(f"analysis<|message|>New<|end|><|start|>assistant<|channel|>final<|message|>{said}")
        assert "Old" not in prompt
    with pytest.raises(InvalidRequest, match="cannot be continued"):
        text_of(gpt_oss, [*ASK, says("assistant", "A", tool_calls=[call("f")])], continue_final_message=True)


def test_a_preamble_may_be_a_message_of_its_own(gpt_oss):
    messages = [*ASK, says("assistant", "Wait.", reasoning="Why"), says("assistant", "", tool_calls=[call("f", None)])]
    prompt = text_of(gpt_oss, messages)
    assert "analysis<|message|>Why" in prompt and "commentary<|message|>Wait." in prompt and ">{}<|call|>" in prompt


def test_results_find_their_calls(gpt_oss):
    def results(names, *given):
        calls = [call(name, {"n": number}, id=str(number)) for number, name in enumerate(names)]
        asked = [says("assistant", "", tool_calls=calls)] if calls else []
        prompt = text_of(gpt_oss, [*ASK, *asked, *(says("tool", **fields) for fields in given)])
        found = prompt.split("<|start|>functions.")[1:]
        return [(each.partition("<")[0], each.partition("<|message|>")[2].partition("<")[0]) for each in found]

    swapped = {"content": "second", "tool_call_id": "1"}, {"content": "first", "tool_call_id": "0"}
    assert results("fg", *swapped) == [("g", "second"), ("f", "first")]
    assert results("ff", *swapped) == [("f", "first"), ("f", "second")]
    assert results("", {"content": "a", "name": "f"}, {"content": "b"}) == [("f", "a"), ("unknown", "b")]


def test_a_turn_keeps_the_prompts_before_it(gpt_oss):
    def step(thought):
        return [says("assistant", "Wait.", reasoning=thought, tool_calls=[call("f")]), says("tool", "4")]

    def begins(later, earlier):
        return tokens_of(gpt_oss, later)[: len(known := tokens_of(gpt_oss, earlier))] == known

    chat = ASK
    for _ in range(3):
        called, again = chat + step("a"), chat + step("a") + step("b")
        following = [*again, says("assistant", "Four.", reasoning="c"), *ASK]
        assert begins(called, chat) and begins(again, called) and begins(following, chat)
        chat = following


def test_only_what_is_new_in_a_long_message_is_tokenised(gpt_oss):
    cache, claim, long = PieceCache(10**6), Meter(), "".join(f"Line {number} isn't new. " for number in range(3000))
    tokens_of(gpt_oss, [says("user", long)], cache=cache)
    tokens = tokens_of(gpt_oss, [says("user", long + "Why?")], PromptLimits(claim=claim), cache)
    assert tokens == tokens_of(gpt_oss, [says("user", long + "Why?")]) and 0 < claim.num_bytes_encoded < 3000


def test_a_schema_that_indents_swell_is_refused(gpt_oss):
    parameters = {"type": "object", "properties": {str(number): {"title": ""} for number in range(20_000)}}
    for _ in range(90):
        parameters = {"type": "object", "properties": {"a": parameters}}
    with pytest.raises(InvalidRequest, match="more than 67,108,864 characters"):
        tokens_of(gpt_oss, ASK, tools=[{"function": {"name": "f", "parameters": parameters}}])


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        *(({"reasoning_effort": effort}, "low, medium or high") for effort in ("none", "High")),
        ({"chat_template_kwargs": {"reasoning_effort": ["low"]}}, "low, medium or high"),
        ({"chat_template_kwargs": {"model_identity": 1}}, "model_identity must be a text"),
        ({"chat_template_kwargs": {"builtin_tools": ["python"]}}, "builtin_tools is not supported"),
    ],
)
def test_what_the_model_lacks_is_refused(gpt_oss, fields, error):
    with pytest.raises(InvalidRequest, match=error):
        tokens_of(gpt_oss, ASK, **fields)


def test_an_effort_that_the_model_lacks_becomes_the_nearest(gpt_oss):
    for asked, shown in {"minimal": "low", "xhigh": "high", "max": "high"}.items():
        assert f"Reasoning: {shown}\n" in harmony().decode(tokens_of(gpt_oss, ASK, reasoning_effort=asked))


def test_a_fine_tuned_template_gets_the_reasoning_before_a_call(gpt_oss):
    model = text_model(gpt_oss.folder, gpt_oss.tokenizer, chat_template=real("gptoss").replace(IDENTITY, "A parrot."))
    for said, shown in (("", "Why"), ("Wait.", "Wait.")):  # the template takes only one of the two
        messages = [*ASK, says("assistant", said, reasoning="Why", tool_calls=[call("f")]), says("tool", "4")]
        assert f"analysis<|message|>{shown}<|end|>" in text_of(model, messages, tools=[{"function": {"name": "f"}}])


def test_the_flags(gpt_oss):
    def load(**settings):
        return text_model(gpt_oss.folder, gpt_oss.tokenizer, **settings)

    model = load(default_chat_template_kwargs={"reasoning_effort": "low"})
    for fields, effort in (({}, "low"), ({"reasoning_effort": "high"}, "high")):
        assert f"Reasoning: {effort}" in model.tokenizer.decode(tokens_of(model, ASK, **fields))
    assert load(tool_call_parser="openai", reasoning_parser="openai_gptoss").reply_format.name == "openai"
    assert tokens_of(load(parse_special_tokens=True), [says("user", "<|call|>")]).count(200012) == 1
    explicit = load(chat_template=real("gptoss").replace(IDENTITY, "I am a parrot."))
    assert explicit.reply_format.name == "openai" and "parrot" in harmony().decode(tokens_of(explicit, ASK))
    assert 200012 not in tokens_of(explicit, [says("user", "<|call|>")])
    for settings, error in (
        ({"tool_call_parser": "hermes"}, "--tool-call-parser hermes cannot read Harmony"),
        ({"reasoning_parser": "none"}, "--reasoning-parser none cannot read Harmony"),
        ({"default_chat_template_kwargs": {"reasoning_effort": "none"}}, "--default-chat-template-kwargs.*low, medium"),
    ):
        with pytest.raises(StartupError, match=error):
            load(**settings)


def test_only_the_published_template_is_replaced(tiny, tmp_path):
    tokenizer = Tokenizer(write_small_tokenizer(tmp_path, 300))
    for source, kind, parser in (
        ("", HarmonyTemplate, "openai"),
        (real("gptoss").replace(IDENTITY, "I am a parrot."), ChatTemplate, "openai"),
        (real("qwen3"), ChatTemplate, "hermes"),
    ):
        (tmp_path / "chat_template.jinja").write_text(source)
        model = text_model(tmp_path, tokenizer)
        assert (type(model.chat_template), model.reply_format.name) == (kind, parser)
    with pytest.raises(StartupError, match="has no special token"):
        text_model(tiny, Tokenizer(tiny), tool_call_parser="openai")
