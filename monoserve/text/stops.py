"""Stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Finds stop strings in streamed text, however it is split.

    Only a tail that could begin a stop string is held back.
    """

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self._matched = [0] * len(stops)  # the length of each stop string's prefix that the held text ends with

    def add(self, piece: str, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is now safe to send, and the stop string that matched, if any."""
        text = self._held + piece
        firsts = [(len(self._held) - matched, stop) for matched, stop in zip(self._matched, self._stops, strict=True)]
        if may_stop:
            # The stop that ends first wins, and then the longest.
            found = [(text.find(stop, first), stop) for first, stop in firsts]
            if matches := [(start + len(stop), start, stop) for start, stop in found if start >= 0]:
                end, start, stop = min(matches)
                self._held = ""
                return text[: end if self._include_stop else start], stop
        self._matched = [len(text) - _partial_start(text, stop, first) for first, stop in firsts]
        safe = len(text) - max(self._matched)
        self._held = text[safe:]
        return text[:safe], None

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_start(text: str, stop: str, first: int) -> int:
    """Returns the start of the longest suffix of `text` that is a proper prefix of `stop`."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, first))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
