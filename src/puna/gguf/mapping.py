"""A memory-mapped file, and reads from it that are safe if the file is truncated.

Touching a mapped page past a file's new end kills the process with SIGBUS, whereas a read only returns fewer bytes. So
data that is read once, as at load, is read with `fetch`. Windows does not let a mapped file be truncated.
"""

import mmap
import os
import weakref
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from puna.errors import ModelFileError, ResourceError

Bytes = NDArray[np.uint8]


class MappedFile(mmap.mmap):
    path: Path
    descriptor: int
    address: int

    @classmethod
    def open(cls, path: Path) -> Self:
        with path.open("rb") as file:
            try:
                mapping = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            except ValueError as error:  # it has become empty
                raise _cut_short(path) from error
            mapping.descriptor = os.dup(file.fileno())
        weakref.finalize(mapping, os.close, mapping.descriptor).atexit = False
        mapping.path = path
        mapping.address = np.frombuffer(mapping, np.uint8).ctypes.data
        return mapping


def fetch(view: Bytes, into: Bytes | None = None) -> Bytes:
    """The bytes of a contiguous array. If they lie in a mapped file, they are read from it, `into` any buffer given."""
    mapping = _owner(view)
    if mapping is None or not hasattr(os, "preadv"):
        return view
    assert view.flags.c_contiguous
    copy = np.empty(view.size, np.uint8) if into is None else into[: view.size]
    offset = view.ctypes.data - mapping.address
    done = 0
    while done < len(copy):
        try:
            count = os.preadv(mapping.descriptor, [copy[done : done + (1 << 30)].data], offset + done)
        except OSError as error:
            raise ResourceError(f"cannot read {mapping.path}: {error.strerror}") from error
        if not count:
            raise _cut_short(mapping.path)
        done += count
    return copy.reshape(view.shape)


def _owner(view: Bytes) -> MappedFile | None:
    owner: Any = view
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, MappedFile) else None


def _cut_short(path: Path) -> ModelFileError:
    return ModelFileError(f"{path} was cut short while it was being read; load it again once it is whole")
