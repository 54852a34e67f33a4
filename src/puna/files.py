"""Where puna keeps things, and how it writes them."""

import codecs
import io
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from puna.errors import RequestError, ResourceError

MAX_TEXT = 1 << 26  # characters
_WORKSPACES = ".puna-*.partial"
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
# Windows would turn 0o700 into an access list, which a file keeps when it is moved out of the folder.
_WORKSPACE_MODE = 0o777 if sys.platform == "win32" else 0o700


def home() -> Path:
    """The folder of the model store and the caches."""
    return Path(os.environ.get("PUNA_HOME") or platformdirs.user_data_dir("puna", appauthor=False))


@contextmanager
def open_text(file: Path | int, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
    """Open a file or a descriptor as UTF-8, or as its byte-order mark says. The mark is dropped and CRLF is LF."""
    with open(file, "rb", closefd=not isinstance(file, int)) as binary:
        start = binary.peek(4)
        encoding = next((name for name, marks in _BYTE_ORDER_MARKS.items() if start.startswith(marks)), "utf-8-sig")
        with io.TextIOWrapper(binary, encoding, errors) as text:
            yield text


def read_user_text(file: Path | int) -> str:
    """All the text of a file or an open descriptor, decoded by `open_text`."""
    name = "the input" if isinstance(file, int) else file
    try:
        with open_text(file) as opened:
            text = opened.read(MAX_TEXT + 1)
    except UnicodeDecodeError as error:
        raise RequestError(f"{name} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise ResourceError(f"cannot read {name}: {error.strerror or error}") from error
    if len(text) > MAX_TEXT:
        raise RequestError(f"{name} has more than {MAX_TEXT:,} characters; shorten it")
    return text


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse to replace a folder, a device or, under any of its names, a file that the job reads."""
    if not os.path.exists(path):
        return
    if not path.is_file():
        raise RequestError(f"{path} is a folder or a device; name the file to write")
    if any(path.samefile(source) for source in inputs):
        raise RequestError(f"{path} is one of the job's own files, which it reads; choose another output")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` on success, so that no reader sees half a file."""
    with replacing_all([path]) as (partial,):
        yield partial


@contextmanager
def replacing_all(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """`replacing` for several files in one folder. None appears until all are on the disk, and the first appears last.

    A file that replaces another takes its owner, group and permissions.
    """
    try:
        with workspace(paths[0].parent) as folder:
            yield [folder / path.name for path in paths]
            for path in paths:
                sync(folder / path.name)
                with suppress(OSError):  # The file is new, or its file system has no permissions.
                    _copy_access(path, folder / path.name)
            for path in reversed(paths):
                (folder / path.name).replace(path)
        sync_folder(paths[0].parent)
    except OSError as error:
        raise ResourceError(f"cannot write {paths[0]}: {error.strerror or error}") from error


def _copy_access(old: Path, new: Path) -> None:
    """Copy the owner, group and mode where allowed. If the group cannot be kept, the new group gains no rights."""
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    if sys.platform != "win32":
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, owner, group)
        if new.stat().st_gid != status.st_gid:
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    new.chmod(mode)


def sync(path: Path) -> None:
    """Wait until a file's bytes are on the disk, so that a power cut cannot leave its name without them."""
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Make a rename in this folder durable. Windows and some network file systems do not support this."""
    with suppress(OSError):
        sync(folder)


@contextmanager
def workspace(parent: Path) -> Iterator[Path]:
    """A private temporary folder. If its process is killed, the next call with the same parent removes it."""
    from filelock import FileLock

    remove_abandoned(parent)
    outer = parent / _WORKSPACES.replace("*", secrets.token_hex(6))
    lock = FileLock(outer / "lock", blocking=False)
    outer.mkdir(_WORKSPACE_MODE)
    try:
        with suppress(OSError, NotImplementedError):  # without locks, no other process can take it for abandoned
            lock.acquire()
        (outer / "work").mkdir()  # only after locking, since its presence makes others try the lock
        yield outer / "work"
    finally:
        lock.release()
        shutil.rmtree(outer, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    """Remove this user's workspaces whose lock nobody holds."""
    from filelock import FileLock

    for outer in parent.glob(_WORKSPACES):
        with suppress(OSError, NotImplementedError):  # a lock that is held raises OSError
            if _is_own(outer) and (outer / "work").exists():
                with FileLock(outer / "lock", blocking=False):
                    pass  # Windows cannot remove it while it is held
                shutil.rmtree(outer)


def _is_own(path: Path) -> bool:
    return not hasattr(os, "getuid") or path.lstat().st_uid == os.getuid()
