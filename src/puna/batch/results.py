"""The output: a line of JSON for each result. It is also the whole record from which a job resumes."""

import hashlib
import logging
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec
from filelock import FileLock, Timeout

from puna.batch.requests import ID_PREFIX, Request
from puna.errors import RequestError
from puna.files import home, replacing
from puna.server.dialects.common import new_id

log = logging.getLogger("puna")

_OPENING = b'{"id":"' + ID_PREFIX.encode()


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Error(msgspec.Struct):
    code: str
    message: str


class Result(msgspec.Struct):
    id: str
    custom_id: str | None
    response: Response | None
    error: Error | None


def refusal(request: Request) -> Result:
    assert request.problem
    return Result(request.id, request.custom_id, None, Error(*request.problem))


def answer(request: Request, status: int, body: bytes) -> Result:
    error = None
    if status != 200:
        stated = msgspec.json.decode(body)["error"]
        error = Error(stated["code"] or stated["type"], stated["message"])
    return Result(request.id, request.custom_id, Response(status, new_id("req_"), msgspec.Raw(body)), error)


class Results:
    """`failed` says of each finished request whether it ended in an error."""

    def __init__(self, file: BinaryIO, failed: dict[str, bool]) -> None:
        self._file, self.failed = file, failed

    def add(self, result: Result) -> None:
        if result.id not in self.failed:
            self._file.write(msgspec.json.encode(result) + b"\n")
            self._file.flush()
            self.failed[result.id] = result.error is not None


@contextmanager
def resuming(path: Path, ids: Set[str]) -> Iterator[Results]:
    """Opens the output of a job whose requests have these ids."""
    if path.exists() and not path.is_file():
        raise RequestError(f"{path} is not a regular file, and a job reads its output back; name one")
    with _alone(path):
        failed = _recover(path.resolve(), ids) if path.exists() else {}
        with path.open("ab") as file:
            yield Results(file, failed)


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    lock = FileLock(home() / "locks" / hashlib.sha256(bytes(path.resolve())).hexdigest(), blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise RequestError(f"another job is writing {path}; wait for it, or choose another output") from error
    except OSError as error:  # such as a home that is read-only
        log.warning("cannot lock %s (%s), so start no second job on it", path, error.strerror)
    try:
        yield
    finally:
        lock.release()


def _recover(path: Path, ids: Set[str]) -> dict[str, bool]:
    """Takes out a last line that was cut short, and the errors of lines that have since been mended or removed."""
    failed: dict[str, bool] = {}
    dropped: set[int] = set()
    line = b"\n"
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            result = _result(line)
            if result and result.id in ids:
                failed[result.id] = result.error is not None
            elif result.error if result else not line.strip() or _cut_short(line):
                dropped.add(number)
            else:
                raise RequestError(f"line {number} of {path} is no result of this input; choose another output")
    if dropped or not line.endswith(b"\n"):
        with replacing(path) as new, path.open("rb") as old, new.open("wb") as file:
            file.writelines(line.rstrip() + b"\n" for number, line in enumerate(old, 1) if number not in dropped)
    return failed


def _result(line: bytes) -> Result | None:
    try:
        result = msgspec.json.decode(line.decode("utf-8-sig"), type=Result)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return result if result.id.startswith(ID_PREFIX) else None


def _cut_short(line: bytes) -> bool:
    return not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)])
