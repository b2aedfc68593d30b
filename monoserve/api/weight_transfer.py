"""vLLM's routes by which a trainer sends weights over NCCL, and those by which it learns about the server."""

import asyncio
import itertools
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from monoserve.api import bodies
from monoserve.api.control import read_arguments
from monoserve.api.encoding import json_response
from monoserve.api.errors import Forbidden, TooLarge
from monoserve.api.large_json import JsonText
from monoserve.api.service import SERVICE
from monoserve.core.errors import InvalidRequest, NotEnoughMemory, StartupError, WrongState
from monoserve.device.group import Group
from monoserve.engine.build import LoadedModel
from monoserve.engine.control import Parts
from monoserve.models.shards import DTYPES
from monoserve.runner.weight_transfer import ALIGNMENT, BUFFER_BYTES, Announced, Arriving, Packing, WeightTransferConfig

log = logging.getLogger(__name__)

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
_NUMBERS = itertools.count()  # of trainers
_Rank = Annotated[int, Meta(ge=0, lt=2**16)]
_Size = Annotated[int, Meta(ge=0, lt=2**48)]


class _Packed(Struct, kw_only=True, forbid_unknown_fields=True):
    """Up to vLLM 0.27, each update has these fields. Later, the call that makes the group has them."""

    packed: bool = False
    packed_buffer_size_bytes: Annotated[int, Meta(ge=ALIGNMENT)] = BUFFER_BYTES
    packed_num_buffers: int = 2  # the sender's own affair


class InitInfo(_Packed):
    master_address: Annotated[str, Meta(pattern=r"^[\w.:-]+$", max_length=255)]
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1)]  # the place of this server's rank 0
    world_size: _Rank
    # With these two, vLLM plans its loading. They change nothing on the wire.
    use_load_plan: bool = False
    metadata: list[tuple[str, str, list[int]]] | None = None


class UpdateInfo(_Packed):
    names: list[str] = []  # none: the tensors that `src` sent last
    dtype_names: list[str] = []
    shapes: list[Annotated[list[_Size], Meta(max_length=8)]] = []
    src: _Rank = 0


class InitBody(Struct):
    init_info: InitInfo


class UpdateBody(Struct):
    update_info: UpdateInfo


class StartBody(Struct, forbid_unknown_fields=True):
    is_checkpoint_format: Literal[True] = True


class FinishBody(Struct, forbid_unknown_fields=True):
    weight_version: str | None = None


class Trainer:
    """The link to one trainer. It runs one call at a time, and closes if the trainer disconnects during one."""

    def __init__(self, model: LoadedModel, config: WeightTransferConfig, info: InitInfo) -> None:
        self.group = Group(model.engine.executor.device.type, config.timeout)
        self._others, number = model.engine.executor.others, next(_NUMBERS)
        self._others.tell("weights.meet_trainer", number, config.timeout)
        self.group.when_closed(lambda: self._others.tell("weights.leave_trainer", number))
        self.parts: Parts | None = None
        self._model, self._info, self._packing = model, info, config.packing
        self._last: dict[int, list[Announced]] = {}  # by the sender's rank
        self._lock = asyncio.Lock()

    async def join(self) -> None:
        info = self._info
        async with self._turn():
            place = info.master_address, info.master_port, info.rank_offset, info.world_size
            try:
                await asyncio.to_thread(self._join, *place)
            except StartupError as error:
                self.group.close()
                raise InvalidRequest(f"{error}. Can this server reach the trainer there?", "init_info") from None
            # A trainer reads the reply only after it has joined, so an earlier refusal would look like a hang.
            if info.packed and not self._packing:
                self.group.close()
                raise InvalidRequest(
                    "vLLM has changed how it packs weights, and the request does not show which way is meant. Add "
                    '"packing": "whole" to --weight-transfer-config if the trainer has vLLM 0.28 to 0.34, or '
                    '"packing": "split" from 0.35 on',
                    "init_info",
                )
        log.info("Joined the trainer at %s:%d as rank %d of %d", *place)
        self.group.when_closed(lambda: log.info("Left the trainer at %s:%d", *place[:2]))

    def _join(self, host: str, port: int, rank: int, size: int) -> None:
        with self._others.alongside("weights.join_trainer", host, port, rank, size):
            self.group.join(host, port, rank, size)

    async def receive(self, read_body: Callable[[], Awaitable[bytes]]) -> None:
        async with self._turn():
            try:
                info = bodies.convert(bodies.decode(JsonText(await read_body())), UpdateBody).update_info
                tensors = self._last[info.src] = self._announced(info)
            except Exception:
                self.group.close()  # whatever the trainer broadcasts now could be taken for a later update
                raise
            arriving = Arriving(self.group, self._others, tensors, self._packing_of(info), info.src)
            try:
                await self._model.control.write_part(self.parts, arriving)
            except (InvalidRequest, NotEnoughMemory, WrongState):
                await asyncio.to_thread(arriving.discard)
                raise

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        try:
            async with self._lock:
                yield
        except asyncio.CancelledError:  # between cards of one machine, NCCL never notices a peer that has died
            self.group.close()
            raise

    def _packing_of(self, info: UpdateInfo) -> Packing:
        if info.packed:
            return Packing(info.packed_buffer_size_bytes)
        if self._info.packed:
            return Packing(self._info.packed_buffer_size_bytes, splits=self._packing == "split")
        return Packing()

    def _announced(self, info: UpdateInfo) -> list[Announced]:
        if info.src >= self._info.rank_offset:
            raise InvalidRequest(f"src must be below this server's rank, {self._info.rank_offset}", "update_info")
        if not len(info.names) == len(info.dtype_names) == len(info.shapes):
            raise InvalidRequest("names, dtype_names and shapes must be equally long", "update_info")
        if unknown := set(info.dtype_names) - _DTYPES.keys():
            raise InvalidRequest(f"a dtype is one of {', '.join(_DTYPES)}, not {min(unknown)!r}", "update_info")
        tensors = list(map(Announced, info.names, map(_DTYPES.__getitem__, info.dtype_names), info.shapes))
        limit = self._model.engine.store.max_update_bytes
        if sum(math.prod(filter(None, tensor.shape)) * tensor.dtype.itemsize for tensor in tensors) > limit:
            raise TooLarge(f"the tensors are over {limit:,} bytes, which is more than all the model's weights take")
        return tensors or self._last.get(info.src, [])


class Link:
    """Holds the latest trainer. A new one takes the place of an old one, which may have died unnoticed."""

    trainer: Trainer | None = None

    def close(self) -> None:
        if self.trainer:
            self.trainer.group.close()


LINK = web.AppKey("link", Link)


async def init(http: web.Request) -> web.Response:
    info = (await read_arguments(http, InitBody)).init_info
    model, link, config = http.app[SERVICE].model, http.app[LINK], _config(http)
    if info.rank_offset + (ranks := model.settings.parallel.num_ranks) > info.world_size:
        rule = f"rank_offset is the first of this server's {ranks} ranks, and all must be below world_size"
        raise InvalidRequest(rule, "init_info")
    link.close()
    link.trainer = Trainer(model, config, info)
    await link.trainer.join()
    return json_response({"message": "Weight transfer initialized"})


async def shut_down(http: web.Request) -> web.Response:
    http.app[LINK].close()
    return json_response({"message": "Weight transfer shut down"})


async def start(http: web.Request) -> web.Response:
    await read_arguments(http, StartBody)
    trainer = _trainer(http)
    trainer.parts = await http.app[SERVICE].model.control.start_update()
    return json_response({"message": "Weight update started"})


async def update(http: web.Request, read_body: Callable[[], Awaitable[bytes]]) -> web.Response:
    await _trainer(http).receive(read_body)
    return json_response({"message": "Weights updated"})


async def finish(http: web.Request) -> web.Response:
    asked, model = await read_arguments(http, FinishBody), http.app[SERVICE].model
    version = await model.control.finish_update(_trainer(http).parts, asked.weight_version)
    state = {"weight_version": version, "missing": len(model.engine.store.missing)}
    return json_response({"message": "Weight update finished"} | state)


async def world_size(http: web.Request) -> web.Response:
    return json_response({"world_size": http.app[SERVICE].model.settings.parallel.num_ranks})


async def server_info(http: web.Request) -> web.Response:
    """Describes the server with those fields of vLLM's configuration that trainers read."""
    service = http.app[SERVICE]
    model, settings = service.model, service.model.settings
    adapters, stored = settings.adapters, model.config.quantization
    model_config = {
        "model": service.root,
        "served_model_name": service.names[0],
        "dtype": str(model.engine.executor.dtype),
        "quantization": stored.method if stored else settings.model.quantization,
        "max_model_len": model.max_model_len,
        "max_logprobs": settings.capacity.max_logprobs,
        "logprobs_mode": settings.model.logprobs_mode,
        "return_sampling_mask": False,
    }
    lora_config = {"max_loras": adapters.max_loras, "max_lora_rank": adapters.max_lora_rank}
    config = {
        "model_config": model_config,
        "parallel_config": {
            "tensor_parallel_size": settings.parallel.tensor_parallel_size,
            "pipeline_parallel_size": settings.parallel.pipeline_parallel_size,
            "data_parallel_size": 1,
        },
        "lora_config": lora_config if adapters.enable_lora else None,
        "weight_transfer_config": msgspec.to_builtins(model.weight_transfer),
    }
    return json_response({"vllm_config": config})


async def reset_encoder_cache(http: web.Request) -> web.Response:
    """Trainers call this after each update, which has already dropped the tower's output with the prefix cache."""
    return web.Response()


def _config(http: web.Request) -> WeightTransferConfig:
    if not (config := http.app[SERVICE].model.weight_transfer):
        raise Forbidden(
            """this server takes no weights over NCCL; start it with --weight-transfer-config '{"backend": "nccl"}', """
            "or POST them to /update_weights as a safetensors body"
        )
    return config


def _trainer(http: web.Request) -> Trainer:
    _config(http)
    if not (trainer := http.app[LINK].trainer) or trainer.group.is_closed:
        raise WrongState("no trainer is connected, or its link has failed; call /init_weight_transfer_engine")
    return trainer
