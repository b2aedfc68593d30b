"""Every failure in OpenAI's shape."""

import logging
from typing import Any

from aiohttp import web

from monoserve.core.errors import EngineStopped, GenerationFailed, InvalidRequest

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 * 2**20

_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_CURES = {
    404: "no such route; the OpenAI routes are under /v1",
    405: "this route does not take that method",
    413: f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB; send less",
}


class UnknownModel(InvalidRequest):
    pass


class Unauthorized(InvalidRequest):
    pass


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    message, field = str(error), None
    if isinstance(error, InvalidRequest):
        status, field = {UnknownModel: 404, Unauthorized: 401}.get(type(error), 400), error.field
    elif isinstance(error, web.HTTPException):
        status, message = error.status, _CURES.get(error.status, error.reason)
    elif isinstance(error, web.RequestPayloadError):
        status, message = 400, "the body could not be read; check its Content-Encoding and Transfer-Encoding"
    elif isinstance(error, EngineStopped):
        status = 503
    elif isinstance(error, GenerationFailed):
        status = 500
    else:
        log.error("A request failed", exc_info=error)
        status, message = 500, "the server failed on this request; its log has the cause"
    kind = _TYPES.get(status, "BadRequestError")
    return status, {"error": {"message": message, "type": kind, "param": field, "code": status}}
