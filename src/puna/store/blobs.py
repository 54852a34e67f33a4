"""The content-addressed blob store. A blob appears only when it is complete and its SHA-256 has been checked."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO, NamedTuple

from puna.errors import ModelFileError, RequestError, ResourceError
from puna.files import home, replacing, sync, workspace
from puna.store.manifest import MAX_TEXT, WEIGHTS, Layer
from puna.store.permissions import PRIVATE_FILE, PRIVATE_FOLDER, keep_private
from puna.store.progress import ProgressEvent, Report

# Raise this when the layout changes, or when files converted earlier must be made again.
_VERSION = 1
CHUNK = 1 << 20
ABANDONED_SECONDS = 7 * 24 * 3600
SECONDS_BETWEEN_EVENTS = 0.1


class PendingLayer(NamedTuple):
    """A manifest's layer, and a function that puts its blob in the store if it is missing."""

    layer: Layer
    supply: Callable[[], None]

    def stored(self) -> Path:
        file = path(self.layer.digest)
        with disk():
            if not present(self.layer):
                self.supply()
            if file.exists() and not present(self.layer):
                raise ModelFileError(f"the blob {self.layer.digest} does not have the size that its manifest states")
        return file


def root() -> Path:
    return home() / "models" / f"v{_VERSION}"


def path(digest: str, folder: Path | None = None) -> Path:
    """Where a blob is, in puna's store or in another folder of the same layout."""
    return _joined(folder or root(), digest)


@lru_cache(4096)  # joining paths is half the work of listing models, which clients do often
def _joined(folder: Path, digest: str) -> Path:
    return folder / "blobs" / digest.replace(":", "-")


def present(layer: Layer, folder: Path | None = None) -> bool:
    file = path(layer.digest, folder)
    return file.is_file() and file.stat().st_size == layer.size


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def read_small(digest: str, folders: Iterable[Path]) -> bytes | None:
    """A blob that is not weights, from the first of these folders that has it whole."""
    for folder in folders:
        with suppress(OSError), path(digest, folder).open("rb") as stream:
            if digest_of(data := stream.read(MAX_TEXT)) == digest:
                return data
    return None


def file_digest(file: Path, report: Report) -> str:
    """A file's digest."""
    hasher = hashlib.sha256()
    for chunk in reported(read(file), ProgressEvent(f"hashing {file.name}", total=file.stat().st_size), report):
        hasher.update(chunk)
    return f"sha256:{hasher.hexdigest()}"


def read(file: Path, offset: int = 0) -> Iterator[bytes]:
    with file.open("rb") as stream:
        stream.seek(offset)
        yield from iter(lambda: stream.read(CHUNK), b"")


def reported(chunks: Iterable[bytes], start: ProgressEvent, report: Report) -> Iterator[bytes]:
    """Yield the chunks, and periodically report how many bytes have been consumed."""
    done = start.completed
    due = 0.0
    for chunk in chunks:
        yield chunk
        done += len(chunk)
        if time.monotonic() >= due or done == start.total:
            report(ProgressEvent(start.status, start.digest, start.total, done))
            due = time.monotonic() + SECONDS_BETWEEN_EVENTS


def write(digest: str, chunks: Iterable[bytes]) -> None:
    hasher = hashlib.sha256()
    with writing(path(digest)) as stream:
        for chunk in chunks:
            hasher.update(chunk)
            stream.write(chunk)
        if digest != f"sha256:{hasher.hexdigest()}":
            raise RequestError(f"the bytes given for {digest} have the digest sha256:{hasher.hexdigest()}")


def from_bytes(media_type: str, data: bytes) -> PendingLayer:
    layer = Layer(media_type, digest_of(data), len(data))
    return PendingLayer(layer, lambda: write(layer.digest, [data]))


def copied(layer: Layer, file: Path, report: Report) -> PendingLayer:
    """A layer whose blob is a copy of a user's file, since that file may change later."""
    start = ProgressEvent(f"copying {file.name}", layer.digest, layer.size)
    return PendingLayer(layer, lambda: write(layer.digest, reported(read(file), start, report)))


def linked(layer: Layer, file: Path) -> PendingLayer:
    """A layer whose blob is a hard link to an immutable file. Its owner and puna can each remove their own link."""
    if layer.media_type not in WEIGHTS:  # A system prompt or the like gets a private copy.
        return PendingLayer(layer, lambda: write(layer.digest, read(file)))
    return PendingLayer(layer, lambda: link(file, path(layer.digest)))


def link(source: Path, target: Path) -> None:
    """A hard link shares its permissions with the source, so they are left as they are."""
    with disk(), workspace(with_parents(target).parent) as folder:
        partial = folder / target.name
        try:
            os.link(source.resolve(), partial)
        except OSError:  # another file system, or another user's file
            shutil.copyfile(source, partial)
            sync(partial)
        partial.replace(target)


def point_to(source: Path, target: Path) -> None:
    """Symlink another program's file into the store, so that the program can still free its space."""
    with disk():
        with_parents(target)
        try:
            target.symlink_to(source.absolute())
        except OSError:  # Windows may not allow it, or another job has just made it.
            if not target.exists():
                link(source, target)


def with_parents(file: Path) -> Path:
    """Create the private parent folders of a file in the store, and return the file's path."""
    root().mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    keep_private(root())
    for folder in reversed(list(takewhile(lambda folder: not folder.is_dir(), file.parents))):
        folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
    return file


@contextmanager
def writing(file: Path) -> Iterator[BinaryIO]:
    with disk(), replacing(with_parents(file)) as partial:
        partial.touch(PRIVATE_FILE)
        with partial.open("wb") as stream:
            yield stream


@contextmanager
def disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = error.filename or root()
        raise ResourceError(f"cannot use {where}: {error.strerror or error}; make room or set PUNA_HOME") from error


@contextmanager
def locked(subject: str, report: Report | None = None) -> Iterator[None]:
    """Lock `subject` against other threads and processes, so that its work is done only once."""
    from filelock import FileLock, Timeout

    with disk():
        lock = FileLock(with_parents(root() / "locks" / hashlib.sha256(ascii(subject).encode()).hexdigest()[:32]))
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.25, poll_interval=0.01)
            except Timeout:
                if report:
                    report(ProgressEvent(f"waiting for another job on {subject}"))
    try:
        yield
    finally:
        lock.release()


@contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder on the store's file system."""
    with disk(), workspace(with_parents(root() / "scratch" / "file").parent) as folder:
        yield folder
