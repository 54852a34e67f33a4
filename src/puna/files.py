"""Where puna keeps things, and how it writes them."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from puna.errors import RequestError, ResourceError

MAX_TEXT = 1 << 26  # characters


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
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ResourceError(f"cannot write {path}: {error.strerror or error}") from error
