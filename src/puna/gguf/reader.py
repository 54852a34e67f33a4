"""Opens a model's files and finds each tensor's bytes in them."""

import math
import mmap
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from puna.errors import ModelFileError, ModelNotFoundError, ResourceError, UnsupportedError
from puna.gguf.header import Header, TensorEntry, damaged
from puna.gguf.mapping import MappedFile
from puna.gguf.metadata import Metadata
from puna.quant import BY_ID, FORMATS, INDICES, Format

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_OLLAMAS_FIRST_MXFP4 = 4
_DRAFT_TOKENS = "d2t"  # the one tensor of integers, which lists an EAGLE-3 draft's vocabulary


@dataclass(frozen=True, eq=False)
class Tensor:
    """Weights as stored. The shape is in NumPy's order, so the row width is last; `data` is flat and read-only.

    It lies in the mapped file, so use `fetch` for whatever is read only once.
    """

    name: str
    shape: tuple[int, ...]
    format: Format
    data: NDArray[np.uint8] = field(repr=False)
    mapping: mmap.mmap | None = field(default=None, repr=False)
    offset: int = field(default=0, repr=False)

    @property
    def matrices(self) -> int:
        """The number of stacked matrices, such as one for each expert."""
        return math.prod(self.shape[:-2])

    @property
    def rows(self) -> int:
        """The number of rows in each matrix. A vector has one."""
        return math.prod(self.shape[-2:-1])

    def with_values(self, values: NDArray[np.float32]) -> "Tensor":
        """A tensor of the same name and shape that holds these in memory."""
        return replace(self, format=FORMATS["F32"], data=values.ravel().view(np.uint8), mapping=None)

    def drop_pages(self) -> None:
        """Stop holding the bytes in memory. They are read from the file again if they are used again."""
        if self.mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            lead = self.offset % mmap.PAGESIZE
            self.mapping.madvise(mmap.MADV_DONTNEED, self.offset - lead, lead + self.data.size)


@dataclass(frozen=True, eq=False)
class ModelFile:
    """A GGUF file, or all the shards of one. The files stay mapped while any tensor's data is in use."""

    paths: tuple[Path, ...]
    metadata: Metadata
    tensors: dict[str, Tensor] = field(repr=False)
    # The vision and other extra tensors in Ollama's files.
    embedded: dict[str, Tensor] = field(default_factory=dict, repr=False)
    # What the files hold, before Ollama's names become llama.cpp's. Each value is its bytes, with its type first.
    stored_metadata: dict[str, memoryview] = field(default_factory=dict, repr=False)
    stored_tensors: dict[str, Tensor] = field(default_factory=dict, repr=False)

    @property
    def path(self) -> Path:
        return self.paths[0]


def read(path: str | os.PathLike[str]) -> ModelFile:
    """Open a file, or all its shards given any one. Names are as stored; `models.model_file` translates Ollama's."""
    given = _open(Path(path))
    shards = [_open_shard(given, number) for number in range(_shard_count(given))]
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        for tensor in _tensors(shard):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise damaged(shard.path, f"the tensor {tensor.name} appears twice")
    first = shards[0]
    expected = first.metadata.integer("split.tensors.count", len(tensors))
    if len(shards) > 1 and expected != len(tensors):
        raise damaged(first.path, f"its shards hold {len(tensors)} tensors instead of {expected}")
    return ModelFile(tuple(shard.path for shard in shards), first.metadata, tensors, {}, first.packed, tensors)


def read_metadata(path: str | os.PathLike[str]) -> Metadata:
    """Read only the metadata of a model, given its file or any of its shards."""
    return _open_shard(_open(Path(path)), 0).metadata


def _open(path: Path) -> Header:
    try:
        if not path.is_file():
            raise ModelNotFoundError(f"there is no file at {path}; check the path")
        if path.stat().st_size == 0:
            raise damaged(path, "it is empty")
        mapping = MappedFile.open(path)
    except OSError as error:
        raise ResourceError(f"cannot read {path}: {error.strerror or error}") from error
    return Header(path, mapping)


def _shard_count(header: Header) -> int:
    # llama.cpp leaves a count of 0 in a file that it merged from shards.
    return max(1, header.metadata.integer("split.count", 1, low=0, high=99_999))


def _open_shard(given: Header, number: int) -> Header:
    """The shard with this number, from 0, of the model that `given` belongs to."""
    count = _shard_count(given)
    if count == 1:
        return given
    name = _SHARD_NAME.fullmatch(given.path.name)
    if not name or int(name[2]) != count:
        raise ModelFileError(f"{given.path} is one of {count} shards; name them like NAME-00001-of-{count:05}.gguf")
    path = given.path.with_name(f"{name[1]}-{number + 1:05}-of-{count:05}{name[3]}")
    if not path.exists():
        raise ModelFileError(f"the shard {path} is missing; put all {count} shards in one folder")
    shard = given if path == given.path else _open(path)
    if (shard.metadata.integer("split.no", None), _shard_count(shard)) != (number, count):
        raise damaged(path, f"it is not shard {number + 1} of {count}")
    return shard


def _tensors(header: Header) -> list[Tensor]:
    alignment = header.metadata.integer("general.alignment", 32, low=1, high=1 << 30)
    if alignment.bit_count() != 1:
        raise damaged(header.path, f"its alignment, {alignment}, is not a power of two")
    entries = header.tensor_table()
    start = header.position + -header.position % alignment
    tensors = [_tensor(header, entry, start, alignment) for entry in entries]
    end = start
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        if tensor.offset < end:
            raise damaged(header.path, f"the tensor {tensor.name} overlaps another")
        # A gap means that a shape or a format is not the one that the data was written with.
        if tensor.offset >= end + alignment:
            raise damaged(header.path, f"there is a gap before the tensor {tensor.name}")
        end = tensor.offset + tensor.data.size
    return tensors


def _tensor(header: Header, entry: TensorEntry, start: int, alignment: int) -> Tensor:
    name = entry.name
    shape = entry.shape
    path = header.path
    if entry.type_id == _OLLAMAS_FIRST_MXFP4 and header.metadata.get("general.architecture") == "gptoss":
        raise UnsupportedError(f"{path} is one of Ollama's first gpt-oss files; pull the model again")
    format = INDICES if (name, entry.type_id) == (_DRAFT_TOKENS, INDICES.id) else BY_ID.get(entry.type_id)
    if not format:
        raise UnsupportedError(
            f"the tensor {name} in {path} has weight type {entry.type_id}, which puna does not read;"
            " use another quantization of the model"
        )
    if 0 in shape or shape[-1] % format.block:
        raise damaged(path, f"the tensor {name} cannot have the shape {shape} in {format.name}")
    if entry.offset % alignment:
        raise damaged(path, f"the tensor {name} is not aligned to {alignment} bytes")
    offset = start + entry.offset
    size = math.prod(shape) // format.block * format.size
    if offset + size > len(header.mapping):
        raise damaged(path, f"it ends at byte {len(header.mapping)}, before the tensor {name} does")
    return Tensor(name, shape, format, np.frombuffer(header.mapping, np.uint8, size, offset), header.mapping, offset)
