"""Loads and unloads the LoRA adapters that requests can name."""

import asyncio
import gc
import itertools
import logging
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from monoserve.core.adapter import Adapter, AdapterSource, parse_lora_module
from monoserve.core.errors import AdapterMissing, InvalidRequest, NotEnoughMemory, StartupError, UnknownAdapter
from monoserve.core.settings import AdapterSettings, Settings
from monoserve.models.peft import PeftFolder
from monoserve.runner.executor import DeviceControl

log = logging.getLogger(__name__)

_MAX_NAME_LENGTH = 256


class Adapters:
    """The loaded adapters, by name. Only the event loop changes them, and any thread may look one up."""

    def __init__(self, settings: Settings) -> None:
        """Checks --lora-modules, as far as that can be done without the model."""
        self.settings: AdapterSettings = settings.adapters
        self._hub, self._model_names = settings.source, settings.model_names
        self._by_name: dict[str, Adapter] = {}
        self._numbers = itertools.count(1)
        # One lock for each name: calls for a name take effect in order, and a slow download blocks no other name.
        self._changing = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._unread: list[tuple[AdapterSource, PeftFolder]] = []
        if self.settings.lora_modules and not self.settings.enable_lora:
            raise StartupError("--lora-modules needs --enable-lora")
        for source in map(parse_lora_module, self.settings.lora_modules):
            with _at_startup(), _explained(source):
                self._check(source, taken=[each.name for each, _ in self._unread])
                self._unread.append((source, PeftFolder(source.path, self._hub)))

    def attach(self, control: DeviceControl) -> None:
        """Reads --lora-modules, once the model is loaded. This blocks."""
        self._loader = control.adapters
        for source, folder in self._unread:
            with _at_startup():
                self._by_name[source.name] = self.read(source, next(self._numbers), folder).result()
            _log_loaded(source)
        if len(self._by_name) > self.settings.max_loras:
            counts = len(self._by_name), self.settings.max_loras
            log.info("The %d adapters take turns, since only %d can run at once (--max-loras)", *counts)

    @property
    def loaded(self) -> list[Adapter]:
        return list(self._by_name.values())

    def named(self, name: str) -> Adapter | None:
        return self._by_name.get(name)

    def with_digest(self, digest: bytes) -> Adapter | None:
        return next((adapter for adapter in self.loaded if adapter.id.digest == digest), None)

    async def load(self, source: AdapterSource, in_place: bool) -> None:
        """Loads an adapter under its name. Open requests keep their old adapter, and a failure changes nothing."""
        async with self._changing.setdefault(source.name, asyncio.Lock()):
            self._check(source, taken=[] if in_place else list(self._by_name))
            self._by_name[source.name] = await asyncio.wrap_future(self.read(source, next(self._numbers)))
        _free_unused()
        _log_loaded(source)

    async def unload(self, name: str) -> None:
        async with self._changing.setdefault(name, asyncio.Lock()):
            if not self._by_name.pop(name, None):
                raise UnknownAdapter(f"no adapter named {name!r} is loaded; /v1/models lists them", "lora_name")
        _free_unused()
        log.info("Unloaded the adapter %r", name)

    def read(self, source: AdapterSource, number: int, folder: PeftFolder | None = None) -> Future[Adapter]:
        """Reads an adapter without registering its name, so that only the caller has it. Any thread may call this."""

        def work() -> Adapter:
            with _explained(source):
                return self._loader.read(source, number, folder or PeftFolder(source.path, self._hub))

        self._check(source, taken=[])
        # A thread that lived on would keep a second OpenMP team, which slows every step on a CPU.
        thread = ThreadPoolExecutor(1, "adapter")
        reading = thread.submit(work)
        thread.shutdown(wait=False)
        return reading

    def close(self) -> None:
        self._by_name.clear()

    def _check(self, source: AdapterSource, taken: Sequence[str]) -> None:
        name = source.name
        if not self.settings.enable_lora:
            raise InvalidRequest("adapters are off; start with --enable-lora, or with enable_lora=True for an LLM")
        if not (name.isprintable() and 0 < len(name) <= _MAX_NAME_LENGTH):
            raise InvalidRequest(f"an adapter's name has 1 to {_MAX_NAME_LENGTH} printable characters", "lora_name")
        if "," in name:
            raise InvalidRequest(
                "an adapter's name has no comma, since the metrics list names with commas", "lora_name"
            )
        if not (source.path and source.path.isprintable()):
            raise InvalidRequest("an adapter's path is a folder, or a name on Hugging Face", "lora_path")
        if name in self._model_names:
            raise InvalidRequest(f"{name!r} is the name of the model itself; choose another", "lora_name")
        if name in taken:
            cure = "choose another name, or replace it with load_inplace"
            raise InvalidRequest(f"an adapter named {name!r} has already been loaded; {cure}", "lora_name")


def _log_loaded(source: AdapterSource) -> None:
    log.info("Loaded the adapter %r from %r", source.name, source.path)


def _free_unused() -> None:
    """Frees the pinned memory of adapters that only finished requests still refer to.

    Those requests may linger in reference cycles, and the collector's thresholds do not count pinned memory. A server
    has frozen the objects that it made at start-up, so the collection is quick.
    """
    gc.collect()


@contextmanager
def _explained(source: AdapterSource) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        kind = UnknownAdapter if isinstance(error, AdapterMissing) else InvalidRequest
        raise kind(f"the adapter {source.name!r} cannot be loaded: {error}", "lora_path") from None


@contextmanager
def _at_startup() -> Iterator[None]:
    try:
        yield
    except (InvalidRequest, NotEnoughMemory) as error:
        raise StartupError(f"--lora-modules: {error}") from None
