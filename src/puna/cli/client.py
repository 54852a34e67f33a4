"""Asks a running server, puna's or Ollama's, through Ollama's API."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Generic, TypeVar
from urllib.parse import SplitResult, urlsplit

import msgspec

from puna.errors import ModelNotFoundError, PunaError, RequestError
from puna.store import ProgressEvent, Recipe
from puna.store.progress import SUCCESS, Report

if TYPE_CHECKING:
    import httpx2

T = TypeVar("T")
Body = dict[str, Any] | BinaryIO | None

_PORT = 11434
_TIMEOUT_SECONDS = 600
_MAX_ANSWER = 1 << 26
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Listed(msgspec.Struct):
    name: str
    digest: str
    size: int
    modified: datetime = msgspec.field(name="modified_at")
    origin: str = "server"


class Running(msgspec.Struct):
    name: str
    digest: str
    size: int
    expires_at: datetime
    size_vram: int = 0
    context_length: int = 0

    @property
    def processor(self) -> str:
        share = round(100 * self.size_vram / max(1, self.size))
        return {0: "100% CPU", 100: "100% GPU"}.get(share, f"{100 - share}%/{share}% CPU/GPU")


class _Details(msgspec.Struct):
    parameter_size: str = ""
    quantization_level: str = ""


class Shown(msgspec.Struct):
    details: _Details
    license: str = ""
    modelfile: str = ""
    parameters: str = ""
    system: str = ""
    template: str = ""
    requires: str = ""
    capabilities: list[str] = []
    model_info: dict[str, Any] = {}
    tensors: list[dict[str, Any]] = []


class _Models(msgspec.Struct, Generic[T]):
    models: list[T]


class _Status(msgspec.Struct):
    status: str = ""
    digest: str = ""
    total: int = 0
    completed: int = 0
    error: str = ""


def is_named() -> bool:
    """Whether OLLAMA_HOST is set, so that commands such as `pull` go to that server instead of the local store."""
    return bool(_setting())


def models() -> list[Listed]:
    return _ask("GET", "/api/tags", _Models[Listed]).models


def running() -> list[Running]:
    return _ask("GET", "/api/ps", _Models[Running]).models


def show(name: str, *, verbose: bool = False) -> Shown:
    return _ask("POST", "/api/show", Shown, {"model": name, "verbose": verbose})


def unload(name: str) -> None:
    _send("POST", "/api/generate", {"model": name, "keep_alive": 0, "stream": False})


def copy(source: str, destination: str) -> None:
    _send("POST", "/api/copy", {"source": source, "destination": destination})


def delete(name: str) -> None:
    _send("DELETE", "/api/delete", {"model": name})


def pull(name: str, progress: Report, insecure: bool = False) -> None:
    _follow("/api/pull", {"model": name, "insecure": insecure}, progress)


def push(name: str, progress: Report, insecure: bool) -> None:
    _follow("/api/push", {"model": name, "insecure": insecure}, progress)


def upload(file: Path, digest: str) -> None:
    try:
        _send("HEAD", f"/api/blobs/{digest}")
    except ModelNotFoundError:
        with file.open("rb") as stream:
            _send("POST", f"/api/blobs/{digest}", stream)


def create(name: str, recipe: Recipe, progress: Report) -> None:
    if recipe.base:
        try:
            show(recipe.base)
        except ModelNotFoundError:
            pull(recipe.base, progress)
    renamed = {"base": "from", "licenses": "license"}
    fields = {renamed.get(field, field): value for field, value in asdict(recipe).items() if value}
    _follow("/api/create", fields | {"model": name}, progress)


def _setting() -> str:
    return os.environ.get("OLLAMA_HOST", "").strip().strip("\"'")


def server_address() -> tuple[SplitResult, str, int]:
    """OLLAMA_HOST, with its host and port. As for Ollama, a scheme brings its own default port."""
    text = _setting()
    bare_ipv6 = text.count(":") > 1 and "[" not in text and "/" not in text
    try:
        url = urlsplit(text if "://" in text else f"//[{text}]" if bare_ipv6 else f"//{text}")
        port = {"": _PORT, "http": 80, "https": 443}[url.scheme] if url.port is None else url.port
    except (ValueError, KeyError) as error:
        raise RequestError(f"OLLAMA_HOST is {text!r}; write it as HOST, HOST:PORT or a URL") from error
    return url, url.hostname or "127.0.0.1", port


def server_url() -> str:
    url, host, port = server_address()
    host = _ANY_ADDRESS.get(host, host)
    return f"{url.scheme or 'http'}://{f'[{host}]' if ':' in host else host}:{port}{url.path.rstrip('/')}"


def api_key() -> str:
    """The key for using models, which may not manage them."""
    return _checked_key(os.environ.get("PUNA_API_KEY", ""))


def connect(url: str, key: str, timeout: float | None) -> "httpx2.Client":
    """No proxy is used and no redirect is followed, so the key goes to that server alone."""
    import httpx2  # only here, since the commands that use the local store also import this module

    headers = {b"Accept-Encoding": b"identity"}
    if key:
        headers[b"Authorization"] = f"Bearer {key}".encode()
    verify = httpx2.create_ssl_context() if url.startswith("https:") else False  # loading certificates takes 20 ms
    return httpx2.Client(
        base_url=url, headers=headers, timeout=timeout, verify=verify, trust_env=False, follow_redirects=False
    )


def _ask(method: str, path: str, answer: type[T], body: Body = None) -> T:
    with _open(method, path, body) as response:
        return msgspec.json.decode(_body(response), type=answer)


def _send(method: str, path: str, body: Body = None) -> None:
    with _open(method, path, body):
        pass


def _follow(path: str, body: Body, progress: Report) -> None:
    """Report the progress events that a long job streams."""
    event = _Status()
    with _open("POST", path, body) as response:
        for line in _lines(response):
            if (event := msgspec.json.decode(line, type=_Status)).error:
                raise PunaError(event.error)
            progress(ProgressEvent(event.status, event.digest, event.total, event.completed))
    if event.status != SUCCESS.status:
        raise PunaError("the server stopped before the job was done; try again")


@contextmanager
def _open(method: str, path: str, body: Body) -> Iterator["httpx2.Response"]:
    """A successful response, whose body has not been read."""
    import httpx2

    _, host, port = server_address()
    key = _checked_key(os.environ.get("PUNA_ADMIN_KEY", "")) or api_key()
    headers = {"Content-Type": "application/json" if isinstance(body, dict) else "application/octet-stream"}
    content = msgspec.json.encode(body) if isinstance(body, dict) else body
    try:
        with (
            connect(server_url(), key, _TIMEOUT_SECONDS) as http,
            http.stream(method, path, content=content, headers=headers) as response,
        ):
            if response.status_code not in (200, 201):
                raise _refusal(response, f"{host}:{port}")
            yield response
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise PunaError(
            f"no server answers at {host}:{port}; start one with `puna serve`, or check OLLAMA_HOST"
        ) from error
    except msgspec.DecodeError as error:
        raise PunaError(f"the server at {host}:{port} does not answer as Ollama's API does: {error}") from error


def _lines(response: "httpx2.Response") -> Iterator[bytes]:
    """The library's own `iter_lines` would buffer a line of any length."""
    pending = bytearray()
    for chunk in response.iter_raw():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield bytes(pending + end)
            pending.clear()
        pending += rest
        if len(pending) > _MAX_ANSWER:
            break
    if pending:
        yield bytes(pending)


def _body(response: "httpx2.Response") -> bytearray:
    """One that is too long is cut off, and so fails to decode."""
    body = bytearray()
    for chunk in response.iter_raw():
        body += chunk
        if len(body) > _MAX_ANSWER:
            break
    return body


def _checked_key(key: str) -> str:
    """The key is checked here, since an HTTP library would quote it in its error."""
    if not key.strip().isprintable():
        raise RequestError("the key in PUNA_ADMIN_KEY or PUNA_API_KEY has a control character; remove it")
    return key.strip()


def _refusal(response: "httpx2.Response", place: str) -> PunaError:
    message = f"the server at {place} answered {response.status_code} {response.reason_phrase}"
    message += "; check PUNA_ADMIN_KEY" * (response.status_code in (401, 403))
    with suppress(msgspec.DecodeError):
        message = msgspec.json.decode(_body(response), type=_Status).error or message
    return ModelNotFoundError(message) if response.status_code == 404 else PunaError(message)
