"""Writes the chunks in the middle of a plain stream, which differ only in their text.

With hundreds of streams, a chunk's time goes into misses of the CPU's cache, one for each object that it reads. So the
JSON around the text is taken from an ordinary chunk, and later chunks pass by the job and its parsers.
"""

from monoserve.api.encoding import GAP, Json, event, text_in_event
from monoserve.api.event_stream import EventStream
from monoserve.engine.generation import Generation
from monoserve.text.transcript import Transcript

_MOST_TOKENS = 64  # of a reader that has fallen behind. More may be too large to encode on the event loop


class PlainChunks:
    __slots__ = ("_head", "_stream", "_subscription", "_tail", "_transcript", "_versions")

    def __init__(
        self,
        stream: EventStream,
        generation: Generation,
        transcript: Transcript,
        example: Json,
        place: tuple[Json, str],
    ) -> None:
        """`example` is an event that has been written, and `place` the object and the key that have its text."""
        self._stream, self._transcript = stream, transcript
        [self._subscription], self._versions = generation.subscriptions, generation.weight_versions
        holder, key = place
        holder[key] = GAP
        self._head, self._tail = event(example).split(bytes(GAP))

    def write(self) -> bool:
        """Writes the new tokens. Returns False, and takes nothing, if their chunk would differ in more or must wait."""
        subscription = self._subscription
        is_alike = not subscription.finish_reason and subscription.mailbox.weight_versions is self._versions
        if not (is_alike and subscription.num_unread <= _MOST_TOKENS and self._stream.can_write_now(0)):
            return False
        text = self._transcript.pass_through(subscription.take_tokens(subscription.mailbox.clear()))
        self._stream.send(self._head + text_in_event(text) + self._tail)
        return True
