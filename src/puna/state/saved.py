"""A sequence's state as a file.

Version 2 is a safetensors file. It holds the source and the tokens, with an image's as the prefix cache knows them,
each group's pages from the first that is still in its window, and the state slot. Its metadata names the format, the
model and any adapters, and has a SHA-256 of the arrays. If the source is rows of images, `attended` has a zero for
each. In version 1, quantized keys and values are not rotated, and the model's digest includes a draft file's MTP heads.

Only `copied` and `restore` touch the KV cache, and they do no I/O, so the engine's thread never waits for a disk. They
pause after each page, so that other requests can have their steps.
"""

import hashlib
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.errors import ModelFileError, RequestError, ResourceError
from puna.files import replacing
from puna.graph.kv_encoding import decode, encode, hadamard
from puna.graph.layout import PAGE, Head, Layout
from puna.graph.step import NONE
from puna.state.kv_cache import KVCacheManager, Sequence, scope_of
from puna.state.pool import PagePool
from puna.system import available_memory

FORMAT = "puna state"
VERSION = "2"
_UNROTATED_VERSION = "1"

Arrays = dict[str, NDArray[Any]]


class Origin(NamedTuple):
    """What a state was computed with: the digests of a model and of any adapters, and the cache's format."""

    model: str
    adapters: bytes
    kv_type: str
    model_with_draft: Callable[[], str]  # version 1 counted the MTP heads of a draft's file as the model's

    def has_model(self, digest: str | None, version: str) -> bool:
        return digest == self.model or (version == _UNROTATED_VERSION and digest == self.model_with_draft())


class SavedState(NamedTuple):
    """What was read from a file."""

    path: str
    arrays: Arrays
    version: str


def _checksum(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
        digest.update(arrays[name].data)
    return digest.hexdigest()


def _locations(kv_cache: KVCacheManager, sequence: Sequence) -> dict[str, tuple[PagePool, int]]:
    """Where each part of the state is. Pages are numbered back from the last."""
    pages = {"slot": [(kv_cache.state_slots, slot) for slot in sequence.state_slots.values()]}
    for c, (pool, table) in enumerate(zip(kv_cache.page_pools, sequence.pages)):
        pages[f"cache {c}"] = [(pool, page) for page in table if page != NONE]
    return {f"{name}, {len(some) - i}": page for name, some in pages.items() for i, page in enumerate(some)}


def copied(
    kv_cache: KVCacheManager, sequence: Sequence, source: list[int], tokens: list[int]
) -> Generator[None, None, Arrays]:
    """All that a file holds."""
    pages = _locations(kv_cache, sequence)
    if (size := sum(pool.page_bytes for pool, _ in pages.values())) > available_memory():
        raise ResourceError(f"saving this state takes {size >> 20} MiB of free memory; close other programs")
    arrays: Arrays = {"source": np.array(source, np.int64), "tokens": np.array(tokens, np.int64)}
    for name, (pool, page) in pages.items():
        arrays[name] = pool.read(page)
        yield
    if sequence.source_length > len(source):
        arrays["attended"] = np.zeros(sequence.source_length, np.uint8)
    for c, cache in enumerate(kv_cache.layout.caches):
        # The rest of the last page may hold someone else's conversation.
        if sequence.pages[c] and (used := (sequence.source_length if cache.holds == "source" else len(tokens)) % PAGE):
            for region in cache.regions:
                for plane in region.view(arrays[f"cache {c}, 1"]).values():
                    plane[used:] = 0
    return arrays


def write(path: Path, arrays: Arrays, origin: Origin) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    header = {"format": FORMAT, "version": VERSION, "model": origin.model, "kv_type": origin.kv_type}
    header |= {"adapters": origin.adapters.hex()} if origin.adapters else {}
    with replacing(path) as partial:
        try:
            save_file(arrays, partial, header | {"sha256": _checksum(arrays)})
        except SafetensorError as error:
            raise OSError(str(error)) from error


def read(path: Path, origin: Origin) -> SavedState:
    from safetensors import SafetensorError, safe_open

    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise RequestError(f"there is no file at {path}; check the path")
        with safe_open(path, "numpy", backend="pread") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT or header.get("version") not in (VERSION, _UNROTATED_VERSION):
                raise ModelFileError(f"{path} is not a state that this version of puna can read")
            if not origin.has_model(header.get("model"), header["version"]):
                raise RequestError(f"{path} was saved from another model; load that model to restore it")
            if header.get("adapters", "") != origin.adapters.hex():
                raise RequestError(f"{path} was saved with other adapters or scales; choose those to restore it")
            if header.get("kv_type") != origin.kv_type:
                raise RequestError(f"{path} was saved with kv_type {header.get('kv_type')!r}; load the model with that")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, TypeError, AttributeError) as error:  # the last two for types that NumPy lacks
        raise ModelFileError(f"cannot read the saved state {path}: {error}") from error
    if header.get("sha256") != _checksum(arrays):
        raise ModelFileError(f"the saved state {path} is damaged: its checksum does not match")
    return SavedState(str(path), arrays, header["version"])


def restore(
    state: SavedState, kv_cache: KVCacheManager, context: int, adapters: bytes, salt: bytes
) -> Generator[None, None, int]:
    """Put what was read from a file in the prefix cache, and return the length of its source, or else its own."""
    path = state.path
    arrays = dict(state.arrays)
    damaged = ModelFileError(f"the saved state {path} does not have the arrays that this model needs")
    texts = [arrays.pop(name, np.zeros(())) for name in ("source", "tokens")]
    if any(text.ndim != 1 or text.dtype != np.int64 for text in texts):
        raise damaged
    if max(map(len, texts)) > context:
        raise RequestError(f"{path} holds {max(map(len, texts))} tokens, but the context holds {context}")
    source, tokens = (text.tolist() for text in texts)
    source_length = len(source) or arrays.pop("attended", np.zeros(0)).size
    if source_length > context:
        raise RequestError(f"{path} holds {source_length} tokens of images, but the context holds {context}")
    if source_length and not any(cache.holds == "source" for cache in kv_cache.layout.caches):
        raise damaged
    sequence = kv_cache.empty()
    try:
        if not _reserve(kv_cache, sequence, source_length, len(tokens)):
            raise ResourceError(f"there is no room in the cache for {path} just now; try again when fewer requests run")
        pages = _locations(kv_cache, sequence)
        wanted = {name: ((pool.page_bytes,), np.dtype(np.uint8)) for name, (pool, _) in pages.items()}
        if {name: (array.shape, array.dtype) for name, array in arrays.items()} != wanted:
            raise damaged
        if state.version == _UNROTATED_VERSION and kv_cache.layout.kv_type != "f16":
            yield from _rotate_pages(arrays, kv_cache.layout)
        for name, (pool, page) in pages.items():
            pool.write(page, arrays[name])
            yield
        kv_cache.cache_prefix(sequence, scope_of(adapters, salt, source), tokens, [len(tokens)])
    finally:
        kv_cache.release(sequence)
    return len(source or tokens)


def _rotate_pages(arrays: Arrays, layout: Layout) -> Generator[None, None, None]:
    """Migrate the quantized pages of version 1, which rounds them a second time."""
    for c, cache in enumerate(layout.caches):
        for name in [name for name in arrays if name.startswith(f"cache {c},")]:
            arrays[name] = arrays[name].copy()
            for region in cache.regions:
                _rotate_region(region.view(arrays[name]), region.head)
                yield


def _rotate_region(planes: Arrays, head: Head) -> None:
    for name, size in (("keys", head.key_rotation), ("values", head.value_rotation)):
        if name in planes:
            encode(planes, name, slice(None), hadamard(np.nan_to_num(decode(planes, name, head.bits)), size), head.bits)


def _reserve(kv_cache: KVCacheManager, sequence: Sequence, source_length: int, length: int) -> bool:
    """A page at a time, so that windows are dropped on the way."""
    if not kv_cache.reserve_source(sequence, source_length):
        return False
    kv_cache.commit(sequence, 0)
    while sequence.length < length:
        end = min(sequence.length + PAGE, length)
        if not kv_cache.reserve(sequence, end):
            return False
        kv_cache.commit(sequence, end)
    return True
