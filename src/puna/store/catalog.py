"""Every model that is on this machine, by name."""

import logging
from difflib import get_close_matches

from puna.errors import ModelNotFoundError, PunaError, RequestError
from puna.store import hf_cache, manifest_store, names
from puna.store.model import StoredModel
from puna.store.names import Name

log = logging.getLogger(__name__)


def entry(text: str) -> manifest_store.ManifestEntry | None:
    meanings = names.meanings(text)
    entries = manifest_store.all_entries(meanings[0].model)
    found = [entries[name.key] for name in meanings if name.key in entries]
    return min(found, key=lambda entry: entry.origin != "puna", default=None)


def lookup(text: str) -> StoredModel | None:
    if found := entry(text):
        return found.model()
    name = names.meanings(text)[-1]
    return hf_cache.find(name) if name.host == names.HUB else None


def find(name: str) -> StoredModel:
    """The stored model of this name. Nothing is downloaded, and a path is not a name.

    `puna.load` takes the result, and applies its system prompt, parameters, messages, template and draft.
    """
    if model := lookup(name):
        return model
    raise ModelNotFoundError(f"model {name!r} not found; check the name, or pull it{nearest(name)}")


def nearest(text: str) -> str:
    """A suffix for an error message that suggests the most similar stored name, if there is one."""
    stored = {entry.name.model.lower(): entry.name for entry in manifest_store.all_entries().values()}
    close = get_close_matches(names.parse(text).model.lower(), stored, n=1, cutoff=0.75)
    return f" (the nearest stored model is {stored[close[0]]})" if close else ""


def models() -> list[StoredModel]:
    """Every stored model, newest first. One that cannot be used is logged and left out."""
    entries = manifest_store.all_entries()
    found = []
    listed: dict[str, Name] = {name.key: name for name in hf_cache.listed()} | {k: e.name for k, e in entries.items()}
    for key, name in listed.items():
        try:
            found.append(entries[key].model() if key in entries else hf_cache.find(name))
        except PunaError as error:
            log.warning("%s is left out: %s", name, error)
    return sorted(filter(None, found), key=lambda model: model.modified, reverse=True)


def delete(name: str) -> None:
    """Remove a model and the files that no other uses. One in another program's folder is a RequestError."""
    found = entry(name)
    if found and found.origin == "puna":
        return manifest_store.remove(found)
    if found:
        raise RequestError(f"{found.name} is Ollama's, in {found.folder}; remove it with `ollama rm`")
    raise RequestError(f"{find(name).name} is in the Hugging Face cache; remove it with `hf cache rm`")
