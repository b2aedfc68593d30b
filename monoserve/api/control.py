"""The control routes for sleep, pause, aborts, the prefix cache and LoRA adapters, and how their arguments are read.

The two adapter routes answer in plain text, as vLLM's do.
"""

import logging
from typing import Any, get_origin

import msgspec
from aiohttp import web
from msgspec import Struct

from monoserve.api import bodies
from monoserve.api.encoding import json_response
from monoserve.api.errors import Forbidden
from monoserve.api.large_json import JsonText
from monoserve.api.service import SERVICE
from monoserve.core.adapter import AdapterSource
from monoserve.engine.adapters import Adapters

log = logging.getLogger(__name__)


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


class LoadBody(Struct):
    lora_name: str
    lora_path: str
    load_inplace: bool = False


class UnloadBody(Struct):
    lora_name: str


async def read_arguments(http: web.Request, kind: type[bodies.S]) -> bodies.S:
    """Parses the arguments from both the query and the JSON body, so that none silently gets its default."""
    fields = await read_optional_json(http)
    lists = {field.name for field in msgspec.structs.fields(kind) if get_origin(field.type) is list}
    query = {name: http.query.getall(name) if name in lists else http.query[name] for name in http.query}
    return bodies.convert(fields | query, kind)


async def read_optional_json(http: web.Request) -> dict[str, Any]:
    data = await http.read()
    return bodies.decode(JsonText(data)) if data.strip() else {}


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
    log.info("Requests aborted by an operator: %d", count)
    return json_response({"status": "aborted", "aborted": count})


async def reset_prefix_cache(http: web.Request) -> web.Response:
    asked = await read_arguments(http, ResetBody)
    await http.app[SERVICE].model.control.reset_prefix_cache(asked.reset_running_requests, asked.reset_external)
    return json_response({"success": True})


async def load_adapter(http: web.Request) -> web.Response:
    asked = await read_arguments(http, LoadBody)
    await _changeable(http).load(AdapterSource(asked.lora_name, asked.lora_path), asked.load_inplace)
    return web.Response(text=f"Success: LoRA adapter '{asked.lora_name}' added successfully.")


async def unload_adapter(http: web.Request) -> web.Response:
    asked = await read_arguments(http, UnloadBody)
    await _changeable(http).unload(asked.lora_name)
    return web.Response(text=f"Success: LoRA adapter '{asked.lora_name}' removed successfully.")


def _changeable(http: web.Request) -> Adapters:
    adapters = http.app[SERVICE].model.engine.adapters
    if not (adapters.settings.enable_lora and adapters.settings.allow_runtime_lora_updating):
        raise Forbidden(
            "this server's adapters cannot be changed; start it with --enable-lora and --allow-runtime-lora-updating"
        )
    return adapters


def _why(lacking: list[str]) -> dict[str, list[str]]:
    return {"waiting_for": lacking} if lacking else {}
