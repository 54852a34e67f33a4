"""Downloads blobs over several connections, resuming where an earlier attempt stopped."""

import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Protocol

from puna.errors import ModelFileError, PunaError, ResourceError, UnsupportedError
from puna.files import sync_folder
from puna.store import blobs, transfer, weights
from puna.store.blobs import PendingLayer
from puna.store.manifest import MODEL, Layer
from puna.store.partial import PartialDownload, Range
from puna.store.progress import CancelledError, ProgressEvent, Report
from puna.store.transfer import NetworkError

CONNECTIONS = 8
HEAD_BYTES = 1 << 20  # Fetched first, to check the architecture and whether the server supports ranges.
SHORTEST_PIECE = 4 << 20
_LONGEST_PIECE = 128 << 20
_SECONDS_BETWEEN_SAVES = 5
_SECONDS_BEFORE_RECONNECTING = 0.5


class RemoteFile(Protocol):
    @property
    def parallel(self) -> bool:
        """Whether several connections would help, which is known after the first read."""

    def read(self, start: int, end: int) -> Generator[bytes, None, None]:
        """The bytes from `start`, which may stop before `end` or run past it."""


def blob(layer: Layer, connect: Callable[[], RemoteFile], nearby: Iterable[Path], report: Report) -> PendingLayer:
    """A layer whose blob is downloaded, unless one of the `nearby` files of other programs has the same bytes."""

    def supply() -> None:
        with blobs.locked(layer.digest, report), blobs.disk():
            if blobs.present(layer):
                return
            for file in nearby:
                with suppress(OSError):
                    if blobs.file_digest(file, report) == layer.digest:
                        blobs.link(file, blobs.path(layer.digest))
                        return
            _Download(layer, connect(), report).run()

    return PendingLayer(layer, supply)


def pulling(layer: Layer, completed: int) -> ProgressEvent:
    return ProgressEvent(f"pulling {layer.digest[7:19]}", layer.digest, layer.size, completed)


class _Download:
    """Threads fetch the pieces, while the caller's thread reports, saves the state and notices a cancellation."""

    def __init__(self, layer: Layer, remote: RemoteFile, report: Report) -> None:
        self._layer = layer
        self._remote = remote
        self._report = report
        self._partial = PartialDownload(blobs.path(layer.digest), layer.size)
        self._stopped = threading.Event()
        self._errors: list[Exception] = []

    def run(self) -> None:
        try:
            self._check_room()
            self._fetch(self._partial.take_head(HEAD_BYTES), 1)
            self._check_architecture()
            self._fetch_rest()
        except BaseException:
            self._stopped.set()
            with suppress(OSError, PunaError):  # The first error is the one to report.
                self._partial.close()
                self._partial.save()
            raise
        self._partial.close()
        self._partial.save()
        self._publish()

    def _check_room(self) -> None:
        needed = self._layer.size - self._partial.completed
        if needed > (free := shutil.disk_usage(self._partial.path).free):
            raise ResourceError(
                f"the download needs {needed:,} bytes, but {free:,} are free; make room or set PUNA_HOME"
            )

    def _check_architecture(self) -> None:
        if self._layer.media_type == MODEL:
            try:
                with self._partial.path.open("rb") as file:
                    weights.check_start(file.read(HEAD_BYTES))
            except UnsupportedError:
                self._partial.discard()
                raise

    def _fetch_rest(self) -> None:
        size = self._layer.size
        if self._remote.parallel:
            self._partial.divide(min(max(size // CONNECTIONS, SHORTEST_PIECE), _LONGEST_PIECE))
        self._fetch(self._partial.missing, CONNECTIONS if self._remote.parallel else 1)

    def _fetch(self, pieces: list[Range], connections: int) -> None:
        waiting = deque(piece for piece in pieces if piece.start < piece.end)
        # Nothing waits for these threads after a failure, since one may be blocked on a silent connection.
        threads = [
            threading.Thread(target=self._work, args=[waiting], name="puna download", daemon=True)
            for _ in range(min(connections, len(waiting)))
        ]
        self._report_progress()
        for thread in threads:
            thread.start()
        self._watch(threads)

    def _watch(self, threads: list[threading.Thread]) -> None:
        saved = time.monotonic()
        while threads and not self._errors:
            threads[0].join(blobs.SECONDS_BETWEEN_EVENTS)
            threads = [thread for thread in threads if thread.is_alive()]
            self._report_progress()
            if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                self._partial.save()
                saved = time.monotonic()
        if self._errors:
            raise self._errors[0]

    def _report_progress(self) -> None:
        """The end is reported only once, since it closes a progress bar."""
        if (completed := self._partial.completed) < self._layer.size:
            self._report(pulling(self._layer, completed))

    def _work(self, waiting: deque[Range]) -> None:
        try:
            while piece := _next(waiting):
                self._complete(piece)
        except Exception as error:
            self._errors.append(error)

    def _complete(self, piece: Range) -> None:
        """Download a range. A failed connection is retried for as long as the whole download makes progress."""
        while piece.start < piece.end:
            start = piece.start
            completed = self._partial.completed
            try:
                transfer.retrying(lambda: self._read(piece), self._check_stopped)
            except NetworkError:
                if piece.start == start:
                    self._stopped.wait(_SECONDS_BEFORE_RECONNECTING)
                if self._partial.completed == completed:
                    raise

    def _read(self, piece: Range) -> None:
        self._check_stopped()
        with closing(self._remote.read(piece.start, piece.end)) as chunks:
            for chunk in chunks:
                self._partial.write(piece, chunk)
                if piece.start == piece.end:
                    return
        raise NetworkError(f"only a part of {self._layer.digest} was sent; try again")

    def _check_stopped(self, _: ProgressEvent | None = None) -> None:
        if self._stopped.is_set():
            raise CancelledError("the download has stopped")

    def _publish(self) -> None:
        digest = self._layer.digest
        self._report(pulling(self._layer, self._layer.size))
        if (
            blobs.file_digest(self._partial.path, lambda _: self._report(ProgressEvent("verifying sha256 digest")))
            != digest
        ):
            self._partial.discard()
            raise ModelFileError(f"the download of {digest} was damaged, and has been discarded; pull it again")
        self._partial.path.replace(blobs.path(digest))
        self._partial.discard()
        sync_folder(self._partial.path.parent)


def _next(waiting: deque[Range]) -> Range | None:
    with suppress(IndexError):
        return waiting.popleft()
    return None
