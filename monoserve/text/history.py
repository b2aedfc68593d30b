"""Reshapes a chat's messages for a template that would refuse them, or omit some of their text or tools.

Each repair comes with sample histories. A template needs the repair if it fails on one of the samples, so no code here
names a model family. No repair modifies the messages that it is given.

For a template that does not support tools, the tools, calls and results are written as text in the Hermes format.
"""

import hashlib
import itertools
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Message = dict[str, Any]
Messages = list[Message]

_BREAK = "\n\n"  # between texts that are joined
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates accept no other ids
START_OF_THOUGHT, END_OF_THOUGHT = "<think>", "</think>"
START_OF_CHANNEL, END_OF_CHANNEL = "<|channel>", "<channel|>"  # around Gemma 4's reasoning
_LEADING_CHANNEL = re.compile(rf"\s*{re.escape(START_OF_CHANNEL)}.*?{re.escape(END_OF_CHANNEL)}", re.DOTALL)
_END_OR_FENCE = re.compile(f"{END_OF_THOUGHT}|```+")
# Matches a tag that is only mentioned: in inline code, in quotes or mid-sentence, with more text on its line.
_MENTIONED_END = re.compile(rf"""(?:(?<=[`"'(\[*\u201c\u2018\u00ab])|(?<=[^.!?\s] )){END_OF_THOUGHT}(?![\r\n])""")
TOOL_TAGS = ("<tools>", "</tools>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

_TOOL_INSTRUCTIONS = """You can call these functions:
<tools>
{}
</tools>

To call one, write this, once for each call:
<tool_call>
{{"name": the function's name, "arguments": its arguments as a JSON object}}
</tool_call>"""


def is_plain(messages: Messages) -> bool:
    """Returns whether the chat is an optional system message, then alternating user and assistant messages without
    calls, ending with the user.
    """
    turns = messages[messages[0]["role"] == "system" :]
    roles = itertools.cycle(("user", "assistant"))
    return len(turns) % 2 == 1 and all(turn["role"] == next(roles) and "tool_calls" not in turn for turn in turns)


def with_labels(messages: Messages, labels: Iterator[str]) -> Messages:
    """Returns the history with a label in place of each text, so that a rendering shows which texts the
    template omits.
    """

    def call_with_label(call: Message) -> Message:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, dict | list | str):
            label = next(labels)
            arguments = {"a": label} if isinstance(arguments, dict) else [label] if type(arguments) is list else label
        return _with_arguments(call, arguments)

    def message_with_labels(message: Message) -> Message:
        labelled = message | ({"content": next(labels)} if _says_something(message) else {})
        labelled |= {key: "a" for key in ("reasoning", "reasoning_content") if message.get(key)}
        return _map_calls(labelled, call_with_label)

    return list(map(message_with_labels, messages))


def as_plain_turns(messages: Messages) -> Messages:
    """Reshapes messages without calls into alternating user and assistant messages, starting with the user."""
    spoken = [message | {"role": "user"} if is_system(message) else message for message in messages]
    return _join_neighbours(_begin_with_user(_drop_empty_answers(spoken)))


def describe_tools(messages: Messages, tools: list[dict[str, Any]], may_add_system: bool) -> Messages:
    text = _TOOL_INSTRUCTIONS.format("\n".join(map(_json, tools)))
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if may_add_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def calls_as_text(messages: Messages, drops_thoughts: bool) -> Messages:
    """Writes calls into their message's text, and turns each run of results into one user message.

    A template that `drops_thoughts` cuts an assistant's text at END_OF_THOUGHT, so that tag is JSON-escaped inside
    calls.
    """
    rewritten: Messages = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += (_with_calls_as_text(message, drops_thoughts) for message in run)
    return rewritten


def _with_calls_as_text(message: Message, drops_thoughts: bool) -> Message:
    if "tool_calls" not in message:
        return message
    calls = "\n".join(f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"])
    if drops_thoughts:
        calls = calls.replace(END_OF_THOUGHT, END_OF_THOUGHT.replace("/", "\\/"))
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], calls]))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def hide_stray_ends(message: Message, disguise: str, prompt_opens_thought: bool) -> Message:
    """Replaces with `disguise` each END_OF_THOUGHT that does not close an assistant message's leading reasoning.

    Templates drop an assistant's text up to that tag.
    """
    if message["role"] != "assistant" or END_OF_THOUGHT not in (text := message["content"]):
        return message
    end = _end_of_thought(text)
    if text.lstrip().startswith(START_OF_THOUGHT):
        end = text.find(END_OF_THOUGHT) if end is None else end
    elif not prompt_opens_thought or message.get("reasoning") or START_OF_THOUGHT in text[:end]:
        end = None
    parts = [text] if end is None else [text[:end], text[end + len(END_OF_THOUGHT) :]]
    return message | {"content": END_OF_THOUGHT.join(part.replace(END_OF_THOUGHT, disguise) for part in parts)}


def hide_stray_channels(message: Message, disguises: dict[str, str]) -> Message:
    """Replaces each channel marker with its disguise, except for the pair around an assistant's leading reasoning.

    Templates drop these markers from an assistant's text, and whatever follows START_OF_CHANNEL.
    """
    if message["role"] != "assistant":
        return message
    leading = _LEADING_CHANNEL.match(text := message["content"])
    thought = leading[0] if leading else ""
    rest = text[len(thought) :]
    for marker in (START_OF_CHANNEL, END_OF_CHANNEL):
        rest = rest.replace(marker, disguises[marker])
    return message | {"content": thought + rest}


def _end_of_thought(text: str) -> int | None:
    """Returns the index of the first END_OF_THOUGHT that is not quoted or in code, or None."""
    in_fence = False
    for found in _END_OR_FENCE.finditer(text):
        if found[0] != END_OF_THOUGHT:
            in_fence = not in_fence
        elif not in_fence and not _MENTIONED_END.match(text, found.start()):
            return found.start()
    return None


def _wrap_arguments(messages: Messages) -> Messages:
    """Wraps arguments that are not an object, such as those of a truncated call, in an object."""

    def wrap(call: Message) -> Message:
        if isinstance(arguments := call["function"]["arguments"], dict):
            return call
        return _with_arguments(call, {} if arguments is None else {"arguments": arguments})

    return [_map_calls(message, wrap) for message in messages]


def _shorten_ids(messages: Messages) -> Messages:
    """Replaces call ids with ids of nine characters.

    An id depends only on earlier messages, so a growing chat keeps its cached prefix.
    """
    numbers, unanswered = itertools.count(), deque[str]()

    def short(given: str | None) -> str:
        given = given or f"call {next(numbers)}"
        return given if _SHORT_ID.fullmatch(given) else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    shortened: Messages = []
    for message in messages:
        if message["role"] == "tool":
            in_order = unanswered.popleft() if unanswered else None
            shortened.append(message | {"tool_call_id": short(message.get("tool_call_id") or in_order)})
        else:
            shortened.append(renamed := _map_calls(message, lambda call: call | {"id": short(call.get("id"))}))
            unanswered = deque(call["id"] for call in renamed.get("tool_calls", ()))
    return shortened


def _join_opening_system(messages: Messages) -> Messages:
    opening = list(itertools.takewhile(is_system, messages))
    return [_joined(opening) | {"role": "system"}, *messages[len(opening) :]] if opening else messages


def give_late_system_to_user(messages: Messages) -> Messages:
    """Turns later system messages into user messages.

    They stay in place, because they may refer to that point of the chat.
    """
    count = len(list(itertools.takewhile(is_system, messages)))
    return messages[:count] + [late | {"role": "user"} if is_system(late) else late for late in messages[count:]]


def _drop_empty_answers(messages: Messages) -> Messages:
    return [m for m in messages if m["role"] != "assistant" or "tool_calls" in m or _says_something(m)]


def _begin_with_user(messages: Messages) -> Messages:
    count = len(list(itertools.takewhile(is_system, messages)))
    if count < len(messages) and messages[count]["role"] == "user":
        return messages
    return [*messages[:count], {"role": "user", "content": ""}, *messages[count:]]


def split_text_from_calls(messages: Messages) -> Messages:
    split = []
    for message in messages:
        if "tool_calls" in message and _says_something(message):
            split.append({key: value for key, value in message.items() if key != "tool_calls"})
            split.append({"role": message["role"], "content": "", "tool_calls": message["tool_calls"]})
        else:
            split.append(message)
    return split


def _one_call_a_message(messages: Messages) -> Messages:
    """Gives each call its own message, followed by its result, because templates that need this write no ids."""
    split: Messages = []
    for message, results in with_results(messages):
        calls = message.get("tool_calls", [])
        places = defaultdict[str | None, deque[int]](deque)
        for place, call in enumerate(calls):
            places[call.get("id")].append(place)
        answers, strays = dict[int, Message](), deque[Message]()
        for result in results:
            if waiting := places[result.get("tool_call_id")]:
                answers[waiting.popleft()] = result
            else:
                strays.append(result)
        for place, call in enumerate(calls):
            split.append((message if place == 0 else {"role": message["role"], "content": ""}) | {"tool_calls": [call]})
            if place in answers or strays:
                split.append(answers.get(place) or strays.popleft())
        split += strays if calls else [message, *strays]
    return split


def _join_neighbours(messages: Messages) -> Messages:
    joined: Messages = []
    for role, group in itertools.groupby(messages, lambda message: "tool_calls" not in message and message["role"]):
        run = list(group)
        joined += [_joined(run)] if role in ("user", "assistant") else run
    return joined


def _one_answer_a_turn(messages: Messages) -> Messages:
    """Leaves exactly one assistant text between two user messages, for templates that require this regardless
    of calls.
    """
    answered: Messages = []
    turns = [list(run) for _, run in itertools.groupby(messages, lambda message: message["role"] == "user")]
    for turn in turns:
        if answers := list(filter(_is_answer, turn)):
            last = max(place for place, message in enumerate(turn) if _is_answer(message))
            answered += [*itertools.filterfalse(_is_answer, turn[:last]), _joined(answers), *turn[last + 1 :]]
        elif answered and turn is not turns[-1] and turn[0]["role"] != "user":
            answered += [*turn, {"role": "assistant", "content": ""}]
        else:
            answered += turn
    return answered


def _system_into_first_user(messages: Messages) -> Messages:
    return _system_into_user(messages, min)


def _system_into_last_user(messages: Messages) -> Messages:
    """Moves the system text into the last user message, for templates that do so only if that message ends the chat."""
    return _system_into_user(messages, max)


def _system_into_user(messages: Messages, choose: Callable[[list[int]], int]) -> Messages:
    count = len(list(itertools.takewhile(is_system, messages)))
    places = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if not count or not places:
        return messages
    place = choose(places)
    return [*messages[count:place], _joined([*messages[:count], messages[place]]), *messages[place + 1 :]]


def with_results(messages: Messages) -> list[tuple[Message, Messages]]:
    """Pairs each message with the tool messages that follow it."""
    groups: list[tuple[Message, Messages]] = []
    for message in messages:
        if message["role"] == "tool" and groups:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def _joined(messages: Messages) -> Message:
    """Returns the last message, with the texts of all the messages joined."""
    keys = ("content", "reasoning", "reasoning_content")
    texts = {key: _BREAK.join(filter(None, (message.get(key) for message in messages))) for key in keys}
    return messages[-1] | {key: text for key, text in texts.items() if text}


def _map_calls(message: Message, change: Callable[[Message], Message]) -> Message:
    return message | {"tool_calls": list(map(change, message["tool_calls"]))} if "tool_calls" in message else message


def _with_arguments(call: Message, arguments: object) -> Message:
    return call | {"function": call["function"] | {"arguments": arguments}}


def is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _says_something(message: Message) -> bool:
    return bool(message["content"]) and not message["content"].isspace()


class Repair(NamedTuple):
    apply: Callable[[Messages], Messages]
    samples: list[Messages]


def _calls(*ids: str | None, content: str = "", arguments: object = None) -> Messages:
    """Returns a sample assistant message with calls, followed by their results."""
    function = {"name": "f", "arguments": arguments or {}}
    calls = [{"type": "function", "function": function} | ({"id": id} if id else {}) for id in ids]
    results = [{"role": "tool", "content": "a"} | ({"tool_call_id": id} if id else {}) for id in ids]
    return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]


SYSTEM, _DEVELOPER, USER, ANSWER = ({"role": r, "content": "a"} for r in ("system", "developer", "user", "assistant"))
_ID, _OTHER_ID = "abcdefgh1", "abcdefgh2"
CALL = _calls(_ID)

# Applied in this order, because one repair may produce something that a later one fixes.
REPAIRS = [
    Repair(_wrap_arguments, [[USER, *_calls(_ID, arguments=arguments)] for arguments in ("a", ["a"])]),
    Repair(_shorten_ids, [[USER, *_calls(id)] for id in ("call_with_a_long_id", None)]),
    Repair(_join_opening_system, [[SYSTEM, SYSTEM, USER], [SYSTEM, _DEVELOPER, USER]]),
    Repair(give_late_system_to_user, [[SYSTEM, USER, ANSWER, SYSTEM, USER], [SYSTEM, USER, SYSTEM]]),
    Repair(_drop_empty_answers, [[USER, ANSWER | {"content": ""}, USER]]),
    Repair(_begin_with_user, [[SYSTEM], [ANSWER, USER], [*CALL, ANSWER, USER]]),
    Repair(split_text_from_calls, [[USER, *_calls(_ID, content="a")]]),
    Repair(_one_call_a_message, [[USER, *_calls(_ID, _OTHER_ID)]]),
    Repair(_join_neighbours, [[USER, USER], [USER, ANSWER, ANSWER, USER]]),
    Repair(_one_answer_a_turn, [[USER, *CALL, USER], [USER, ANSWER, *CALL, ANSWER]]),
    Repair(_system_into_first_user, [[SYSTEM, USER]]),
    Repair(_system_into_last_user, [[SYSTEM, USER, ANSWER], [SYSTEM, USER, *CALL]]),
]
