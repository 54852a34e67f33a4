"""Small GGUF files that only the store has to understand, and folders of them as other programs keep them."""

import json
import tempfile
from pathlib import Path

import gguf
import numpy as np

from support.hub import COMMIT, digest


def write_gguf(path, architecture, metadata=(), tensors=(), **keywords):
    writer = gguf.GGUFWriter(path, architecture, **keywords)
    for key, value in dict(metadata).items():
        unsigned = type(value) is int and value >= 0  # as llama.cpp wants it
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value))
    for name, array in dict(tensors).items():
        writer.add_tensor(name, array.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def shards(fill, count, architecture="llama"):
    """The bytes of a model's files, of 400 kB each."""
    tensors = {f"t{i}": np.full((100, 1000), fill) for i in range(count)}
    with tempfile.TemporaryDirectory() as folder:
        split = {"split_max_tensors": 1} if count > 1 else {}
        write_gguf(Path(folder, "m.gguf"), architecture, {"general.file_type": 0}, tensors, **split)
        return [path.read_bytes() for path in sorted(Path(folder).iterdir())]


def weights(fill, architecture="llama"):
    return shards(fill, 1, architecture)[0]


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def put_in_ollama(folder, registry, name):
    put(folder / "manifests" / "registry.ollama.ai" / name.replace(":", "/"), registry.manifests[name])
    manifest = json.loads(registry.manifests[name])
    for layer in [manifest["config"], *manifest["layers"]]:
        put(folder / "blobs" / layer["digest"].replace(":", "-"), registry.blobs[layer["digest"]])


def put_in_newer_ollama(folder, registry, name, link=True):
    """A name is a link to its manifest's blob, except on Windows. Every blob that the registry has is there."""
    text = registry.manifests[name]
    for data in [text, *registry.blobs.values()]:
        put(folder / "blobs" / digest(data).replace(":", "-"), data)
    file = put(folder / "manifests-v2" / "ollama.com" / name.replace(":", "/"), text)
    if link:
        file.unlink()
        file.symlink_to(f"../../../../blobs/{digest(text).replace(':', '-')}")


def put_in_cache(cache, repository, files):
    folder = cache / f"models--{repository.replace('/', '--')}"
    put(folder / "refs" / "main", COMMIT.encode())
    for name, data in files.items():
        link = folder / "snapshots" / COMMIT / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(put(folder / "blobs" / digest(data)[7:], data))
