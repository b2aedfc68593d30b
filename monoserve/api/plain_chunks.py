"""Writes the chunks in the middle of a plain stream, which has one choice, no stop strings and no logprobs.

With hundreds of streams, a chunk's time goes into misses of the CPU's cache, one for each object that it reads. So
these chunks pass by the generation, the job and its deltas: the tokens go straight to an encoder that the reply made.
"""

from monoserve.api.event_stream import EventStream
from monoserve.api.reply import Reply, TokenEncoder
from monoserve.engine.generation import Generation

_MOST_TOKENS = 64  # of a reader that has fallen behind. More may be too large to encode on the event loop


class PlainChunks:
    __slots__ = ("_encode", "_stream", "_subscription", "_versions")

    def __init__(self, stream: EventStream, generation: Generation, encode: TokenEncoder) -> None:
        self._stream, self._encode = stream, encode
        [self._subscription], self._versions = generation.subscriptions, generation.weight_versions

    def write(self) -> bool:
        """Writes the new tokens. Returns False, and takes nothing, if their chunk would differ in more or must wait."""
        subscription = self._subscription
        is_alike = not subscription.finish_reason and subscription.mailbox.weight_versions is self._versions
        if not (is_alike and subscription.num_unread <= _MOST_TOKENS and self._stream.can_write_now(0)):
            return False
        self._stream.send(self._encode(subscription.take_tokens(subscription.mailbox.clear())))
        return True


def plain_chunks(stream: EventStream, generation: Generation, reply: Reply) -> PlainChunks | None:
    """Returns a writer for the chunks that follow the one just written, if the stream is plain."""
    job = reply.job
    is_plain = len(job.requests) == 1 and job.params.logprobs is None and not job.params.stop
    if is_plain and job.transcripts[0].num_tokens and (encode := reply.token_encoder()):
        return PlainChunks(stream, generation, encode)
    return None
