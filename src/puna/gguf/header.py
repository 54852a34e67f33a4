"""The bytes of a GGUF header: metadata, then a table of tensors."""

import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from puna.errors import ModelFileError, UnsupportedError
from puna.gguf.mapping import fetch
from puna.gguf.metadata import Metadata

# The limits bound what a damaged count can cost. They are several times what a 260,000-token vocabulary needs.
MAX_BYTES = 256 << 20
MAX_STRINGS = 1 << 22
MAX_ENTRIES = 1 << 17
MAX_NESTING = 4
MAX_NAME_LENGTH = 1024
MAX_DIMENSIONS = 4
_READ_AHEAD = 1 << 20

BOOL = 7
STRING = 8
ARRAY = 9
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", BOOL: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
# The key's length, the key, the type of a string, and the length of a short one.
_ARCHITECTURE = re.compile(rb"\x14\0{7}general\.architecture\x08\0{3}(.)\0{7}", re.DOTALL)


class TensorEntry(NamedTuple):
    """A row of the tensor table. The shape is in NumPy's order; the offset counts from the start of the data."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


def damaged(path: Path, cause: str) -> ModelFileError:
    return ModelFileError(f"{path} is damaged: {cause}; download or convert it again")


def stated_architecture(start: bytes) -> str | None:
    """The architecture, if the first bytes of a file name it. Writers put it before the vocabulary."""
    found = _ARCHITECTURE.search(start) if start.startswith(b"GGUF") else None
    if not found or (end := found.end() + ord(found[1])) > len(start):
        return None
    return start[found.end() : end].decode(errors="replace")


class Header:
    """Parses the metadata on construction, and the tensor table that follows it on request."""

    def __init__(self, path: Path, mapping: mmap.mmap) -> None:
        self.path = path
        self.mapping = mapping
        self._start = b""  # as much of the file as has been read
        self.position = 0
        self.packed: dict[str, memoryview] = {}  # each value's bytes, its type first
        self._strings_left = MAX_STRINGS
        self._entries_left = MAX_ENTRIES
        self._check_signature()
        self._tensor_count = self._unsigned(8)
        self.metadata = self._metadata(self._unsigned(8))

    def tensor_table(self) -> list[TensorEntry]:
        self._count_entries(self._tensor_count, "tensors")
        return [self._tensor_entry() for _ in range(self._tensor_count)]

    def _check_signature(self) -> None:
        if self._read_to(0)[:4] != b"GGUF":
            raise ModelFileError(f"{self.path} is not a GGUF file: it starts with {self._start[:16]!r}")
        self.position = 4
        version = self._unsigned(4)
        if version in (2 << 24, 3 << 24):
            raise UnsupportedError(f"{self.path} is a big-endian GGUF file; use a little-endian one")
        if version not in (2, 3):
            raise ModelFileError(f"{self.path} claims GGUF version {version}; puna reads versions 2 and 3")

    def _metadata(self, count: int) -> Metadata:
        self._count_entries(count, "metadata keys")
        values = {}
        for _ in range(count):
            key = self._name()
            if key in values:
                raise damaged(self.path, f"the key {key} appears twice")
            start = self.position
            kind = self._unsigned(4)
            values[key] = self._array(key, depth=1) if kind == ARRAY else self._values(key, kind, 1)[0]
            self.packed[key] = memoryview(self.mapping)[start : self.position]
        return Metadata(values)

    def _array(self, key: str, depth: int) -> Any:
        kind = self._unsigned(4)
        count = self._unsigned(8)
        if kind != ARRAY:
            return self._values(key, kind, count)
        if depth == MAX_NESTING:
            raise damaged(self.path, f"the lists in {key} nest more than {MAX_NESTING} deep")
        self._count_entries(count, f"lists in {key}")
        return [self._array(key, depth + 1) for _ in range(count)]

    def _values(self, key: str, kind: int, count: int) -> Any:
        if kind == STRING:
            return self._strings(key, count)
        if kind not in SCALARS:
            raise damaged(self.path, f"{key} has the unknown value type {kind}")
        dtype = np.dtype("<" + SCALARS[kind])
        values = np.frombuffer(self._take(count * dtype.itemsize), dtype)
        if kind == BOOL and values.view(np.uint8).max(initial=0) > 1:
            raise damaged(self.path, f"{key} is neither true nor false")
        return values

    def _strings(self, key: str, count: int) -> list[str]:
        self._strings_left -= count
        if self._strings_left < 0:
            raise damaged(self.path, f"it claims {count} strings in {key}")
        # Nearly all the time of opening a model goes here, so the loop uses local names and calls no method of ours.
        length_at = _LENGTH.unpack_from
        end = self.position
        data = self._start
        limit = len(data)
        strings = []
        try:
            for _ in range(count):
                start = end + 8
                if start > limit:
                    limit = len(data := self._read_to(start))
                end = start + length_at(data, end)[0]
                if end > limit:
                    limit = len(data := self._read_to(end))
                strings.append(data[start:end].decode())
        except UnicodeDecodeError:
            raise damaged(self.path, f"the text in {key} is not UTF-8") from None
        self.position = end
        return strings

    def _tensor_entry(self) -> TensorEntry:
        name = self._name()
        dimensions = self._unsigned(4)
        if dimensions > MAX_DIMENSIONS:
            raise damaged(self.path, f"the tensor {name} claims {dimensions} dimensions")
        widths = [self._unsigned(8) for _ in range(dimensions)]
        return TensorEntry(name, tuple(reversed(widths)) or (1,), self._unsigned(4), self._unsigned(8))

    def _name(self) -> str:
        """A key or a tensor's name. Being short and printable, it is safe to show in a message."""
        start = self.position
        [name] = self._strings(f"the name at byte {start}", 1)
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise damaged(self.path, f"the name at byte {start} is empty, too long or not printable")
        return name

    def _count_entries(self, count: int, what: str) -> None:
        self._entries_left -= count
        if self._entries_left < 0:
            raise damaged(self.path, f"it claims {count} {what}")

    def _unsigned(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        data = self._start if self.position <= len(self._start) else self._read_to(self.position)
        return data[start : self.position]

    def _read_to(self, end: int) -> bytes:
        """The start of the file, up to `end` and some way past it."""
        limit = min(len(self.mapping), MAX_BYTES)
        if end > limit:
            raise self._overrun(end)
        end = min(limit, max(end, 2 * len(self._start), _READ_AHEAD))
        self._start += fetch(np.frombuffer(self.mapping, np.uint8)[len(self._start) : end]).data
        return self._start

    def _overrun(self, end: int) -> ModelFileError:
        if end > len(self.mapping):
            return damaged(self.path, f"its header runs past the end of its {len(self.mapping)} bytes")
        return damaged(self.path, f"its header is larger than {MAX_BYTES >> 20} MiB")
