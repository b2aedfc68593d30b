"""Runs an agent of openai-agents or pydantic-ai against a server, and prints what its tools were called with.

It runs in the interop environment, and reads its job as JSON from stdin. The model is random, so the first turn is made
to call one tool, and the second answers freely.
"""

import ipaddress
import json
import pathlib
import sys
import uuid
from typing import Annotated, Literal

from openai import AsyncOpenAI
from pydantic import UUID4, Field

job = json.load(sys.stdin)
calls = []


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        assert ipaddress.ip_address(host.decode() if isinstance(host, bytes) else host).is_loopback


def note(tool, **values):
    def describe(value):
        if isinstance(value, dict):
            return {"dict": sorted({f"{describe(key)}: {describe(each)}" for key, each in value.items()})}
        if isinstance(value, set):
            return {"set": sorted(set(map(describe, value))), "size": len(value)}
        return "Path" if isinstance(value, pathlib.Path) else type(value).__name__

    calls.append({"tool": tool} | {name: describe(value) for name, value in values.items()})
    return "Done."


def tag_file(
    path: pathlib.Path,
    tags: Annotated[set[str], Field(min_length=4, max_length=4)],
    modes: Annotated[set[Literal["r", "w", "x"]], Field(min_length=3)],
    owner: uuid.UUID,
    content: bytes,
) -> str:
    """Tags a file."""
    return note("tag_file", path=path, tags=tags, modes=modes, owner=owner, content=content)


def set_limits(
    counts: Annotated[dict[str, int], Field(min_length=1)],
    switches: dict[Literal["fast", "safe"], bool],
    names: Annotated[dict[uuid.UUID, str], Field(min_length=1)],
) -> str:
    """Sets limits."""
    return note("set_limits", counts=counts, switches=switches, names=names)


def restore(snapshot: UUID4) -> str:
    """It is only offered: its format is an annotation, which a random model cannot follow."""
    return note("restore", snapshot=snapshot)


def with_openai_agents(client, tool):
    import agents

    agents.set_tracing_disabled(True)
    model = agents.OpenAIResponsesModel if job["route"] == "responses" else agents.OpenAIChatCompletionsModel
    # Its tools are strict unless told otherwise, but it refuses to make a dict strict.
    tools = [*map(agents.function_tool, (tag_file, restore)), agents.function_tool(set_limits, strict_mode=False)]
    settings = agents.ModelSettings(
        tool_choice=tool, parallel_tool_calls=False, max_tokens=job["max_tokens"], extra_body=job["extra_body"]
    )
    agent = agents.Agent("clerk", model=model("m", client), tools=tools, model_settings=settings)
    return agents.Runner.run_sync(agent, "Go on.", max_turns=2).final_output


def with_pydantic_ai(client, tool):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def settings(context):
        choice = "none" if context.run_step > 1 else [tool]
        return {
            "tool_choice": choice,
            "max_tokens": job["max_tokens"],
            "extra_body": job["extra_body"],
            "parallel_tool_calls": False,
        }

    model = OpenAIResponsesModel if job["route"] == "responses" else OpenAIChatModel
    agent = Agent(
        model("m", provider=OpenAIProvider(openai_client=client)),
        tools=[tag_file, set_limits, restore],
        model_settings=settings,
        retries=0,
    )
    return agent.run_sync("Go on.").output


sys.addaudithook(stay_on_loopback)
run = {"openai-agents": with_openai_agents, "pydantic-ai": with_pydantic_ai}[job["library"]]
client = AsyncOpenAI(base_url=job["url"], api_key="none", max_retries=0)
answers = [run(client, tool) for tool in ("tag_file", "set_limits")]
print(json.dumps({"calls": calls, "answers": answers}))
