"""The input: a line of JSON for each request."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import msgspec

from puna.errors import RequestError
from puna.files import open_text
from puna.server.bodies import MAX_BODY
from puna.store.names import same

ID_PREFIX = "batch_req_"

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank")
_MOST_NAMED = 40  # of a line's unused fields
_LONGEST_NAME = 60


class _Named(msgspec.Struct):
    custom_id: str | int


class _Line(_Named):
    url: str
    body: dict[str, msgspec.Raw]
    method: str | None = None


class _Body(msgspec.Struct):
    model: str | None = None
    stream: bool | None = None


@dataclass
class Request:
    """`id` comes from the line's text and not its place, so a job can be resumed after lines were added or mended."""

    id: str
    custom_id: str | int | None = None
    url: str = ""
    body: bytes = b""
    unused: tuple[str, ...] = ()  # the line's fields beside its body that have no effect
    problem: tuple[str, str] | None = None  # a code and a message, if the line is no request


class Requests:
    """A job has one model: the one that is given, whatever the lines say, or else the first that they name."""

    def __init__(self, path: Path, model: str | None) -> None:
        if not path.is_file():
            raise RequestError(f"{path} is not a regular file, and a job reads its input twice; save it to one")
        self.path = path
        self.model = model
        self._overrides = model is not None

    def __iter__(self) -> Iterator[Request]:
        repeats = Counter[str]()
        taken = set[str | int]()
        for number, text in _lines(self.path):
            digest = hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=12).hexdigest()
            request = Request(f"{ID_PREFIX}{digest}_{repeats[digest]}")
            repeats[digest] += 1
            if problem := self._fill(request, text, taken):
                request.problem = problem[0], f"line {number} {problem[1]}"
            yield request

    def _fill(self, request: Request, text: str, taken: set[str | int]) -> tuple[str, str] | None:
        if len(text) > MAX_BODY:
            return "line_too_long", f"is longer than {MAX_BODY >> 20} MiB"
        try:
            request.custom_id = msgspec.json.decode(text, type=_Named).custom_id
            line = msgspec.json.decode(text, type=_Line)
            fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
            body = msgspec.json.decode(msgspec.json.encode(line.body), type=_Body)
        except UnicodeError:
            return "invalid_json_line", "is not UTF-8 text; save the file as UTF-8"
        except msgspec.ValidationError as error:
            return "invalid_request", f"is not a request: {str(error)[:300]}".replace("`$.", "`")
        except (msgspec.DecodeError, RecursionError) as error:
            return "invalid_json_line", f"is not one whole JSON object: {error}"
        if not (url := _route(line)):
            return "invalid_request", f"is not a POST to one of {', '.join(_ROUTES)}"
        if line.custom_id in taken:
            return "duplicate_custom_id", "has the custom_id of an earlier line"
        if body.stream:
            return "invalid_request", "asks for a stream, which a batch cannot give; leave out stream"
        self.model = self.model or body.model
        if not (self._overrides or body.model):
            return "missing_model", "names no model; set body.model, or give --model"
        if not self._overrides and not same(body.model or "", self.model or ""):
            return "mismatched_model", "names another model than the first request; give each model its own job"
        taken.add(line.custom_id)
        request.url = url
        request.body = msgspec.json.encode({**line.body, "model": self.model})
        unused = [name[:_LONGEST_NAME] for name in fields if name not in _Line.__struct_fields__]
        request.unused = tuple(unused[:_MOST_NAMED])
        return None


def _route(line: _Line) -> str | None:
    """Files that were written for Azure leave out /v1."""
    path = "/v1/" + line.url.strip("/").removeprefix("v1/")
    return path if path in _ROUTES and (line.method or "POST").upper() == "POST" else None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers. Of one that is too long, only enough is kept to tell."""
    with open_text(path, "surrogateescape") as file:
        for number, line in enumerate(iter(lambda: _read_line(file, path), ""), 1):
            if number == 1 and "\0" in line:
                raise RequestError(f"{path} is not UTF-8 text; save it as UTF-8")
            rest = line
            while rest and not rest.endswith("\n"):
                rest = _read_line(file, path)
            if text := line if len(line) > MAX_BODY + 1 else line.strip():
                yield number, text


def _read_line(file: TextIO, path: Path) -> str:
    try:
        return file.readline(MAX_BODY + 2)
    except UnicodeDecodeError as error:  # Only in UTF-8 can bad bytes be kept for their own line to refuse.
        raise RequestError(f"{path} is damaged {error.encoding} text; save it as UTF-8") from error
