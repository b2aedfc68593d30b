"""Uses the anthropic SDK against a server, and prints what it saw as JSON.

It runs in the interop environment. Its arguments are the server's URL and the name of one of the functions below.
"""

import json
import sys

import anthropic
import pydantic

client = anthropic.Anthropic(base_url=sys.argv[1], api_key="secret", max_retries=0, _strict_response_validation=True)
ASK = {"model": "m", "max_tokens": 300, "messages": [{"role": "user", "content": "Is it cold in Zürich?"}]}


@anthropic.beta_tool
def weather(city: str, days: int) -> str:
    """Forecasts the weather."""
    return f"{city} has {days * 2} degrees."


def stream():
    options = ASK | {"tools": [weather.to_dict()], "thinking": {"type": "enabled", "budget_tokens": 2000}}
    with client.messages.stream(**options) as events:
        # The SDK adds these events, with all that their block has so far.
        snapshots = {event.type: event.snapshot for event in events if hasattr(event, "snapshot")}
        streamed = events.get_final_message()
    with client.messages.stream(**options) as events:
        text = "".join(events.text_stream)
    whole = client.messages.create(**options)
    del options["max_tokens"]
    count = client.messages.count_tokens(**options).input_tokens
    return {"snapshots": snapshots, "text": text, "count": count, "messages": [streamed.to_dict(), whole.to_dict()]}


def round_trip():
    thinking = {"type": "adaptive", "display": "omitted"}
    runner = client.beta.messages.tool_runner(**ASK, tools=[weather], thinking=thinking, stream=True)
    return [turn.get_final_message().to_dict() for turn in runner]


def parse():
    class Verdict(pydantic.BaseModel):
        is_cold: bool

    options = {"output_format": Verdict, "thinking": {"type": "disabled"}, "extra_body": {"seed": 0}}
    return client.messages.parse(**ASK, **options).parsed_output.is_cold


def errors():
    found = []
    for key, fields in [("wrong", {}), ("secret", {"model": "other"}), ("secret", {"max_tokens": -1})]:
        try:
            client.with_options(api_key=key).messages.create(**ASK | fields)
        except anthropic.APIStatusError as error:
            found.append([type(error).__name__, error.body["error"]["type"]])
    return found


print(json.dumps(globals()[sys.argv[2]]()))
