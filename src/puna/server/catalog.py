"""The models on offer: those named on the command line, and those in the store."""

from collections.abc import Sequence
from dataclasses import replace

from puna import store
from puna.store import StoredModel


class Catalog:
    """Only the command line's names may be paths or start downloads."""

    def __init__(self, names: Sequence[str], alias: str | None = None) -> None:
        offered = [alias, *names[1:]] if alias else names
        given = {name: store.as_stored(source) for name, source in zip(offered, names)}
        self._files = {name: replace(model, name=name) for name, model in given.items() if model.origin == "file"}
        self._stored_names = {name: model.name for name, model in given.items() if name not in self._files}
        self._given_names = {stored: name for name, stored in self._stored_names.items()}
        self.first = next(iter(offered), None)

    def find(self, name: str) -> StoredModel:
        spellings = [given for given in (*self._files, *self._stored_names) if store.names.same(given, name)]
        for given in (name, *spellings):
            if given in self._files:
                return self._files[given]
            if given in self._stored_names:
                return self._renamed(store.find(self._stored_names[given]))
        return self._renamed(store.find(name))

    def models(self) -> list[StoredModel]:
        return [*self._files.values(), *map(self._renamed, store.models())]

    def _renamed(self, model: StoredModel) -> StoredModel:
        return replace(model, name=self._given_names.get(model.name, model.name))
