"""The models on offer: those named on the command line, and those in the store."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from puna import store
from puna.store import Source, StoredModel, shelf, weights


class Catalog:
    """Only the command line's names may be paths or start downloads."""

    def __init__(self, names: Sequence[str]) -> None:
        sources = {name: store.resolve(name) for name in names}
        self._given_names = {each.name: name for name, each in sources.items() if isinstance(each, StoredModel)}
        self._files = {name: _file(name, each) for name, each in sources.items() if not isinstance(each, StoredModel)}
        self.first = next(iter(names), None)

    def find(self, name: str) -> StoredModel:
        return self._files.get(name) or self._files.get(name.removesuffix(":latest")) or self._renamed(store.find(name))

    def models(self) -> list[StoredModel]:
        return [*self._files.values(), *map(self._renamed, store.models())]

    def _renamed(self, model: StoredModel) -> StoredModel:
        return replace(model, name=self._given_names.get(model.name, model.name))


def _file(name: str, source: Source) -> StoredModel:
    """Hashing the weights would slow the start, so the digest is that of the file's place, size and time."""
    stat = source.path.stat()
    return StoredModel(
        name=name,
        path=source.path,
        digest=hashlib.sha256(ascii((source.path.resolve(), stat.st_size, stat.st_mtime_ns)).encode()).hexdigest(),
        size=stat.st_size,
        modified=datetime.fromtimestamp(stat.st_mtime, UTC),
        details=shelf.details(weights.describe(source.path, has_projector=False)),
        origin="puna",
    )
