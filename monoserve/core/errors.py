"""Errors that a user is meant to read. Each message says what is wrong and what to do."""

BAD_LOGITS = "the model's logits were not finite for this request; if it runs in float16, try --dtype bfloat16"
NO_TOKEN_LEFT = (  # the sampler reports both causes alike
    "no token was left to sample: allowed_token_ids or bad_words forbade all that the other settings allowed, so "
    "loosen them. Less likely, the model's logits were not finite"
)


class StartupError(Exception):
    """The settings or the checkpoint cannot be served."""


class AdapterMissing(StartupError):
    """There is no adapter at that path."""


class InvalidRequest(ValueError):
    """A request is refused, before any work is done for it."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class PromptTooLong(InvalidRequest):
    """A prompt leaves no room in the context."""

    def __init__(self, length: int, limit: int, field: str, is_exact: bool = True) -> None:
        """Unless `is_exact`, `length` is a lower bound: a text that is far too long is not tokenised to its end."""
        context = f"This model's maximum context length is {limit} tokens"  # clients look for these words
        has = f"{length}, which leaves no room for a reply" if is_exact else "more than that"
        super().__init__(f"{context}, and the prompt has {has}; shorten it", field)
        self.length, self.limit, self.is_exact = length, limit, is_exact

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.length, self.limit, self.field, self.is_exact)  # for a script's worker processes


class BadImage(InvalidRequest):
    """One of a request's images is refused. The message is its name and then `problem`, such as "is empty"."""

    def __init__(self, name: str, problem: str, field: str | None) -> None:
        super().__init__(f"{name} {problem}", field)
        self.name, self.problem = name, problem

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.name, self.problem, self.field)


class UnknownAdapter(InvalidRequest):
    """The adapter that a request names is not loaded."""


class NoTokenLeft(InvalidRequest):
    """A request's bans came to forbid every token during generation. Other requests are not affected."""


class Busy(Exception):
    """A request is refused because the server is full. It may be retried."""


class Abandoned(Exception):
    """Work on a thread has stopped, because its client has disconnected."""


class GenerationFailed(Exception):
    """An admitted request could not be finished. Other requests are not affected."""


class GrammarFailed(Exception):
    """A request's grammar compiled, but failed during generation. Other requests are not affected."""


class TransferFailed(Exception):
    """A request's KV could not be read from a peer, and the policy forbids recomputing it.

    Other requests are not affected.
    """


class PeerError(Exception):
    """A prefill server did not deliver what was asked of it. A later attempt may succeed."""


class SaveFailed(Exception):
    """A request's hidden states could not be saved, and its partial files are removed.

    Other requests are not affected.
    """


class DiskFull(SaveFailed):
    pass


class WrongState(RuntimeError):
    """A call is invalid in the current state, such as waiting for output while the engine sleeps.

    Nothing has changed.
    """


class NotEnoughMemory(RuntimeError):
    """A sleep or a wake ran out of memory, and has been rolled back."""


class ProfileFailed(RuntimeError):
    """A profile could not be recorded or written. The engine keeps running."""


class EngineStopped(Exception):
    """The engine has shut down or failed, and will finish no more requests."""
