"""The failures that only a server has, and the HTTP status of every failure."""

import logging
import traceback

from puna.errors import (
    ModelFileError,
    ModelNotFoundError,
    PunaError,
    RequestError,
    ResourceError,
    UnsupportedError,
)

log = logging.getLogger("puna.server")


class UnauthorizedError(PunaError):
    """The request has no valid key."""


class ForbiddenError(PunaError):
    """The request comes from the wrong place, or its key lacks the right."""


class NoRouteError(PunaError):
    """The path leads nowhere."""


class MethodError(PunaError):
    """The path is for another method."""


class TooLargeError(PunaError):
    """The request is larger than a limit, or than the memory allows."""


class SlowError(PunaError):
    """The body does not arrive in time."""


class BusyError(PunaError):
    """The queue is full, or memory is taken."""


class InternalError(PunaError):
    """A model's process ended, or puna has a fault."""


_STATUSES = {
    RequestError: 400,
    UnsupportedError: 400,
    UnauthorizedError: 401,
    ForbiddenError: 403,
    ModelNotFoundError: 404,
    NoRouteError: 404,
    MethodError: 405,
    SlowError: 408,
    TooLargeError: 413,
    ModelFileError: 422,
    BusyError: 503,
    ResourceError: 503,
}


def status_of(error: PunaError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def expected(error: Exception) -> PunaError:
    """The error to tell a client. A fault is logged without its message, which could quote a prompt."""
    if isinstance(error, PunaError):
        return error
    if isinstance(error, MemoryError):
        return ResourceError("the server ran out of memory; send less at once or use a smaller model")
    log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return InternalError(f"puna failed with {type(error).__name__}; the server's log says where")
