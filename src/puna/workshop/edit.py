"""Looking into GGUF files, and copying them with other metadata or in other shards."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from puna import gguf
from puna.api.loading import Name, Progress
from puna.errors import RequestError
from puna.gguf import packing
from puna.gguf.header import MAX_NAME_LENGTH
from puna.gguf.writer import Shards, rewrite
from puna.models.model_file import read_model
from puna.store import locate
from puna.validation import Positive, check_path, checked

_SHARD_TENSORS = 128  # as in llama.cpp


class TensorInfo(NamedTuple):
    type: str
    shape: tuple[int, ...]  # in NumPy's order, so the row width is last
    size: int  # in bytes


@dataclass(frozen=True, repr=False)
class Contents:
    paths: tuple[Path, ...]
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    def __repr__(self) -> str:
        return f"<{self.paths[0]}: {len(self.metadata)} keys, {len(self.tensors)} tensors>"


def show(model: Name, *, progress: Progress | None = None) -> Contents:
    """A model's metadata and its table of tensors. No weights are read."""
    file = read_model(locate(model, progress))
    tensors = {
        name: TensorInfo(t.format.name, t.shape, t.data.size) for name, t in (file.tensors | file.embedded).items()
    }
    return Contents(file.paths, dict(file.metadata), tensors)


def split(
    model: Name,
    out: Name,
    *,
    max_size: int | None = None,
    max_tensors: int | None = None,
    progress: Progress | None = None,
) -> list[Path]:
    """Write the model as OUT-00001-of-0000N.gguf and so on, and return their paths.

    No file has more than `max_size` bytes or `max_tensors` tensors. With neither, the limit is 128 tensors.
    """
    check_path(out, "out")
    size, tensors = checked([max_size, max_tensors], list[Positive | None], "max_size or max_tensors")
    shards = Shards(tensors or (math.inf if size else _SHARD_TENSORS), size or math.inf)
    return rewrite(read_model(locate(model, progress)), out, shards=shards, progress=progress)


def merge(model: Name, out: Name, *, progress: Progress | None = None) -> None:
    """Write a model as one file, given any of its shards."""
    check_path(out, "out")
    rewrite(read_model(locate(model, progress)), out, progress=progress)


def edit(
    model: Name,
    out: Name,
    *,
    set: Mapping[str, Any] | None = None,
    remove: Iterable[str] = (),
    chat_template: Name | None = None,
    progress: Progress | None = None,
) -> None:
    """Write a copy with some keys set and others removed. `chat_template` is a name, a path or Jinja source.

    A key that the file has keeps its type, and text given for one that is not text is read as JSON. A new key's type
    is that of its value, which may be a NumPy one; plain whole numbers get 32 bits, as llama.cpp expects.
    """
    check_path(out, "out")
    if not isinstance(set, Mapping | None) or not isinstance(remove, Iterable):
        raise RequestError("set must be a dict of keys and values, and remove a list of keys")
    if not isinstance(chat_template, str | None):  # a text may be the template itself
        check_path(chat_template, "chat_template")
    values = dict(set or {})
    removed = [remove] if isinstance(remove, str) else list(remove)
    if chat_template is not None:
        if "tokenizer.chat_template" in values:
            raise RequestError("the chat template is given twice; leave out one")
        values["tokenizer.chat_template"] = _template(chat_template)
    if not values and not removed:
        raise RequestError("there is nothing to change; give a key to set or remove, or a chat template")
    file = read_model(locate(model, progress))
    for key in checked([*values, *removed], list[str], "key"):
        _check_key(key)
    for key in removed:
        if key in values or key not in file.stored_metadata:
            raise RequestError(
                f"cannot remove {key}: {'it is also to be set' if key in values else 'the model lacks it'}"
            )
    changes = {key: _packed(file, key, value) for key, value in values.items()}
    rewrite(file, out, metadata=changes | dict.fromkeys(removed), progress=progress)


def _template(given: Name) -> str:
    from puna.chat.named import template_source
    from puna.chat.template import MAX_SOURCE

    if len(source := template_source(given)) > MAX_SOURCE:
        raise RequestError(f"the chat template has more than {MAX_SOURCE:,} characters; shorten it")
    return source


def _check_key(key: str) -> None:
    if not 0 < len(key) <= MAX_NAME_LENGTH or not key.isprintable() or " " in key:
        raise RequestError(f"{key[:80]!r} cannot be a key; use a name such as general.license")
    if key == "general.alignment" or key.startswith("split."):
        raise RequestError(f"{key} describes how the file is laid out, so it cannot be edited")


def _packed(file: gguf.ModelFile, key: str, value: Any) -> memoryview:
    try:
        if key in file.stored_metadata and not isinstance(value, np.generic | np.ndarray):
            value = _like(file.stored_metadata[key], value)
        elif type(value) is int and value < 0:
            value = np.int32(value)
        return memoryview(packing.pack(value))
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise RequestError(f"{key} cannot take that value: {error}") from error


def _like(old: memoryview, value: Any) -> Any:
    """The value in the type of the old one."""
    dtype = packing.number_type(old)
    item: Any = str if dtype is None else {"b": bool, "f": float}.get(dtype.kind, int)
    wanted = list[item] if packing.is_list(old) else item
    if isinstance(value, str) and wanted is not str:
        with suppress(msgspec.DecodeError):
            value = msgspec.json.decode(value.lower() if item is bool else value)
    value = msgspec.convert(value, wanted)
    with np.errstate(over="raise"):
        return value if dtype is None else np.array(value, dtype)[()]
