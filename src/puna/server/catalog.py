"""The models on offer: those named on the command line, and those in the store."""

from collections.abc import Sequence
from dataclasses import replace

from puna import store
from puna.store import StoredModel


class Catalog:
    """Only the command line's names may be paths or start downloads."""

    def __init__(self, names: Sequence[str]) -> None:
        given = {name: store.as_stored(name) for name in names}
        self._files = {name: model for name, model in given.items() if model.origin == "file"}
        self._given_names = {model.name: name for name, model in given.items() if name not in self._files}
        self.first = next(iter(names), None)

    def find(self, name: str) -> StoredModel:
        return self._files.get(name) or self._files.get(name.removesuffix(":latest")) or self._renamed(store.find(name))

    def models(self) -> list[StoredModel]:
        return [*self._files.values(), *map(self._renamed, store.models())]

    def _renamed(self, model: StoredModel) -> StoredModel:
        return replace(model, name=self._given_names.get(model.name, model.name))
