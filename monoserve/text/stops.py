"""Stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Holds back only a tail that could still begin a stop string. The result does not depend on how text was cut."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def add(self, piece: str, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string that ended it, if one did."""
        text = self._held + piece
        if may_stop:
            # The stop that ends first wins, and then the longest. One that lies wholly in held text was passed over.
            found = [(text.find(stop, max(len(self._held) - len(stop) + 1, 0)), stop) for stop in self._stops]
            if matches := [(start + len(stop), start, stop) for start, stop in found if start >= 0]:
                end, start, stop = min(matches)
                self._held = ""
                return text[: end if self._include_stop else start], stop
        safe = min((_partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe], None

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_start(text: str, stop: str) -> int:
    """Where the longest tail of `text` starts that is a proper beginning of `stop`."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
