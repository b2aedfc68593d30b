"""What the device's slots for adapters hold, and which rows use one. The scheduler deals the slots out."""

from monoserve.core.adapter import Adapter
from monoserve.core.plan import Plan


class ResidentAdapters:
    def __init__(self) -> None:
        self._digests: dict[int, bytes] = {}  # by slot, once the steps in flight have landed
        self._rows: set[int] = set()

    def clear(self) -> None:
        """The slots hold garbage."""
        self._digests.clear()

    def admit(self, plan: Plan) -> dict[int, Adapter]:
        """Call it for every plan, in order. Returns what must be copied to which slot before that step."""
        copies = {}
        for arrival in plan.arrivals:
            if not (adapter := arrival.request.adapter):
                self._rows.discard(arrival.row)
                continue
            self._rows.add(arrival.row)
            if self._digests.get(arrival.adapter_slot) != adapter.id.digest:
                self._digests[arrival.adapter_slot], copies[arrival.adapter_slot] = adapter.id.digest, adapter
        return copies

    def is_adapted(self, plan: Plan) -> bool:
        return bool(self._rows) and not self._rows.isdisjoint(plan.rows)
