"""Errors that a user is meant to read. Each message says what is wrong and what to do."""

BAD_LOGITS = "the model's logits were not finite for this request; if it runs in float16, try --dtype bfloat16"


class StartupError(Exception):
    """The settings or the checkpoint cannot be served."""


class AdapterMissing(StartupError):
    """There is no adapter at that path."""


class InvalidRequest(ValueError):
    """A request is refused, before any work is done for it."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class UnknownAdapter(InvalidRequest):
    """The adapter that a request names is not there."""


class Busy(Exception):
    """A request is refused for now, and may be sent again."""


class Abandoned(Exception):
    """Work on a thread has stopped, because its client has left."""


class GenerationFailed(Exception):
    """An admitted request could not be finished. Others go on."""


class GrammarFailed(Exception):
    """A request's grammar compiled, but could not be followed to the end. Others go on."""


class TransferFailed(Exception):
    """A request's KV could not be had from a peer, and it is not to be computed here instead. Others go on."""


class SaveFailed(Exception):
    """A request's hidden states could not be saved, and nothing is left of them. Others go on."""


class DiskFull(SaveFailed):
    pass


class WrongState(RuntimeError):
    """A call makes no sense just now, as waiting does while the engine sleeps. Nothing has changed."""


class NotEnoughMemory(RuntimeError):
    """A sleep or a wake found too little memory, and has been undone."""


class ProfileFailed(RuntimeError):
    """A profile could not be recorded or written. The engine goes on."""


class EngineStopped(Exception):
    """The engine has shut down or died, and finishes nothing more."""
