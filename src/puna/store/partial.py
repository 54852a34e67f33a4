"""A blob that is being downloaded: a file that several threads write, and a record of the ranges that it lacks."""

import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from puna.files import sync
from puna.store import blobs
from puna.store.permissions import PRIVATE_FILE


class Range(msgspec.Struct, array_like=True):
    """A missing range of bytes. Its start advances as it is written."""

    start: int
    end: int


class _Record(msgspec.Struct, kw_only=True):
    version: int = 1
    missing: list[Range]


class PartialDownload:
    """A partial download. If it has no record of ranges, it was written in order and lacks only its end."""

    def __init__(self, target: Path, size: int) -> None:
        self.path = blobs.with_parents(target.with_name(f"{target.name}-partial"))
        self._record = target.with_name(f"{target.name}-partial.json")
        self._size = size
        self._lock = threading.Lock()
        self.path.touch(PRIVATE_FILE)
        self.missing = self._recorded() if self._record.exists() else [Range(min(size, self.path.stat().st_size), size)]
        self._file = self.path.open("r+b")

    def _recorded(self) -> list[Range]:
        with suppress(ValueError):
            missing = msgspec.json.decode(self._record.read_bytes(), type=_Record).missing
            if self.path.stat().st_size and all(0 <= each.start <= each.end <= self._size for each in missing):
                return missing
        return [Range(0, self._size)]

    @property
    def completed(self) -> int:
        return self._size - sum(each.end - each.start for each in self.missing)

    def take_head(self, length: int) -> list[Range]:
        """Make the first missing bytes a piece of their own."""
        for first in self.missing[:1]:
            head = Range(first.start, min(first.start + length, first.end))
            self.missing = [head, Range(head.end, first.end), *self.missing[1:]]
        return self.missing[:1]

    def divide(self, longest: int) -> None:
        """Cut the missing ranges into pieces, which may then be written in any order."""
        self.missing = [
            Range(start, min(start + longest, each.end))
            for each in self.missing
            for start in range(each.start, each.end, longest)
        ]
        self.save()

    def write(self, piece: Range, chunk: bytes) -> None:
        """Add to one of the missing ranges. Once the file is closed, this is a ValueError."""
        with self._lock:
            self._file.seek(piece.start)
            written = self._file.write(chunk[: piece.end - piece.start])
            self._file.flush()
            piece.start += written

    def save(self) -> None:
        """Save the missing ranges.

        The data is synced first, so that after a power cut the record claims no lost bytes.
        """
        missing = [Range(each.start, each.end) for each in self.missing if each.start < each.end]
        sync(self.path)
        if len(missing) > 1 or self._record.exists():
            with blobs.writing(self._record) as stream:
                stream.write(msgspec.json.encode(_Record(missing=_joined(missing))))

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def discard(self) -> None:
        self.close()
        self.path.unlink(missing_ok=True)
        self._record.unlink(missing_ok=True)


def _joined(ranges: list[Range]) -> list[Range]:
    joined: list[Range] = []
    for each in ranges:
        if joined and joined[-1].end == each.start:
            joined[-1].end = each.end
        else:
            joined.append(each)
    return joined
