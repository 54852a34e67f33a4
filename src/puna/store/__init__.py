"""The model store: puna's own models, and those found in the user's Ollama and Hugging Face folders.

Only `resolve`, `locate`, `locate_adapter`, `as_stored`, `conversions` and the two that read a Modelfile take paths.
Everything else takes names and digests, validates them, and is safe to offer over HTTP.
A malformed name or digest is a RequestError, an unknown one a ModelNotFoundError, a full disk a ResourceError.
Every function blocks, and may be called from many threads and processes at once. The long ones call `progress` with
each Event, and raise CancelledError soon after `cancel` is set.
"""

import os
from collections.abc import Iterable

from puna.store import blobs, conversions, names
from puna.store.catalog import delete, find, models
from puna.store.creation import copy, create, create_from_modelfile, recipe_of_modelfile
from puna.store.locating import as_stored, locate, locate_adapter, resolve
from puna.store.model import Description, Details, ModelSource, Recipe, StoredModel, Summary
from puna.store.progress import CancelledError, ProgressEvent
from puna.store.remote import pull, push

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # or its library reports what else is installed

__all__ = [
    "CancelledError",
    "Description",
    "Details",
    "ModelSource",
    "ProgressEvent",
    "Recipe",
    "StoredModel",
    "Summary",
    "add_blob",
    "as_stored",
    "conversions",
    "copy",
    "create",
    "create_from_modelfile",
    "delete",
    "find",
    "has_blob",
    "locate",
    "locate_adapter",
    "models",
    "names",
    "pull",
    "push",
    "recipe_of_modelfile",
    "resolve",
    "show",
    "summary",
]


def show(model: StoredModel | str, *, verbose: bool = False) -> Description:
    """Describe a stored model. Long lists in the metadata, such as the vocabulary, are empty unless `verbose`."""
    from puna.store.description import describe

    return describe(find(model) if isinstance(model, str) else model, verbose)


def summary(model: StoredModel) -> Summary:
    """A model's capabilities and sizes, which are read only once."""
    from puna.store.description import summarize

    return summarize(model)


def has_blob(digest: str) -> bool:
    """Whether a recipe can use the blob `sha256:HEX`."""
    return blobs.path(names.checked_digest(digest)).is_file()


def add_blob(digest: str, chunks: Iterable[bytes]) -> None:
    """Store a blob. If its bytes do not have this digest, nothing is kept and it is a RequestError."""
    blobs.write(names.checked_digest(digest), chunks)
