"""The profiler's routes."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct

from monoserve.api.control import read_arguments, read_optional_json
from monoserve.api.encoding import json_response
from monoserve.api.errors import NotFound
from monoserve.api.service import SERVICE
from monoserve.core.errors import InvalidRequest
from monoserve.engine.engine import Engine
from monoserve.observe.profile_options import read_profile_options

_STEPS = 20
_TIMEOUT_S = 60  # the time limit when the request gives none, in case no steps run


class ProfileBody(Struct, forbid_unknown_fields=True):
    steps: Annotated[int, Meta(ge=1)] | None = None
    seconds: Annotated[float, Meta(gt=0, le=3600)] | None = None
    prefix: str | None = None


async def take(http: web.Request) -> web.Response:
    asked, engine = await read_arguments(http, ProfileBody), _engine(http)
    profiler, given = engine.profiler, {"profile_prefix": asked.prefix, "max_iterations": asked.steps}
    if asked.steps is None:
        given["max_iterations"] = 0 if asked.seconds else profiler.config.max_iterations or _STEPS
    profile = profiler.start(read_profile_options(given, profiler.config))
    timer = asyncio.get_running_loop().call_later(asked.seconds or _TIMEOUT_S, profiler.stop, "seconds", profile)
    try:
        return json_response(_with_url(http, await engine.unless_stopped(profile.result())))
    finally:
        timer.cancel()
        profiler.stop("disconnect", only=profile)


async def state(http: web.Request) -> web.Response:
    profiler = http.app[SERVICE].model.engine.profiler
    return json_response({"state": profiler.state, "traces": [_with_url(http, report) for report in profiler.reports]})


async def download(http: web.Request) -> web.FileResponse:
    name = http.match_info["name"]
    for report in http.app[SERVICE].model.engine.profiler.reports:
        for path in map(Path, filter(None, report.get("traces", [report["trace"]]))):
            if path.name == name and await asyncio.to_thread(path.is_file):
                disposition = {"Content-Disposition": f"attachment; filename={name}"}
                return web.FileResponse(path, headers={"Content-Type": "application/octet-stream"} | disposition)
    raise NotFound("there is no such trace; GET /profile lists those that this server has written")


async def start(http: web.Request) -> web.Response:
    if http.query:
        raise InvalidRequest("/start_profile takes a JSON body and no query; /profile?steps=N takes a query")
    profiler = _engine(http).profiler
    profiler.start_manual(read_profile_options(await read_optional_json(http), profiler.config))
    return web.Response()


async def stop(http: web.Request) -> web.Response:
    engine = _engine(http)
    await engine.unless_stopped(engine.profiler.stop_manual())
    return web.Response()


def _engine(http: web.Request) -> Engine:
    engine = http.app[SERVICE].model.engine
    engine.check_alive()
    return engine


def _with_url(http: web.Request, report: dict[str, Any]) -> dict[str, Any]:
    url = report["trace"] and f"{http.scheme}://{http.host}/profile/{Path(report['trace']).name}"
    return {"trace": report["trace"], "url": url} | report
