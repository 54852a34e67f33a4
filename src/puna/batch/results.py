"""The output: a line of JSON for each result. It is also the whole record from which a job resumes."""

import hashlib
import logging
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO

import msgspec
from filelock import FileLock, Timeout

from puna.batch.requests import ID_PREFIX, Request
from puna.errors import RequestError
from puna.files import home, open_text, replacing, sync
from puna.server.dialects.common import new_id

log = logging.getLogger("puna")

_OPENING = '{"id":"' + ID_PREFIX


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Error(msgspec.Struct):
    code: str
    message: str


class Result(msgspec.Struct, omit_defaults=True):
    id: str
    custom_id: str | int | None
    response: Response | None
    error: Error | None
    unused_fields: tuple[str, ...] = ()


def refusal(request: Request) -> Result:
    assert request.problem
    return Result(request.id, request.custom_id, None, Error(*request.problem))


def answer(request: Request, status: int, body: bytes, unused: Sequence[str] = ()) -> Result:
    error = None
    if status != 200:
        stated = msgspec.json.decode(body)["error"]
        error = Error(stated["code"] or stated["type"], stated["message"])
    response = Response(status, new_id("req_"), msgspec.Raw(body))
    return Result(request.id, request.custom_id, response, error, tuple(unused))


def is_transient(status: int) -> bool:
    """Whether the fault was the server's, so that the same request may do better."""
    return status >= 500 or status in (408, 429)


class Results:
    """`failed` says of each finished request whether it ended in an error."""

    def __init__(self, file: BinaryIO, failed: dict[str, bool]) -> None:
        self._file = file
        self.failed = failed

    def add(self, result: Result) -> None:
        if result.id not in self.failed:
            self._file.write(msgspec.json.encode(result) + b"\n")
            self._file.flush()
            self.failed[result.id] = result.error is not None


@contextmanager
def resuming(path: Path, ids: Set[str], valid: Set[str] = frozenset()) -> Iterator[Results]:
    """Opens the output of a job whose lines have these ids, of which the `valid` ones are requests."""
    if path.exists() and not path.is_file():
        raise RequestError(f"{path} is not a regular file, and a job reads its output back; name one")
    with _alone(path):
        failed = _recover(path.resolve(), ids, valid) if path.exists() else {}
        with path.open("ab") as file:
            yield Results(file, failed)
        sync(path)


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


def _recover(path: Path, ids: Set[str], valid: Set[str]) -> dict[str, bool]:
    """Takes out a last line that was cut short, and the errors that no longer stand or are worth another try."""
    failed: dict[str, bool] = {}
    dropped: set[int] = set()
    line = "\n"
    with _reading(path) as file:
        for number, line in enumerate(file, 1):
            result = _result(line)
            if result and result.id in ids and _is_final(result, valid):
                failed[result.id] = result.error is not None
            elif result.error if result else not line.strip() or _cut_short(line):
                dropped.add(number)
            else:
                raise RequestError(f"line {number} of {path} is no result of this input; choose another output")
        appendable = line.endswith("\n") and file.encoding.startswith("utf-8")
    if dropped or not appendable:
        with replacing(path) as new, _reading(path) as old, new.open("w", encoding="utf-8", newline="") as kept:
            kept.writelines(line.rstrip() + "\n" for number, line in enumerate(old, 1) if number not in dropped)
    return failed


@contextmanager
def _reading(path: Path) -> Iterator[TextIOWrapper]:
    """An editor may have saved it in another encoding, and a kill may have cut a character in two."""
    try:
        with open_text(path, "surrogateescape") as file:
            yield file
    except UnicodeError as error:
        raise RequestError(f"{path} is damaged text, and no result of this input; choose another output") from error


def _is_final(result: Result, valid: Set[str]) -> bool:
    """A refused line can become a request without changing, as when `--model` is given or its duplicate is removed."""
    return not is_transient(result.response.status_code) if result.response else result.id not in valid


def _result(line: str) -> Result | None:
    try:
        result = msgspec.json.decode(line, type=Result)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return result if result.id.startswith(ID_PREFIX) else None


def _cut_short(line: str) -> bool:
    return not line.endswith("\n") and _OPENING.startswith(line[: len(_OPENING)])
