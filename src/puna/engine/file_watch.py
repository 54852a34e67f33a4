"""A mapped file that is overwritten gives other bytes, and one that is cut short kills the process that reads it."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from puna.errors import ModelFileError


class FileWatch:
    """A file that is removed, or replaced by renaming, stays as it was for whoever has mapped it."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._seen = {path.resolve(): path.stat() for path in paths}

    def check(self) -> None:
        for path, then in self._seen.items():
            with suppress(OSError):
                now = path.stat()
                if os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
                    raise ModelFileError(f"{path} has changed since it was loaded; unload the model and load it again")
