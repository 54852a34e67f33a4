"""GGUF files made from the user's folders. Each is kept while its folder is unchanged, or a process still needs it."""

import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from puna.errors import PunaError
from puna.store import blobs, names
from puna.store.permissions import make_private

if TYPE_CHECKING:
    from filelock import BaseFileLock

_RECORD = "source.json"
_LEASE = ".lease"

# A server opens a conversion again each time it loads the model, so a process holds a lock on each that it was given.
_leases: dict[Path, "BaseFileLock"] = {}


class _Record(msgspec.Struct, kw_only=True):
    """What the latest conversion in a folder of the store was made from. Paths are bytes, since not all are text."""

    version: int = 1
    folder: bytes
    sources: list[bytes]


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """A converted folder, as `puna list` shows it."""

    name: str  # the folder's path and the tag
    digest: str
    size: int
    modified: datetime
    origin: str = "converted"


def converted(folder: Path, tag: str, sources: list[Path], make: Callable[[Path], object]) -> Path:
    """The conversion of these files as they are now. If there is none, `make` is given the path to write."""
    tag_folder = _tags_folder(folder) / tag
    file = tag_folder / f"{_state(sources)}.gguf"
    if file.exists():
        with suppress(PunaError, OSError), blobs.locked(str(tag_folder)):  # A read-only store needs no lease.
            if file.exists():
                _record(tag_folder, folder, sources)
                _lease(file)
                _remove_unused(tag_folder, file)
        if file.exists():
            return file
    with blobs.locked(str(tag_folder)), blobs.disk():
        _record(tag_folder, folder, sources)
        if not file.exists():
            make(file)
            for made in _files(file):
                make_private(made)
        _lease(file)
    for held in list(_leases):
        if held != _current(held.parent):
            _release(held)
    collect()
    return file


def listed() -> list[Conversion]:
    """The conversions that are up to date."""
    collect()
    found = []
    for tag_folder in _all_tag_folders():
        with suppress(OSError):  # Another process may be removing it.
            if (record := _read_record(tag_folder)) and (file := _current(tag_folder)):
                status = file.stat()
                found.append(
                    Conversion(
                        name=f"{os.fsdecode(record.folder)}:{tag_folder.name}",
                        digest=file.stem,
                        size=sum(each.stat().st_size for each in _files(file)),
                        modified=datetime.fromtimestamp(status.st_mtime, UTC),
                    )
                )
    return found


def remove(name: str) -> bool:
    """Remove the conversion of FOLDER[:tag], and say whether there was one. A process that needs it keeps it."""
    folder, tag = names.folder_and_tag(os.path.expanduser(name))
    tag_folder = _tags_folder(Path(folder)) / tag
    if not tag_folder.is_dir():
        return False
    with blobs.locked(str(tag_folder)), blobs.disk():
        for held in [held for held in _leases if held.parent == tag_folder]:
            _release(held)
        _record(tag_folder, Path(folder), [])
        _remove_unused(tag_folder, None)
    return True


def collect() -> None:
    """Garbage-collect the conversions of folders that have changed, moved or gone."""
    for tag_folder in _all_tag_folders():
        with suppress(PunaError, OSError), blobs.locked(str(tag_folder), _give_up):
            if _read_record(tag_folder) or _is_abandoned(tag_folder):
                _remove_unused(tag_folder, _current(tag_folder))


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _tags_folder(folder: Path) -> Path:
    """The store's folder for a user's folder. It has a subfolder for each tag."""
    return blobs.root() / "folders" / digest(folder.resolve())


def _all_tag_folders() -> list[Path]:
    with suppress(OSError):
        return sorted(blobs.root().glob("folders/*/*"))
    return []


def _state(sources: list[Path]) -> str:
    stats = {source.resolve(): source.stat() for source in sources}
    return digest([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()])


def _files(file: Path) -> Iterator[Path]:
    """A conversion, with its projector if it has one."""
    return file.parent.glob(f"*{file.name}")


def _record(tag_folder: Path, folder: Path, sources: list[Path]) -> None:
    record = _Record(folder=bytes(folder.resolve()), sources=[bytes(source.absolute()) for source in sources])
    if record != _read_record(tag_folder):
        with blobs.writing(tag_folder / _RECORD) as stream:
            stream.write(msgspec.json.encode(record))


def _read_record(tag_folder: Path) -> _Record | None:
    with suppress(OSError, ValueError):
        return msgspec.json.decode((tag_folder / _RECORD).read_bytes(), type=_Record)
    return None


def _current(tag_folder: Path) -> Path | None:
    """The conversion that matches the source folder as it is now, or None if that folder is gone."""
    with suppress(OSError, ValueError):
        if record := _read_record(tag_folder):
            return tag_folder / f"{_state([Path(os.fsdecode(source)) for source in record.sources])}.gguf"
    return None


def _is_abandoned(tag_folder: Path) -> bool:
    """Version 0.1.0 did not record its sources, so such a conversion is judged by when it was last read."""
    stats = [file.stat() for file in tag_folder.glob("*.gguf")]
    return all(time.time() - max(stat.st_atime, stat.st_mtime) > blobs.ABANDONED_SECONDS for stat in stats)


def _remove_unused(tag_folder: Path, current: Path | None) -> None:
    needed = {lease.name.partition(".")[0] for lease in tag_folder.glob(f"*{_LEASE}") if _is_held(lease)}
    if current:
        needed.add(current.stem)
    for file in tag_folder.glob("*.gguf"):
        if file.stem.removeprefix("mmproj-") not in needed:
            file.unlink()
    if not any(tag_folder.glob("*.gguf")):
        shutil.rmtree(tag_folder)
        with suppress(OSError):  # It has other tags.
            tag_folder.parent.rmdir()


def _lease(file: Path) -> None:
    from filelock import FileLock

    if file not in _leases:
        lock = FileLock(file.with_suffix(f".{secrets.token_hex(6)}{_LEASE}"), thread_local=False)
        with blobs.disk():
            lock.acquire()
        _leases[file] = lock


def _release(file: Path) -> None:
    if lock := _leases.pop(file, None):
        lock.release()


def _is_held(lease: Path) -> bool:
    """Whether a process holds this lease.

    The OS unlocks the lease of a process that has ended, and it is then removed.
    """
    from filelock import FileLock, Timeout

    try:
        with FileLock(lease, blocking=False):
            pass
    except Timeout:
        return True
    lease.unlink(missing_ok=True)
    return False


def _give_up(_: object) -> None:
    raise PunaError("another job is converting this folder")
