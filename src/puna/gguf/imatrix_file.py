"""llama.cpp's importance-matrix file: how large the numbers are that each column of a weight is multiplied by."""

import os
import struct
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.errors import ModelFileError, ModelNotFoundError, RequestError, ResourceError
from puna.gguf import reader
from puna.gguf.lazy_tensor import LazyTensor
from puna.gguf.writer import write_file

_SUMS = ".in_sum2"
_COUNTS = ".counts"


class Entry(NamedTuple):
    """For each expert of a weight, or for the whole: the sums of its squared inputs, and how many inputs there were."""

    sums: NDArray[np.float32]  # [expert, column]
    counts: NDArray[np.float32]  # [expert]


@dataclass(frozen=True)
class Imatrix:
    entries: dict[str, Entry]  # by the name of the weight
    datasets: list[str] = field(default_factory=list)
    chunk_count: int = 0
    chunk_size: int = 0

    def importance(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32] | None:
        """The mean squares for a weight of this shape, as [expert, column]. An expert that was never used has ones."""
        if name not in self.entries:
            return None
        sums, counts = self.entries[name]
        if sums.size != np.prod(shape[:-2]) * shape[-1]:
            raise RequestError(f"the importance matrix does not fit the tensor {name}; make one from this model")
        means = np.divide(sums, counts[:, None], out=np.ones_like(sums), where=counts[:, None] > 0)
        return means.reshape(-1, shape[-1])


def read(path: str | os.PathLike[str]) -> Imatrix:
    """Read the GGUF form or the older `.dat`, whatever the file's name."""
    path = Path(path)
    if not path.is_file():
        raise ModelNotFoundError(f"there is no file at {path}; check the path")
    try:
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
        imatrix = _read_gguf(path) if is_gguf else _read_dat(path)
    except OSError as error:
        raise ResourceError(f"cannot read {path}: {error.strerror or error}") from error
    if not imatrix.entries:
        raise _damaged(path, "it has no entries")
    for name, entry in imatrix.entries.items():
        if not all(np.isfinite(numbers).all() and (numbers >= 0).all() for numbers in entry):
            raise _damaged(path, f"{name!r} has numbers that are negative or not finite")
    return imatrix


def write(path: str | os.PathLike[str], imatrix: Imatrix) -> None:
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": imatrix.datasets or [""],
        "imatrix.chunk_count": imatrix.chunk_count,
        "imatrix.chunk_size": imatrix.chunk_size,
    }
    tensors = {
        name + ending: LazyTensor(values.shape, partial(values.astype, np.float32))
        for name, (sums, counts) in sorted(imatrix.entries.items())
        for ending, values in ((_SUMS, sums), (_COUNTS, counts[:, None]))
    }
    write_file(path, metadata, tensors)


def _damaged(path: Path, problem: str) -> ModelFileError:
    return ModelFileError(f"{path} is not a sound importance matrix: {problem}; make one with `puna imatrix`")


def _read_gguf(path: Path) -> Imatrix:
    file = reader.read(path)
    if file.metadata.text("general.type", "") != "imatrix":
        raise _damaged(path, "it is a GGUF file of another kind")
    entries = {}
    for name in dict.fromkeys(name.removesuffix(_SUMS).removesuffix(_COUNTS) for name in file.tensors):
        if not {name + _SUMS, name + _COUNTS} <= file.tensors.keys():
            raise _damaged(path, f"{name!r} lacks its sums or its counts")
        sums, counts = (t.format.decode(t.data).ravel() for t in (file.tensors[name + s] for s in (_SUMS, _COUNTS)))
        if sums.size % counts.size:
            raise _damaged(path, f"{name!r} has {sums.size} sums for {counts.size} counts")
        entries[name] = Entry(sums.reshape(counts.size, -1), counts)
    count, size = (file.metadata.integer(f"imatrix.chunk_{key}", 0, low=0) for key in ("count", "size"))
    return Imatrix(entries, file.metadata.texts("imatrix.datasets", []), count, size)


def _read_dat(path: Path) -> Imatrix:
    """It has one count for all of a weight's experts, and may end with the number of chunks and a text's name."""
    size = path.stat().st_size
    with path.open("rb") as file:

        def take(length: int) -> bytes:
            if not 0 <= length <= size - file.tell():
                raise _damaged(path, "it ends too soon")
            return file.read(length)

        def number() -> int:
            return int(struct.unpack("<i", take(4))[0])

        entries = {}
        for _ in range(number()):
            name = take(number()).decode(errors="replace")
            calls = number()
            sums = np.frombuffer(take(4 * number()), "<f4")
            entries[name] = Entry(sums[None], np.array([max(calls, 1)], np.float32))
        if file.tell() == size:
            return Imatrix(entries)
        chunks = max(number(), 0)
        dataset = take(number()).decode(errors="replace")
    return Imatrix(entries, [dataset] if dataset else [], chunks)
