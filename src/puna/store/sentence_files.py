"""Finds the sentence-transformers files of a model that puna 0.1.0 converted without them."""

import logging
import re
from pathlib import Path

from puna.errors import PunaError
from puna.models.sentence_settings import FILES
from puna.store import blobs, hf_cache, manifest, manifest_store, names

log = logging.getLogger(__name__)

_SECONDS = 5  # a load waits no longer than this for a hub that does not answer


def sentence_files(weights: Path, name: str) -> Path | None:
    """A folder with those files, from the Hugging Face cache or downloaded once. The stored model is not changed.

    `name` is the GGUF's general.name, which conversion took from the repository, and which copies keep.
    """
    kept = blobs.root() / "sentence-transformers" / weights.name
    if kept.is_dir():
        return kept
    if not (repository := _repository(weights, name)):
        return None
    for snapshot in hf_cache.snapshots(hf_cache.folder(repository)):
        if any(snapshot.glob("sentence_*_config.json")):
            return snapshot
    return _downloaded(repository, kept)


def _repository(weights: Path, name: str) -> str | None:
    """The repository that these weights, or those that they were quantized from, were pulled from."""
    if weights.parent != blobs.root() / "blobs":
        return None
    pulled = [entry for entry in manifest_store.own_entries().values() if entry.name.host == names.HUB]
    namesakes = [entry for entry in pulled if entry.name.model.lower() == name.lower()]
    same = [entry for entry in namesakes if _has_weights(entry, weights)]
    repositories = {entry.name.repository for entry in same or namesakes}
    return repositories.pop() if len(repositories) == 1 else None


def _has_weights(entry: manifest_store.ManifestEntry, weights: Path) -> bool:
    try:
        return any(blobs.path(layer.digest) == weights for layer in entry.manifest().of(manifest.MODEL))
    except PunaError:
        return False


def _downloaded(repository: str, kept: Path) -> Path | None:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]  # Of whichever HTTP client it uses.

    api = HfApi()
    try:
        info = api.model_info(repository, timeout=_SECONDS)
        with blobs.scratch() as scratch:
            folder = scratch / "files"
            folder.mkdir()
            for file in info.siblings or []:
                if re.fullmatch(FILES, file.rfilename):
                    api.hf_hub_download(repository, file.rfilename, revision=info.sha, local_dir=folder)
            folder.rename(blobs.with_parents(kept))
    except (OSError, ValueError, HTTPError, PunaError) as error:
        log.debug("cannot download the settings of %s: %s", repository, error)
    return kept if kept.is_dir() else None  # another process may have got there first
