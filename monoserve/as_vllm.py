"""Importing this module makes `import vllm` give monoserve, in this process alone.

It serves programs that name vLLM and cannot be changed, such as TRL. Nothing called `vllm` is ever installed, so
without this import a real vLLM is found as ever.
"""

import importlib
import os
import socket
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from operator import itemgetter
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from torch import Tensor

import monoserve
from monoserve import llm
from monoserve.device.choice import choose_device
from monoserve.device.group import Group
from monoserve.offline.base import INSTEAD_OF_BEAMS, INSTEAD_OF_INTERNALS
from monoserve.runner.weight_transfer import BUFFER_BYTES, NamedTensors, send

# Programs choose their calls by the version. From 0.28 on, TRL would ask for the set that each token was sampled from.
VERSION = "0.26.0"
_TIMEOUT_S = 300  # for the server, whose turn may come after a sleep or another update
_ABORT_S = 5
_INSTEAD = {
    "BeamSearchParams": INSTEAD_OF_BEAMS,
    "GuidedDecodingParams": "use SamplingParams(structured_outputs=StructuredOutputsParams(...))",
    "LLMEngine": "use LLM, or AsyncLLM to stream",
}


class _Internals(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"monoserve lacks this part of vLLM's engine, {name!r}; {INSTEAD_OF_INTERNALS}")


class LLM(llm.LLM):
    @property
    def llm_engine(self) -> _Internals:
        """The few of vLLM's internals that TRL reaches for."""
        worker = _Internals(model_runner=_Internals(reload_weights=self._reload_weights))
        return _Internals(
            model_config=_Internals(max_model_len=self._model.max_model_len),
            model_executor=_Internals(driver_worker=worker),
            reset_encoder_cache=lambda: None,  # no model here has an encoder
        )

    def _reload_weights(self, weights_iterator: NamedTensors, is_checkpoint_format: bool = True) -> None:
        if not is_checkpoint_format:
            raise monoserve.InvalidRequest("weights must be in the checkpoint's format", "is_checkpoint_format")
        self.update_weights(weights_iterator)


class Communicator:
    """The trainer's end of a group, which closes when the trainer lets go of it or exits."""

    def __init__(self, init_info: Mapping[str, Any]) -> None:
        self.group = Group(choose_device("auto").type, _TIMEOUT_S)
        weakref.finalize(self, self.group.close, _ABORT_S)
        self.group.join(init_info["master_address"], init_info["master_port"], 0, init_info["world_size"])


@dataclass(kw_only=True)
class NCCLTrainerSendWeightsArgs:
    group: Communicator
    post_iter_func: Callable[[tuple[str, Tensor]], Tensor] | None = None
    packed: bool = False
    packed_buffer_size_bytes: int = BUFFER_BYTES


class NCCLWeightTransferEngine:
    trainer_init = Communicator

    @staticmethod
    def trainer_send_weights(iterator: NamedTensors, trainer_args: NCCLTrainerSendWeightsArgs | dict[str, Any]) -> None:
        args = NCCLTrainerSendWeightsArgs(**trainer_args) if isinstance(trainer_args, dict) else trainer_args
        tensors = map(args.post_iter_func or itemgetter(1), iterator)
        send(args.group.group, tensors, args.packed_buffer_size_bytes if args.packed else 0)


def get_ip() -> str:
    """Returns where the trainer listens for the server. Its store takes no key, so that is loopback by default."""
    return os.environ.get("VLLM_HOST_IP") or "127.0.0.1"


def get_open_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


# Each of these modules has all of monoserve's public names.
_PUBLIC = """vllm vllm.engine.arg_utils vllm.engine.async_llm_engine vllm.entrypoints.llm vllm.inputs vllm.inputs.data
vllm.logprobs vllm.lora.request vllm.outputs vllm.sampling_params vllm.v1.engine.async_llm vllm.v1.metrics.reader"""
_NAMES = {name: getattr(monoserve, name) for name in monoserve.__all__} | {"LLM": LLM}
_MODULES: dict[str, Mapping[str, object]] = {
    **dict.fromkeys(_PUBLIC.split(), _NAMES),
    "vllm": _NAMES | {"__version__": VERSION},
    "vllm.distributed.weight_transfer.nccl_engine": {
        each.__name__: each for each in (NCCLTrainerSendWeightsArgs, NCCLWeightTransferEngine)
    },
    "vllm.utils.network_utils": {each.__name__: each for each in (get_ip, get_open_port)},
}


class _Finder(DistributionFinder, Loader):
    """Answers for every module under `vllm`, and for its version, so that no part of an installed vLLM is mixed in."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "vllm":
            return None
        if not _is_offered(name):  # every module is a package, so `from vllm import Other` ends here too
            raise ModuleNotFoundError(_not_offered(name))
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_MODULES.get(module.__name__, {}), __getattr__=partial(_submodule, module.__name__))

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterable[Distribution]:
        return [_Distribution()] if context and (context.name or "").lower() == "vllm" else []


class _Distribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: vllm\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: object) -> NoReturn:
        raise NotImplementedError("monoserve.as_vllm has no files of vLLM's")


def _is_offered(module: str) -> bool:
    return any(f"{each}.".startswith(f"{module}.") for each in _MODULES)


def _submodule(parent: str, name: str) -> ModuleType:
    if not _is_offered(whole := f"{parent}.{name}"):
        raise AttributeError(_not_offered(whole))
    return importlib.import_module(whole)


def _not_offered(name: str) -> str:
    advice = _INSTEAD.get(name.rpartition(".")[2], "docs/training.md lists what it has")
    return f"monoserve.as_vllm stands in for vLLM here, and has no {name}; {advice}"


# Such a module has already bound the real vLLM's names, or has found that there are none.
if early := [name for name in ("vllm", "trl.generation.vllm_client") if name in sys.modules]:
    raise ImportError(f"{early[0]} has been imported already; put `import monoserve.as_vllm` before it")
sys.meta_path.insert(0, _Finder())
