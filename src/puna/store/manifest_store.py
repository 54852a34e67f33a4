"""Manifest stores, which are folders of manifests and blobs: puna's own, and Ollama's, which puna only reads."""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from puna.errors import ModelFileError, PunaError, RequestError, ResourceError
from puna.files import remove_abandoned
from puna.store import blobs, manifest, names
from puna.store.blobs import PendingLayer
from puna.store.manifest import Layer, Manifest, ModelConfig, decode
from puna.store.model import Details, Origin, StoredModel
from puna.store.names import Name
from puna.store.permissions import keep_private

_SERVICE_FOLDERS = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama")  # of Ollama as a Linux service
_SEARCH_RETRIES = 10
_TREES = ("manifests", "manifests-v2")  # Newer versions of Ollama write the second, whose names hide the first's.
_SHADOW = re.compile("llamacpp:[0-9a-f]{64}")  # Such a name only keeps an older Ollama from removing a variant's blobs.


@dataclass(frozen=True)
class ManifestEntry:
    """One manifest in one folder."""

    name: Name
    file: Path
    folder: Path
    origin: Origin

    def manifest(self) -> Manifest:
        return decode(self.text(), Manifest, self.file)

    def text(self) -> bytes:
        """The manifest's bytes.

        Ollama's file may be a link to a blob, and may list a manifest for each of its runners.
        """
        with blobs.disk(), self.file.open("rb") as stream:
            text = stream.read(manifest.MAX_TEXT)
        return manifest.gguf_variant(text, self.name, lambda digest: blobs.read_small(digest, [self.folder]))

    def is_converted_from(self, state: str) -> bool:
        """Whether it is whole, and was made from a checkpoint in this state."""
        with suppress(PunaError):
            self.model()
            return bool(self._decoded(self.manifest().config, ModelConfig).converted_from == state)
        return False

    def parts(self) -> list[PendingLayer]:
        return [blobs.linked(layer, self._path(layer)) for layer in self.manifest().blobs]

    def model(self) -> StoredModel:
        text = self.text()
        listed = decode(text, Manifest, self.file)
        listed.require_runnable(self.name)
        config: ModelConfig = self._decoded(listed.config, ModelConfig)
        parameters = [self._decoded(layer, dict[str, Any] | None) for layer in listed.of(manifest.PARAMETERS)]
        messages = [self._decoded(layer, list[dict[str, Any]] | None) for layer in listed.of(manifest.MESSAGES)]
        with blobs.disk():
            modified = datetime.fromtimestamp(self.file.stat().st_mtime, UTC)
        return StoredModel(
            name=str(self.name),
            digest=hashlib.sha256(text).hexdigest(),
            size=sum(layer.size for layer in listed.blobs),
            modified=modified,
            origin=self.origin,
            details=details(config, listed.of(manifest.MODEL)[0].parent),
            path=self._weights(listed.of(manifest.MODEL)),
            draft=self._draft(listed.of(manifest.DRAFT)),
            projectors=[self._path(layer) for layer in listed.of(manifest.PROJECTOR)],
            adapters=[self._path(layer) for layer in listed.of(manifest.ADAPTER)],
            template="".join(self._texts(listed.of(manifest.TEMPLATE, manifest.OLD_TEMPLATE)[-1:])),
            system="".join(self._texts(listed.of(manifest.SYSTEM)[-1:])),
            licenses=self._texts(listed.of(manifest.LICENSE)),
            parameters={key: value for layer in parameters for key, value in (layer or {}).items()},
            messages=[message for layer in messages for message in layer or []],
            renderer=config.renderer,
            parser=config.parser,
            requires=config.requires,
        )

    def _path(self, layer: Layer) -> Path:
        with blobs.disk():
            if not blobs.present(layer, self.folder):
                raise ModelFileError(f"the blob {layer.digest} of {self.name} is missing or cut short; pull it again")
        return blobs.path(layer.digest, self.folder)

    def _weights(self, layers: list[Layer]) -> Path:
        files = [self._path(layer) for layer in layers]
        return weights_path(layers, self.folder) if len(files) > 1 else files[0]

    def _draft(self, layers: list[Layer]) -> Path | None:
        """The draft's path. The model works without it, so a damaged draft is only detected and left out at load."""
        try:
            return self._weights(layers) if layers else None
        except ModelFileError:
            return blobs.path(layers[0].digest, self.folder)

    def _read(self, layer: Layer) -> bytes:
        with blobs.disk():
            return self._path(layer).read_bytes()

    def _texts(self, layers: list[Layer]) -> list[str]:
        return [self._read(layer).decode(errors="replace") for layer in layers]

    def _decoded(self, layer: Layer, kind: Any) -> Any:
        return decode(self._read(layer), kind, f"the blob {layer.digest} of {self.name}")


def details(config: ModelConfig, parent: str = "") -> Details:
    return Details(
        parent_model=parent,
        family=config.model_family,
        families=config.model_families or [],
        parameter_size=config.model_type,
        quantization_level=config.file_type,
    )


def ollama_folders() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    return [Path.home() / ".ollama" / "models", *map(Path, _SERVICE_FOLDERS)]


def own_entries(model: str = "") -> dict[str, ManifestEntry]:
    keep_private(blobs.root())
    return _entries(blobs.root(), "puna", model)


def all_entries(model: str = "") -> dict[str, ManifestEntry]:
    """Entries by their names' keys, or only those with this `model` part. puna's own hide Ollama's."""
    found: dict[str, ManifestEntry] = {}
    for folder in ollama_folders():
        found = _entries(folder, "ollama", model) | found
    return found | own_entries(model)


def _entries(folder: Path, origin: Origin, wanted: str = "") -> dict[str, ManifestEntry]:
    any_case = "".join(f"[{letter.lower()}{letter.upper()}]" if letter.isalpha() else letter for letter in wanted)
    entries = {}
    for tree in _TREES:
        with suppress(PermissionError):  # a service's folder may be closed to this user
            for file in _matching(folder / tree, f"*/*/{any_case or '*'}/*"):
                host, owner, model, tag = file.parts[-4:]
                with suppress(RequestError):  # such as a file that is still being written
                    name = names.parse(f"{unquote(host)}/{owner}/{model}:{tag}")
                    if origin == "puna" or not _SHADOW.fullmatch(str(name)):
                        entries[name.key] = ManifestEntry(name, file, folder, origin)
    return entries


def _matching(folder: Path, pattern: str) -> list[Path]:
    """Glob with retries, since a search fails if another process removes a model's folder just as it is entered."""
    for _ in range(_SEARCH_RETRIES):
        with suppress(FileNotFoundError):
            return list(folder.glob(pattern))
    with blobs.disk():
        return list(folder.glob(pattern))


def weights_path(layers: list[Layer], folder: Path) -> Path:
    """The path from which to read these weight blobs.

    Shards are linked under the names by which they find each other.
    """
    if len(layers) == 1:
        return blobs.path(layers[0].digest, folder)
    own = folder == blobs.root()
    shards = _shard_folder(layers, "" if own else ascii(folder))
    files = [shards / f"model-{number:05}-of-{len(layers):05}.gguf" for number in range(1, len(layers) + 1)]
    for layer, file in zip(layers, files):
        if not file.exists():
            (blobs.link if own else blobs.point_to)(blobs.path(layer.digest, folder), file)
    return files[0]


def _shard_folder(layers: list[Layer], owner: str = "") -> Path:
    key = owner + "".join(layer.digest for layer in layers)
    return blobs.root() / "shards" / hashlib.sha256(key.encode()).hexdigest()[:32]


def publish(name: Name, text: bytes, parts: list[PendingLayer]) -> StoredModel:
    """Store the blobs and then their manifest, replacing any model of this name."""
    while True:  # another model's removal may take a shared blob before the manifest is there to claim it
        for part in parts:
            part.stored()
        with blobs.locked("the store"):
            if all(blobs.present(part.layer) for part in parts):
                file = blobs.root().joinpath("manifests", quote(name.host, safe=""), *name[1:])
                entry = own_entries().get(name.key, ManifestEntry(name, file, blobs.root(), "puna"))
                replaced = _manifests([entry])
                with blobs.writing(entry.file) as stream:
                    stream.write(text)
                _sweep(_files(replaced))
                return entry.model()


def remove(entry: ManifestEntry) -> None:
    with blobs.locked("the store"), blobs.disk():
        removed = _manifests([entry])
        entry.file.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in entry.file.parents[:3]:
                folder.rmdir()
        _sweep(_files(removed))


def release(digests: Iterable[str]) -> None:
    """Remove these blobs, unless a model uses them."""
    with blobs.locked("the store"):
        _sweep({blobs.path(digest) for digest in digests})


def _manifests(entries: Iterable[ManifestEntry], ignored: type[PunaError] = PunaError) -> list[Manifest]:
    """The readable manifests of these entries. A damaged one must not stop a model from being replaced or removed."""
    readable = []
    for entry in entries:
        with suppress(ignored):
            readable.append(entry.manifest())
    return readable


def _files(manifests: list[Manifest]) -> set[Path]:
    shards = {_shard_folder(listed.of(kind)) for listed in manifests for kind in (manifest.MODEL, manifest.DRAFT)}
    return shards | {blobs.path(layer.digest) for listed in manifests for layer in listed.blobs}


def _sweep(released: set[Path]) -> None:
    """Garbage-collect files that no model uses: those just released, and those that unfinished jobs left long ago."""
    try:
        used = _files(_manifests(own_entries().values(), ignored=ModelFileError))
    except ResourceError:  # a manifest that cannot be opened just now may name any blob
        return
    for folder in ("blobs", "shards", "scratch"):
        remove_abandoned(blobs.root() / folder)
        for path in set((blobs.root() / folder).glob("*")) - used:
            with suppress(OSError):  # Windows keeps a file that is in use; a later sweep takes it
                if path in released or time.time() - path.lstat().st_ctime > blobs.ABANDONED_SECONDS:
                    (shutil.rmtree if path.is_dir() else os.unlink)(path)
