"""Downloads blobs, from where an earlier try stopped."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]  # Of whichever HTTP client it uses.

from puna.errors import ModelFileError, ModelNotFoundError, ResourceError
from puna.store import blobs
from puna.store.blobs import Part
from puna.store.manifest import Layer
from puna.store.progress import Event, Report

Response = Any
Open = Callable[[dict[str, str]], AbstractContextManager[Response]]  # a successful GET, given more headers

SECONDS = 30


class NetworkError(ModelNotFoundError):
    """The other end could not be reached, or stopped answering."""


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
            yield response
    except errors.OfflineModeIsEnabled as error:
        raise NetworkError("the network is switched off; unset HF_HUB_OFFLINE") from error
    except HTTPError as error:
        reason = str(error) or type(error).__name__
        raise NetworkError(f"the connection to {urlsplit(url).hostname} failed ({reason}); try again") from error


def body(response: Response, limit: int) -> bytes:
    data = bytearray()
    for chunk in response.iter_bytes():
        data += chunk
        if len(data) > limit:
            raise ModelFileError(f"{response.url.host} sent more than the {limit} bytes that were expected at most")
    return bytes(data)


def download(layer: Layer, open: Open, nearby: Iterable[Path], report: Report) -> Part:
    """`nearby` are files of other programs that may hold the same bytes."""

    def supply() -> None:
        with blobs.locked(layer.digest, report), blobs.disk():
            if blobs.present(layer):
                return
            for file in nearby:
                with suppress(OSError):
                    if blobs.measure(file, report) == layer.digest:
                        blobs.link(file, blobs.path(layer.digest))
                        return
            _download(layer, open, report)

    return Part(layer, supply)


def pulling(layer: Layer, completed: int) -> Event:
    return Event(f"pulling {layer.digest[7:19]}", layer.digest, layer.size, completed)


def _download(layer: Layer, open: Open, report: Report) -> None:
    target = blobs.made_room_for(blobs.path(layer.digest))
    partial = target.with_name(f"{target.name}-partial")
    partial.touch()
    if (needed := layer.size - partial.stat().st_size) > (free := shutil.disk_usage(partial).free):
        raise ResourceError(f"the download needs {needed:,} bytes, but {free:,} are free; make room or set PUNA_HOME")
    while (start := partial.stat().st_size) < layer.size:
        try:
            _append(layer, partial, start, open, report)
        except NetworkError:
            if partial.stat().st_size <= start:
                raise
    if blobs.measure(partial, lambda event: report(Event("verifying sha256 digest"))) != layer.digest:
        partial.unlink()
        raise ModelFileError(f"the download of {layer.digest} was damaged, and has been discarded; pull it again")
    partial.replace(target)


def _append(layer: Layer, partial: Path, start: int, open: Open, report: Report) -> None:
    report(pulling(layer, start))
    with open({"Range": f"bytes={start}-"} if start else {}) as response, partial.open("ab") as stream:
        if response.status_code != 206:  # it sends the whole file
            start = stream.truncate(stream.seek(0))
        for chunk in blobs.reported(response.iter_bytes(), pulling(layer, start), report):
            stream.write(chunk)
            if stream.tell() > layer.size:
                break
        blobs.settle(stream)
        if stream.tell() < layer.size:
            raise NetworkError(f"{response.url.host} sent only a part of {layer.digest}; try again")
