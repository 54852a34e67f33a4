"""Writes GGUF files a tensor at a time, whole or not at all: new ones, and changed copies of others."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from puna.errors import ModelFileError, RequestError
from puna.files import check_output, replacing_all
from puna.gguf import packing
from puna.gguf.header import TensorEntry
from puna.gguf.lazy_tensor import LazyTensor
from puna.gguf.reader import ModelFile, Tensor
from puna.quant import FORMATS

Progress = Callable[[int, int], None]

_ALIGNMENT = "general.alignment"
_MAX_SHARDS = 2**16 - 1


@dataclass(frozen=True)
class Shards:
    """The most that one file may hold."""

    tensors: float = math.inf
    size: float = math.inf  # in bytes, with the header


def rewrite(
    source: ModelFile,
    out: str | os.PathLike[str],
    *,
    metadata: Mapping[str, Any] | None = None,
    tensors: Mapping[str, LazyTensor] | None = None,
    progress: Progress | None = None,
    shards: Shards | None = None,
    inputs: Iterable[Path] = (),
) -> list[Path]:
    """Copy a model byte for byte, but for the `metadata` and `tensors` given, which are as `write_file` takes them.

    A value of None removes its key. A tensor replaces the one of its name in `source.tensors`, or else comes last.
    """
    kept, written = _edited(source, metadata or {}, tensors or {})

    def forget(name: str) -> None:
        if name in source.stored_tensors:
            source.stored_tensors[name].drop_pages()

    return write_file(out, kept, written, progress, shards=shards, inputs=[*source.paths, *inputs], after=forget)


def rewritten_size(source: ModelFile, *, metadata: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> int:
    """The bytes of the one file that `rewrite` would write."""
    kept, written = _edited(source, metadata, tensors)
    return _lay_out(source.path, _packed(kept), written, None)[source.path].size


def _edited(
    source: ModelFile, metadata: Mapping[str, Any], tensors: Mapping[str, LazyTensor]
) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    values = {**source.stored_metadata, **metadata}
    kept = {key: value for key, value in values.items() if value is not None and not key.startswith("split.")}
    originals = {_place(tensor): name for name, tensor in source.stored_tensors.items()}
    stored_names = {name: originals.get(_place(t), name) for name, t in source.tensors.items()}  # Ollama's differ
    written = {name: LazyTensor(t.shape, t.data.view, t.format.name) for name, t in source.stored_tensors.items()}
    written |= {stored_names.get(name, name): tensor for name, tensor in tensors.items()}
    return kept, written


def write_file(
    out: str | os.PathLike[str],
    metadata: Mapping[str, Any],
    tensors: Mapping[str, LazyTensor],
    progress: Progress | None = None,
    *,
    shards: Shards | None = None,
    inputs: Iterable[Path] = (),
    after: Callable[[str], None] = lambda name: None,
) -> list[Path]:
    """Write one file, or with `shards` the files OUT-00001-of-0000N.gguf, none of which may be among `inputs`.

    Values are as `packing.pack` takes them. Each tensor's `load` is called once, in order, and gives an array whose
    bytes are in the format that `encoded` names, or F32. `after` is given the name of each that has been written, and
    `progress` the bytes of weights written and their total.
    """
    files = _lay_out(Path(out), _packed(metadata), tensors, shards)
    inputs = list(inputs)
    for path in files:
        check_output(path, inputs)
    done = 0
    total = sum(map(stored_size, tensors.values()))
    with replacing_all(list(files)) as partials:
        for partial, content in zip(partials, files.values()):
            with partial.open("wb") as file:
                content.write(file, packing.header(content.metadata, content.table))
                for entry in content.table:
                    content.write(file, _bytes(tensors[entry.name]))
                    after(entry.name)
                    done += stored_size(tensors[entry.name])
                    if progress:
                        progress(done, total)
    return list(files)


def stored_size(tensor: LazyTensor) -> int:
    format = FORMATS[tensor.encoded or "F32"]
    return math.prod(tensor.shape) // format.block * format.size


class _Content:
    """What one file will hold, and where."""

    def __init__(self, metadata: dict[str, packing.Packed]) -> None:
        self.metadata = metadata
        self.table: list[TensorEntry] = []
        self._alignment = int.from_bytes(metadata[_ALIGNMENT][4:], "little") if _ALIGNMENT in metadata else 32
        self._header_size = len(packing.header(metadata, []))
        self._data_size = 0

    def add(self, name: str, tensor: LazyTensor, limits: Shards) -> bool:
        """False if the file would then be past the limits."""
        entry = TensorEntry(name, tensor.shape, FORMATS[tensor.encoded or "F32"].id, self._data_size)
        header_size = self._header_size + len(packing.table_row(entry))
        data_size = self._data_size + self._padded(stored_size(tensor))
        if len(self.table) >= limits.tensors or self._padded(header_size) + data_size > limits.size:
            return False
        self.table.append(entry)
        self._header_size = header_size
        self._data_size = data_size
        return True

    @property
    def size(self) -> int:
        return self._padded(self._header_size) + self._data_size

    def write(self, file: BinaryIO, data: packing.Packed) -> None:
        file.write(data)
        file.write(bytes(self._padded(len(data)) - len(data)))

    def _padded(self, size: int) -> int:
        return size + -size % self._alignment


def _lay_out(
    out: Path, metadata: dict[str, packing.Packed], tensors: Mapping[str, LazyTensor], shards: Shards | None
) -> dict[Path, _Content]:
    def split_keys(number: int, count: int) -> dict[str, packing.Packed]:
        keys = {"no": np.uint16(number), "count": np.uint16(count), "tensors.count": np.int32(len(tensors))}
        return _packed({f"split.{key}": value for key, value in keys.items()}) if shards else {}

    limits = shards or Shards()
    repeated = {key: metadata[key] for key in metadata.keys() & {_ALIGNMENT}}
    contents = [_Content(metadata | split_keys(0, 0))]
    if contents[0].size > limits.size:
        raise RequestError(f"the metadata alone has {contents[0].size:,} bytes; allow larger shards")
    for name, tensor in tensors.items():
        if not contents[-1].add(name, tensor, limits):
            contents.append(_Content(repeated | split_keys(0, 0)))
            if not contents[-1].add(name, tensor, limits):
                raise RequestError(f"the tensor {name} alone has {stored_size(tensor):,} bytes; allow larger shards")
    if not shards:
        return {out: contents[0]}
    if (count := len(contents)) > _MAX_SHARDS:
        raise RequestError(f"GGUF allows {_MAX_SHARDS} shards, not {count}; allow larger ones")
    for number, content in enumerate(contents):
        content.metadata |= split_keys(number, count)
    stem = out.stem if out.suffix.lower() == ".gguf" else out.name
    return {out.parent / f"{stem}-{n:05}-of-{count:05}.gguf": content for n, content in enumerate(contents, 1)}


def _packed(metadata: Mapping[str, Any]) -> dict[str, packing.Packed]:
    packed = {}
    for key, value in metadata.items():
        try:
            packed[key] = packing.pack(value)
        except ValueError as error:
            raise ModelFileError(f"the value of {key} does not fit in GGUF: {error}") from error
    return packed


def _bytes(tensor: LazyTensor) -> memoryview:
    data = tensor.load().ravel().view(np.uint8)
    assert data.size == stored_size(tensor), "a tensor's bytes match its shape and format"
    return data.data


def _place(tensor: Tensor) -> tuple[int, int]:
    return id(tensor.mapping), tensor.offset
