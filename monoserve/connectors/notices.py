"""Logs warnings that every request would repeat, each at most once in 10 s."""

import logging
import time

log = logging.getLogger(__name__)

_AGAIN_S = 10


class Notices:
    def __init__(self) -> None:
        self._recent: dict[str, float] = {}

    def warn(self, message: str) -> None:
        now = time.monotonic()
        self._recent = {text: at for text, at in self._recent.items() if now < at + _AGAIN_S}
        if message not in self._recent:
            self._recent[message] = now
            log.warning("%s", message)
