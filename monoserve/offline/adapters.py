"""From the `lora_request` of a call to its adapters."""

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence

from monoserve.core.adapter import Adapter, AdapterSource, LoRARequest
from monoserve.core.errors import InvalidRequest, UnknownAdapter
from monoserve.engine.adapters import Adapters

_FIELD = "lora_request"


class RequestedAdapters:
    """Loads the adapters that `lora_request` names, and caches only the latest few.

    A trainer may ask for a new adapter at every step, and has no way to unload one.
    """

    def __init__(self, adapters: Adapters) -> None:
        self._adapters = adapters
        self._limit = adapters.settings.max_cpu_loras or adapters.settings.max_loras
        self._latest: OrderedDict[tuple[AdapterSource, int], Adapter] = OrderedDict()
        self._lock = threading.Lock()

    def resolve(self, asked: Sequence[LoRARequest | str | None]) -> list[Adapter | None]:
        """Returns the adapter for each entry. This blocks, and reads each distinct adapter at most once."""
        found = {each: self._find(each) for each in dict.fromkeys(asked) if each is not None}
        return [None if each is None else found[each] for each in asked]

    def close(self) -> None:
        self._latest.clear()

    def _find(self, asked: LoRARequest | str) -> Adapter:
        if isinstance(asked, str):
            if not (adapter := self._adapters.named(asked)):
                raise UnknownAdapter(f"lora_modules has no {asked!r}; to give a path, use a LoRARequest", _FIELD)
            return adapter
        key = AdapterSource(asked.lora_name, os.fspath(asked.lora_path)), asked.lora_int_id
        with self._lock:
            if asked.load_inplace or not (adapter := self._latest.get(key)):
                adapter = self._latest[key] = self._adapters.read(*key).result()
            self._latest.move_to_end(key)
            if len(self._latest) > self._limit:
                self._latest.popitem(last=False)
        return adapter


def check_lora_request(asked: object) -> LoRARequest | str | None:
    if asked is not None and not isinstance(asked, LoRARequest | str):
        raise InvalidRequest(f"{_FIELD} must be monoserve's LoRARequest, or a name, not {type(asked)}", _FIELD)
    return asked
