"""HTTP requests to Hugging Face and to registries, and the ways in which they fail."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import urlsplit

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]  # Of whichever HTTP client it uses.

from puna.errors import ModelFileError, ModelNotFoundError
from puna.store.blobs import SECONDS_BETWEEN_EVENTS
from puna.store.progress import ProgressEvent, Report

T = TypeVar("T")
Response = Any
Open = Callable[[dict[str, str]], AbstractContextManager[Response]]  # a successful GET, given more headers

SECONDS = 30
_RETRIES = 6
_LONGEST_WAIT = 300  # seconds


class NetworkError(ModelNotFoundError):
    """The other end could not be reached, or stopped answering."""


class RemoteBusyError(NetworkError):
    """The other end asks for the request to be made again later."""

    def __init__(self, message: str, seconds: float | None = None) -> None:
        super().__init__(message)
        self.seconds = seconds


@contextmanager
def request(
    method: str, url: str, headers: dict[str, str], content: Iterable[bytes] | None = None
) -> Iterator[Response]:
    """A streamed response. The client drops credentials when a redirect leaves their origin."""
    headers = {"Accept-Encoding": "identity", **headers}
    try:
        with huggingface_hub.get_session().stream(
            method, url, headers=headers, content=content, timeout=SECONDS, follow_redirects=content is None
        ) as response:
            check_not_busy(response)
            yield response
    except errors.OfflineModeIsEnabled as error:
        raise NetworkError("the network is switched off; unset HF_HUB_OFFLINE") from error
    except HTTPError as error:
        reason = str(error) or type(error).__name__
        raise NetworkError(f"the connection to {urlsplit(url).hostname} failed ({reason}); try again") from error


def check_not_busy(response: Response) -> None:
    seconds = _retry_after(response.headers.get("Retry-After", ""))
    if response.status_code == 429 or (response.status_code == 503 and seconds is not None):
        when = f"in {seconds:.0f} seconds" if seconds else "later"
        raise RemoteBusyError(
            f"{response.url.host} answered {response.status_code}, as it is busy; try again {when}", seconds
        )


def _retry_after(header: str) -> float | None:
    """The header is a number of seconds or a date."""
    if header.isdecimal():
        return float(header)
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(header).timestamp() - time.time())
    return None


def retrying(call: Callable[[], T], report: Report) -> T:
    """Make a call again while the other end is busy, after the time that it names or else an exponential backoff."""
    for attempt in range(_RETRIES):
        try:
            return call()
        except RemoteBusyError as error:
            seconds = 2**attempt if error.seconds is None else error.seconds
            if seconds > _LONGEST_WAIT:
                raise
        _pause(seconds, report)
    return call()


def _pause(seconds: float, report: Report) -> None:
    """Wait in short steps, since a job is cancelled through its reports."""
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        report(ProgressEvent("waiting for the server, which is busy"))
        time.sleep(min(left, SECONDS_BETWEEN_EVENTS))


def fetch(open: Callable[[], AbstractContextManager[Response]], limit: int, report: Report) -> bytes:
    """The whole of a small file."""

    def once() -> bytes:
        with open() as response:
            return body(response, limit)

    return retrying(once, report)


def body(response: Response, limit: int) -> bytes:
    data = bytearray()
    for chunk in response.iter_bytes():
        data += chunk
        if len(data) > limit:
            raise ModelFileError(f"{response.url.host} sent more than the {limit} bytes that were expected at most")
    return bytes(data)


class HttpFile:
    """A file whose parts are read with range requests."""

    def __init__(self, open: Open, size: int) -> None:
        self._open = open
        self._size = size
        self.parallel = True

    def read(self, start: int, end: int) -> Generator[bytes, None, None]:
        last = end - 1 if end < self._size else ""
        with self._open({"Range": f"bytes={start}-{last}"} if end - start < self._size else {}) as response:
            self.parallel = response.status_code == 206
            skipped = 0 if self.parallel else start  # A server that has no ranges sends the whole file.
            for chunk in response.iter_bytes():
                yield chunk[skipped:]
                skipped = max(0, skipped - len(chunk))
