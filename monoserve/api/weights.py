"""The routes that replace the weights."""

import asyncio
import tempfile
from pathlib import Path
from typing import IO, Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct

from monoserve.api import bodies, weight_transfer
from monoserve.api.control import read_arguments
from monoserve.api.encoding import json_response
from monoserve.api.errors import MAX_BODY_BYTES, NoRoom, NotOffered, TooLarge
from monoserve.api.service import SERVICE
from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.engine.build import LoadedModel
from monoserve.engine.control import check_version
from monoserve.runner.weight_store import Update

_PIECE = 2**23  # bytes
_Name = Annotated[str, Meta(pattern=r"^[^\x00]+$", max_length=4096)]


class FromDiskBody(Struct):
    model_path: _Name
    weight_version: str | None = None


class _Reload(Struct, forbid_unknown_fields=True):
    weights_path: _Name | None = None
    weight_version: str | None = None
    is_checkpoint_format: bool = True  # weights in any other format fail the shape check


class PushQuery(Struct, forbid_unknown_fields=True):
    weight_version: str | None = None
    complete: bool | None = None  # whether the update ends with this body


class RpcBody(Struct):
    method: str
    args: list[Any] = []
    kwargs: dict[str, Any] = {}


class RenameBody(Struct):
    new_version: str


async def info(http: web.Request) -> web.Response:
    return json_response({"weight_version": http.app[SERVICE].model.engine.store.version})


async def rename(http: web.Request) -> web.Response:
    asked = await read_arguments(http, RenameBody)
    await http.app[SERVICE].model.control.rename_weights(asked.new_version)
    return json_response({"success": True, "new_version": asked.new_version})


async def load(http: web.Request) -> web.Response:
    asked, model = await read_arguments(http, FromDiskBody), http.app[SERVICE].model
    return _updated(model, await _load(model, asked.model_path, asked.weight_version))


async def collective_rpc(http: web.Request) -> web.Response:
    call = await read_arguments(http, RpcBody)
    if call.method != "reload_weights":
        raise NotOffered(f"the only method is reload_weights, and not {call.method!r}", "method")
    if call.args:
        raise InvalidRequest("reload_weights takes no args; name a folder as kwargs.weights_path", "args")
    asked = bodies.convert(call.kwargs, _Reload)
    version = await _load(http.app[SERVICE].model, asked.weights_path, asked.weight_version)
    return json_response({"results": [None], "weight_version": version})


async def push(http: web.Request) -> web.Response:
    """Loads weights from a safetensors body, or over NCCL those that a JSON body announces.

    A safetensors body is spooled to a file first, so a truncated or oversized upload changes nothing.
    """
    model, asked = http.app[SERVICE].model, bodies.convert(dict(http.query), PushQuery)
    check_version(asked.weight_version)
    store = model.engine.store
    try:
        first = await _read_piece(http)
        # A safetensors file begins with its header's length, in eight bytes.
        if first.lstrip().startswith(b"{") and b"\0" not in first[:8]:
            return await weight_transfer.update(http, lambda: _read_json(http, first))
        file = await _spool(http, first, store.max_update_bytes)
    except OSError as error:
        if isinstance(error, ConnectionError):
            raise InvalidRequest("the body broke off. No weight has changed") from None
        where = "set TMPDIR to a folder with room, or /pause and send the weights in parts"
        raise NoRoom(f"the body could not be stored ({error.strerror}); {where}") from None

    def check() -> Update:
        path = Path(f"/proc/self/fd/{file.fileno()}")
        try:
            return store.check_pushed(path)
        except StartupError as error:
            raise StartupError(str(error).replace(str(path), "the body").replace("fetch it", "send it")) from None

    # The update continues if the client disconnects, so the file must stay open, or its descriptor could be reused.
    update = asyncio.ensure_future(model.control.load(check, asked.weight_version, asked.complete))
    update.add_done_callback(lambda _: (file.close(), update.cancelled() or update.exception()))
    return _updated(model, await asyncio.shield(update))


async def _read_json(http: web.Request, body: bytes) -> bytes:
    if http.query:
        raise InvalidRequest("the query is for a safetensors body; give weight_version to /finish_weight_update")
    while piece := await _read_piece(http):
        if len(body := body + piece) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, len(body))
    return body


async def _spool(http: web.Request, piece: bytes, limit: int) -> IO[bytes]:
    file, size = tempfile.TemporaryFile(), 0  # noqa: SIM115
    try:
        while piece:
            if max(size := size + len(piece), http.content_length or 0) > limit:
                raise TooLarge(f"the body is over {limit:,} bytes, which is more than all the model's weights take")
            await asyncio.to_thread(file.write, piece)
            piece = await _read_piece(http)
        file.flush()
    except BaseException:
        file.close()
        raise
    return file


async def _read_piece(http: web.Request) -> bytes:
    parts, size = [], 0
    while size < _PIECE and (part := await http.content.read(_PIECE)):
        parts.append(part)
        size += len(part)
    return b"".join(parts)


async def _load(model: LoadedModel, name: str | None, version: str | None) -> str:
    return await model.control.load(lambda: model.engine.store.check_named(name), version)


def _updated(model: LoadedModel, version: str) -> web.Response:
    return json_response({"success": True, "weight_version": version, "missing": len(model.engine.store.missing)})
