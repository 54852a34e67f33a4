"""Where puna keeps things, and how it writes them."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from puna.errors import ResourceError


def home() -> Path:
    """The folder of the model store and the caches."""
    return Path(os.environ.get("PUNA_HOME") or platformdirs.user_data_dir("puna", appauthor=False))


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
