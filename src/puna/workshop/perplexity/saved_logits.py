"""Files of logits to compare a later run with: puna's, which are exact, and llama.cpp's, which have 16 bits.

Both hold a header, the tokens of every chunk, and then a record for each scored token, all little-endian.
"""

import hashlib
import math
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.errors import ModelFileError, RequestError, ResourceError, UnsupportedError
from puna.files import check_output, replacing
from puna.text import Tokenizer
from puna.workshop.logprobs import Floats, in_blocks, log_softmax
from puna.workshop.text_chunks import Chunks

VERSION = 1
_MAGIC_SIZE = 8


class _Header(NamedTuple):
    context: int
    vocabulary: int
    chunks: int
    first: int
    digest: bytes | None  # of the vocabulary


class _Format(ABC):
    magic: bytes
    header: struct.Struct  # what follows the magic
    floor = -math.inf  # log-probabilities down here are not kept

    @abstractmethod
    def pack(self, facts: _Header) -> bytes: ...

    @abstractmethod
    def unpack(self, data: bytes) -> _Header: ...

    @abstractmethod
    def record(self, vocabulary: int) -> np.dtype[Any]: ...

    @abstractmethod
    def encode(self, logits: Floats, records: NDArray[Any]) -> None: ...

    @abstractmethod
    def log_probabilities(self, records: NDArray[Any]) -> Floats: ...


class _Exact(_Format):
    magic = b"punalogt"
    header = struct.Struct("<5I32s")

    def pack(self, facts: _Header) -> bytes:
        return self.header.pack(VERSION, *facts)

    def unpack(self, data: bytes) -> _Header:
        version, *facts = self.header.unpack(data)
        if version != VERSION:
            raise UnsupportedError(f"the logits were saved in version {version} of the format; save them again")
        return _Header(*facts)

    def record(self, vocabulary: int) -> np.dtype[Any]:
        return np.dtype([("logits", "<f4", (vocabulary,))])

    def encode(self, logits: Floats, records: NDArray[Any]) -> None:
        records["logits"] = logits

    def log_probabilities(self, records: NDArray[Any]) -> Floats:
        return log_softmax(records["logits"])


class _LlamaCpp(_Format):
    magic = b"_logits_"
    header = struct.Struct("<3I")
    floor = -16.0

    def pack(self, facts: _Header) -> bytes:
        if facts.first != facts.context // 2:
            raise RequestError("llama.cpp's file has no place for a stride; save in puna's format")
        return self.header.pack(*facts[:3])

    def unpack(self, data: bytes) -> _Header:
        context, vocabulary, chunks = self.header.unpack(data)
        return _Header(context, vocabulary, chunks, context // 2, None)

    def record(self, vocabulary: int) -> np.dtype[Any]:
        formats = ["<f4", "<f4", ("<u2", (vocabulary,))]
        size = 8 + 2 * (vocabulary + vocabulary % 2)
        return np.dtype({"names": ["step", "least", "codes"], "formats": formats, "itemsize": size})

    def encode(self, logits: Floats, records: NDArray[Any]) -> None:
        values = log_softmax(logits)
        most = values.max(-1)
        least = np.maximum(values.min(-1), most + self.floor)
        records["least"] = least
        records["step"] = (most - least) / 65535
        values -= least[:, None]
        values /= np.maximum(records["step"], 1e-30)[:, None]
        records["codes"] = np.rint(values.clip(0, 65535, out=values), out=values)

    def log_probabilities(self, records: NDArray[Any]) -> Floats:
        return records["codes"] * records["step"][:, None] + records["least"][:, None]


FORMATS: dict[str, _Format] = {"puna": _Exact(), "llama.cpp": _LlamaCpp()}


def format_of(path: str | os.PathLike[str]) -> _Format | None:
    """None for anything but a file of logits."""
    if not os.path.isfile(path):
        return None
    magic = _read(Path(path), 0, _MAGIC_SIZE)
    return next((format for format in FORMATS.values() if format.magic == magic), None)


class SavedLogits:
    def __init__(self, path: Path, format: _Format) -> None:
        self.path = path
        self._format = format
        self.floor = format.floor
        size = path.stat().st_size
        start = _MAGIC_SIZE + format.header.size
        damaged = ModelFileError(f"{path} is cut short or damaged; save the logits again")
        if size < start:
            raise damaged
        self._facts = facts = format.unpack(_read(path, _MAGIC_SIZE, format.header.size))
        scored = facts.context - 1 - facts.first
        if min(scored, facts.chunks) < 1 or not 0 < facts.vocabulary < 1 << 28:
            raise damaged
        self._record = format.record(facts.vocabulary)
        self._start = start + 4 * facts.chunks * facts.context
        if size != self._start + facts.chunks * scored * self._record.itemsize:
            raise damaged
        tokens = np.frombuffer(_read(path, start, self._start - start), np.int32)
        if tokens.min() < 0 or tokens.max() >= facts.vocabulary:
            raise damaged
        self.chunks = Chunks(tokens.reshape(facts.chunks, facts.context), facts.first)

    def check_vocabulary(self, tokenizer: Tokenizer) -> None:
        if self._facts.vocabulary != tokenizer.size or self._facts.digest not in (None, _digest(tokenizer)):
            raise RequestError(f"{self.path} is from a model with another vocabulary; use one of the same family")

    def rows(self, start: int, count: int) -> Callable[[slice], Floats]:
        """Reads the records of some scored tokens, and gives the log-probabilities of any of those."""
        size = self._record.itemsize
        records = np.frombuffer(_read(self.path, self._start + start * size, count * size), self._record)
        return lambda rows: self._format.log_probabilities(records[rows])


def check_target(path: Path, base: SavedLogits | None) -> None:
    """Only other logits are replaced, which keeps models and texts safe however they were named."""
    check_output(path, [base.path] if base else [])
    if os.path.exists(path) and path.stat().st_size and not format_of(path):
        raise RequestError(f"{path} exists and does not hold logits; choose another name")


@contextmanager
def saving(
    path: Path, format: _Format, chunks: Chunks, tokenizer: Tokenizer, pool: Executor
) -> Iterator[Callable[[Floats], None]]:
    """Yields a function to give the logits of all scored tokens to, in order."""
    header = format.pack(_Header(chunks.context, tokenizer.size, len(chunks.tokens), chunks.first, _digest(tokenizer)))

    def append(logits: Floats) -> None:
        records = np.zeros(len(logits), format.record(tokenizer.size))
        in_blocks(lambda rows: format.encode(logits[rows], records[rows]), logits.shape, pool)
        file.write(records.view(np.uint8).data)

    with replacing(path) as partial, partial.open("wb") as file:
        file.write(format.magic + header)
        file.writelines(row.tobytes() for row in chunks.tokens)
        yield append


def _digest(tokenizer: Tokenizer) -> bytes:
    return hashlib.sha256("\0".join(tokenizer.vocabulary.tokens).encode()).digest()


def _read(path: Path, offset: int, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise ResourceError(f"cannot read {path}: {error.strerror or error}") from error
