"""Times the phases of start-up, which follow one another. A process starts once, so the clock is a global."""

import time

_last_end = time.monotonic()
_seconds: dict[str, float] = {}


def end_phase(name: str) -> None:
    """Counts the time since the last phase ended, or since this module was imported, towards the phase `name`."""
    global _last_end
    start, _last_end = _last_end, time.monotonic()
    _seconds[name] = _seconds.get(name, 0) + _last_end - start


def phase_seconds() -> dict[str, float]:
    return dict(_seconds)
