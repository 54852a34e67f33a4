"""The on-disk cache of compiled kernels.

The process executes them, so the folder is private and each file has a checksum. The checksum also makes locks and
atomic renames unnecessary, since a half-written file is just compiled again.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path

from puna import __version__, sources
from puna.files import home

log = logging.getLogger("puna")

_DIGEST = hashlib.sha256().digest_size


@cache
def _source_digest() -> bytes:
    """A digest of the source that this process imported, which may no longer be what is on the disk."""
    digest = hashlib.sha256(__version__.encode())
    for name, source in sources.pinned().items():
        digest.update(f"\0{name} {len(source)}\0".encode() + source)
    return digest.digest()


class ObjectCache:
    """The objects of one version of puna for one compiler and processor, which `toolchain` names."""

    def __init__(self, toolchain: str) -> None:
        self._salt = _source_digest() + toolchain.encode()
        self.folder: Path | None = home() / "kernels" / hashlib.sha256(self._salt).hexdigest()[:16]
        try:
            _make_private(self.folder)
        except OSError as error:
            _warn(error.strerror or str(error))
            self.folder = None

    def fetch(self, key: str, build: Callable[[], bytes]) -> bytes:
        """The stored object for a key, built and stored first if it is missing or damaged."""
        if self.folder is None:
            return build()
        path = self.folder / hashlib.sha256(key.encode()).hexdigest()[:32]
        try:
            stored = path.read_bytes()
        except OSError:
            stored = b""
        if stored[:_DIGEST] == self._checksum(key, stored[_DIGEST:]):
            return stored[_DIGEST:]
        code = build()
        try:
            shutil.rmtree(path, ignore_errors=True)  # if a folder is in its place
            path.unlink(missing_ok=True)
            path.write_bytes(self._checksum(key, code) + code)
        except OSError as error:
            _warn(error.strerror or str(error))
        return code

    def _checksum(self, key: str, code: bytes) -> bytes:
        return hashlib.sha256(self._salt + key.encode() + code).digest()


@cache
def _warn(cause: str) -> None:
    """Warns once for each cause."""
    log.warning("new kernels will be compiled on every start (%s); set PUNA_HOME to a folder of your own", cause)


def _make_private(folder: Path) -> None:
    folder.parent.parent.mkdir(parents=True, exist_ok=True)
    for path in (folder.parent, folder):
        path.mkdir(mode=0o700, exist_ok=True)
        status = path.stat()
        if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            raise PermissionError(f"other users can write to {path}")
