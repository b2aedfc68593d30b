"""Maps every exception to an HTTP status and an error body, which by default has OpenAI's shape."""

import logging
import traceback
from collections.abc import Callable

from aiohttp import web

from monoserve.api.encoding import Json
from monoserve.core.errors import (
    Busy,
    DiskFull,
    EngineStopped,
    GenerationFailed,
    GrammarFailed,
    InvalidRequest,
    NotEnoughMemory,
    ProfileFailed,
    PromptTooLong,
    SaveFailed,
    TransferFailed,
    UnknownAdapter,
    WrongState,
)

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 128 * 2**20  # for a model that takes them. All that is over the other limit must be base64
_MAX_MESSAGE_LENGTH = 2000

ErrorShape = Callable[[Exception, int, str], Json]  # makes a body from an error, its status and its message

_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    408: "RequestTimeoutError",
    409: "ConflictError",
    500: "InternalServerError",
    501: "NotImplementedError",
    503: "ServiceUnavailableError",
    507: "InternalServerError",
}
_OVER_LIMIT = "the body is over the limit of {} MiB{}; send less"
_HINTS = {
    404: "no such route; /openapi.json lists them. An OpenAI client's base URL ends in /v1, and an Anthropic client's "
    "does not",
    405: "this route does not take that method",
    413: _OVER_LIMIT.format(MAX_BODY_BYTES // 2**20, ""),
}


class Unauthorized(InvalidRequest):
    pass


class Forbidden(InvalidRequest):
    pass


class NotFound(InvalidRequest):
    pass


class Stalled(InvalidRequest):
    pass


class TooLarge(InvalidRequest):
    pass


class BodyTooLarge(TooLarge):
    def __init__(self, limit: int, qualification: str = "") -> None:
        super().__init__(_OVER_LIMIT.format(limit // 2**20, qualification))


class NotOffered(InvalidRequest):
    pass


class NoRoom(Exception):
    pass


_STATUSES: dict[type[Exception], int] = {
    InvalidRequest: 400,
    GrammarFailed: 400,
    Unauthorized: 401,
    Forbidden: 403,
    NotFound: 404,
    UnknownAdapter: 404,
    Stalled: 408,
    WrongState: 409,
    TooLarge: 413,
    GenerationFailed: 500,
    ProfileFailed: 500,
    SaveFailed: 500,
    TransferFailed: 500,
    NotOffered: 501,
    Busy: 503,
    EngineStopped: 503,
    NotEnoughMemory: 503,
    DiskFull: 507,
    NoRoom: 507,
}


def is_disconnect(error: Exception, http: web.BaseRequest) -> bool:
    """Returns whether the error means that the client has disconnected.

    A write can fail that way before the handler is cancelled. Any other ConnectionError comes from a connector.
    """
    return isinstance(error, ConnectionError) and (not http.transport or http.transport.is_closing())


def drop_locals(error: BaseException | None) -> None:
    """Clears the locals in an error's traceback.

    They hold the request's memory, often in a reference cycle that only a full garbage collection would free.
    """
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def openai_error(error: Exception, status: int, message: str) -> Json:
    field = error.field if isinstance(error, InvalidRequest) else None
    kind, code = (
        _TYPES.get(status, "BadRequestError"),
        "context_length_exceeded" if isinstance(error, PromptTooLong) else status,
    )
    return {"error": {"message": message, "type": kind, "param": field and _fit(field), "code": code}}


def describe(error: Exception, shape: ErrorShape = openai_error) -> tuple[int, Json]:
    """Returns the HTTP status and the JSON body for an error."""
    message = str(error)
    if known := [_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES]:
        status = known[0]
    elif isinstance(error, web.HTTPException):
        status, message = error.status, _HINTS.get(error.status, error.reason)
    elif isinstance(error, web.RequestPayloadError):
        status, message = 400, "the body could not be read; check its Content-Encoding and Transfer-Encoding"
    else:
        log.error("A request failed", exc_info=error)
        status, message = 500, "the server failed on this request; its log has the cause"
    return status, shape(error, status, _fit(message))


def _fit(text: str) -> str:
    """Shortens a message and makes it valid UTF-8.

    A message may quote a client's text, which can be huge or contain raw bytes from a header or path.
    """
    if len(text) > _MAX_MESSAGE_LENGTH:  # keep the end too, which says how to fix the error
        text = f"{text[: _MAX_MESSAGE_LENGTH // 2]} ... {text[-_MAX_MESSAGE_LENGTH // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
