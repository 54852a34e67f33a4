"""Turns metadata and a table of tensors into the bytes of a GGUF header."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from puna.gguf.header import ARRAY, BOOL, SCALARS, STRING, TensorEntry

Packed = bytes | memoryview

_VERSION = 3
_KINDS = {np.dtype("<" + code): kind for kind, code in SCALARS.items()}
# llama.cpp checks value types. It expects unsigned integers for scalars and signed ones in lists.
_ALONE = {bool: BOOL, int: _KINDS[np.dtype("<u4")], float: _KINDS[np.dtype("<f4")], str: STRING}
_LISTED = _ALONE | {int: _KINDS[np.dtype("<i4")]}


def pack(value: Any) -> Packed:
    """A value with its type first. NumPy's values keep their types, and a memoryview is packed already.

    Raises ValueError for what GGUF cannot hold.
    """
    if isinstance(value, memoryview):
        return value
    if isinstance(value, bytes):
        value = np.frombuffer(value, np.uint8)
    try:
        if isinstance(value, np.generic):
            return struct.pack("<I", _KINDS[value.dtype]) + value.tobytes()
        if isinstance(value, np.ndarray) and value.ndim == 1:
            return struct.pack("<IIQ", ARRAY, _KINDS[value.dtype], len(value)) + value.tobytes()
        if isinstance(value, list | tuple):
            kind, *others = {_LISTED[cls] for cls in set(map(type, value))} or {STRING}
            if others:
                raise ValueError("a list's items must be of one type")
            return struct.pack("<IIQ", ARRAY, kind, len(value)) + _items(kind, value)
        return struct.pack("<I", _ALONE[type(value)]) + _items(_ALONE[type(value)], [value])
    except KeyError as error:
        raise ValueError(f"GGUF has no type for {error}") from error
    except (struct.error, OverflowError) as error:
        raise ValueError(error) from error


def is_list(packed: Packed) -> bool:
    return struct.unpack_from("<I", packed) == (ARRAY,)


def number_type(packed: Packed) -> np.dtype[Any] | None:
    """The dtype of a packed number or flag, or of the items in a list of them."""
    (kind,) = struct.unpack_from("<I", packed, 4 if is_list(packed) else 0)
    return np.dtype("<" + SCALARS[kind]) if kind in SCALARS else None


def header(metadata: Mapping[str, Packed], table: Sequence[TensorEntry]) -> bytes:
    parts: list[Packed] = [b"GGUF", struct.pack("<IQQ", _VERSION, len(table), len(metadata))]
    for key, value in metadata.items():
        parts += [_string(key), value]
    return b"".join([*parts, *map(table_row, table)])


def table_row(entry: TensorEntry) -> bytes:
    name, shape, type_id, offset = entry
    return _string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), type_id, offset)


def _items(kind: int, items: Sequence[Any]) -> bytes:
    return b"".join(map(_string, items)) if kind == STRING else struct.pack(f"<{len(items)}{SCALARS[kind]}", *items)


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data
