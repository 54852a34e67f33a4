"""Asks a running server, puna's or Ollama's, through Ollama's API."""

import http.client
import os
from contextlib import closing, suppress
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import SplitResult, urlsplit

import msgspec

from puna.errors import PunaError, RequestError

T = TypeVar("T")

_PORT, _SECONDS, _MAX_ANSWER = 11434, 60, 1 << 24
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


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


class _Answer(msgspec.Struct):
    models: list[Running]


def running() -> list[Running]:
    return _ask("/api/ps", _Answer).models


def unload(name: str) -> None:
    _ask("/api/generate", dict, {"model": name, "keep_alive": 0, "stream": False})


def server_address() -> tuple[SplitResult, str, int]:
    """OLLAMA_HOST, with its host and port. As for Ollama, a scheme brings its own default port."""
    text = os.environ.get("OLLAMA_HOST", "").strip().strip("\"'")
    bare_ipv6 = text.count(":") > 1 and "[" not in text and "/" not in text
    try:
        url = urlsplit(text if "://" in text else f"//[{text}]" if bare_ipv6 else f"//{text}")
        port = {"": _PORT, "http": 80, "https": 443}[url.scheme] if url.port is None else url.port
    except (ValueError, KeyError) as error:
        raise RequestError(f"OLLAMA_HOST is {text!r}; write it as HOST, HOST:PORT or a URL") from error
    return url, url.hostname or "127.0.0.1", port


def _ask(path: str, answer: type[T], body: dict[str, Any] | None = None) -> T:
    """No proxy is used and no redirect is followed, so the key goes to that server alone."""
    url, host, port = server_address()
    connect = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("PUNA_ADMIN_KEY") or os.environ.get("PUNA_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    try:
        with closing(connect(_ANY_ADDRESS.get(host, host), port, timeout=_SECONDS)) as connection:
            method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
            connection.request(method, url.path.rstrip("/") + path, content, headers)
            response = connection.getresponse()
            text = response.read(_MAX_ANSWER)
    except (OSError, http.client.HTTPException) as error:
        raise PunaError(
            f"no server answers at {host}:{port}; start one with `puna serve`, or set OLLAMA_HOST"
        ) from error
    with suppress(msgspec.DecodeError, KeyError):
        if response.status == 200:
            return msgspec.json.decode(text, type=answer)
        raise PunaError(msgspec.json.decode(text, type=dict)["error"])
    raise PunaError(f"the server at {host}:{port} answered {response.status}, and not as Ollama's API does")
