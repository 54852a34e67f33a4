"""Where puna keeps things, and how it writes them."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from puna.errors import RequestError, ResourceError

MAX_TEXT = 1 << 26  # characters
_WORKSPACES = ".puna-*.partial"


def home() -> Path:
    """The folder of the model store and the caches."""
    return Path(os.environ.get("PUNA_HOME") or platformdirs.user_data_dir("puna", appauthor=False))


def read_user_text(file: Path | int) -> str:
    """A UTF-8 file, or what an open descriptor gives, without a byte-order mark and with plain line feeds."""
    name = "the input" if isinstance(file, int) else file
    try:
        with open(file, encoding="utf-8-sig", closefd=not isinstance(file, int)) as opened:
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
    """For files of one folder. None appears until all are complete, and the first appears last."""
    try:
        with workspace(paths[0].parent) as folder:
            yield [folder / path.name for path in paths]
            for path in reversed(paths):
                (folder / path.name).replace(path)
    except OSError as error:
        raise ResourceError(f"cannot write {paths[0]}: {error.strerror or error}") from error


@contextmanager
def workspace(parent: Path) -> Iterator[Path]:
    """A temporary folder. If its process is killed, the next one that is made in this parent removes it."""
    from filelock import FileLock

    remove_abandoned(parent)
    outer = parent / _WORKSPACES.replace("*", secrets.token_hex(6))
    lock = FileLock(outer / "lock", blocking=False)
    outer.mkdir()
    try:
        with suppress(OSError, NotImplementedError):  # where there are no locks, nobody can take it for abandoned
            lock.acquire()
        (outer / "work").mkdir()  # only now, since this makes others try the lock
        yield outer / "work"
    finally:
        lock.release()
        shutil.rmtree(outer, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    """Remove this user's workspaces whose lock nobody holds."""
    from filelock import FileLock

    for outer in parent.glob(_WORKSPACES):
        with suppress(OSError, NotImplementedError):  # a lock that is held raises the former
            if _is_own(outer) and (outer / "work").exists():
                with FileLock(outer / "lock", blocking=False):
                    pass  # Windows cannot remove it while it is held
                shutil.rmtree(outer)


def _is_own(path: Path) -> bool:
    return not hasattr(os, "getuid") or path.lstat().st_uid == os.getuid()
