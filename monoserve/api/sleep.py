"""The control routes for sleep, pause, aborts, the prefix cache and LoRA adapters, and how their arguments are read.

The two adapter routes answer in plain text, as vLLM's do.
"""

from aiohttp import web
from msgspec import Struct

from monoserve.api.arguments import read_arguments
from monoserve.api.encoding import json_response
from monoserve.api.service import SERVICE


class SleepBody(Struct, forbid_unknown_fields=True):
    level: int = 1
    mode: str = "keep"
    reset_connector: bool = True  # accepted because vLLM has it; there is nothing to reset


class WakeBody(Struct, forbid_unknown_fields=True):
    tags: list[str] = []


class PauseBody(Struct, forbid_unknown_fields=True):
    mode: str = "keep"
    clear_cache: bool = True
    wait_for_inflight_requests: bool = False  # vLLM's other way to say mode=wait


class AbortBody(Struct, forbid_unknown_fields=True):  # otherwise a misspelt key would abort every request
    request_ids: list[str] = []


class ResetBody(Struct, forbid_unknown_fields=True):
    reset_running_requests: bool = False
    reset_external: bool = False


async def sleep(http: web.Request) -> web.Response:
    asked = await read_arguments(http, SleepBody)
    await http.app[SERVICE].model.control.sleep(asked.level, asked.mode)
    return json_response({"status": "sleeping", "level": asked.level})


async def wake_up(http: web.Request) -> web.Response:
    asked = await read_arguments(http, WakeBody)
    lacking = await http.app[SERVICE].model.control.wake([tag for tag in asked.tags if tag])
    return json_response({"status": "sleeping" if lacking else "awake", "tags": asked.tags or None} | _why(lacking))


async def is_sleeping(http: web.Request) -> web.Response:
    return json_response({"is_sleeping": http.app[SERVICE].model.control.is_sleeping})


async def pause(http: web.Request) -> web.Response:
    asked = await read_arguments(http, PauseBody)
    mode = "wait" if asked.wait_for_inflight_requests else asked.mode
    await http.app[SERVICE].model.control.pause(mode, asked.clear_cache)
    return json_response({"status": "paused"})


async def resume(http: web.Request) -> web.Response:
    lacking = await http.app[SERVICE].model.control.resume()
    return json_response({"status": "paused" if lacking else "resumed"} | _why(lacking))


async def is_paused(http: web.Request) -> web.Response:
    return json_response({"is_paused": http.app[SERVICE].model.control.is_sleeping})


async def abort_requests(http: web.Request) -> web.Response:
    asked = await read_arguments(http, AbortBody)
    count = http.app[SERVICE].model.engine.abort(set(asked.request_ids) or None)
    return json_response({"status": "aborted", "aborted": count})


async def reset_prefix_cache(http: web.Request) -> web.Response:
    asked = await read_arguments(http, ResetBody)
    await http.app[SERVICE].model.control.reset_prefix_cache(asked.reset_running_requests, asked.reset_external)
    return json_response({"success": True})


def _why(lacking: list[str]) -> dict[str, list[str]]:
    return {"waiting_for": lacking} if lacking else {}
