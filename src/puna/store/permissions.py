"""The store holds system prompts and private fine-tunes, so only its owner may read it."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

PRIVATE_FOLDER = 0o700
PRIVATE_FILE = 0o600
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def keep_private(root: Path) -> None:
    """Close a store of this user's that is open to others. On Windows, the user's profile is private already."""
    if sys.platform == "win32":
        return
    with suppress(OSError):  # There may be no store yet, or it may be read-only.
        status = root.stat()
        if status.st_mode & _OTHERS and status.st_uid == os.getuid():
            root.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS)
            if not root.stat().st_mode & _OTHERS:  # Some file systems ignore permissions.
                for path in root.rglob("*"):
                    make_private(path)


def make_private(path: Path) -> None:
    """Close a file or folder to others. A link is left alone, as its permissions may be another program's too."""
    with suppress(OSError):
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink == 1):
            path.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS)
