"""The model store: puna's own models, and those found in the user's Ollama and Hugging Face folders.

Only `locate` takes a path. Everything else takes names and digests, validates them, and is safe to offer over HTTP.
A malformed name or digest is a RequestError, an unknown one a ModelNotFoundError, a full disk a ResourceError.
Every function blocks, and may be called from many threads and processes at once. The long ones call `progress` with
each Event, and raise CancelledError soon after `cancel` is set.
"""

import threading
from collections.abc import Iterable

from puna.store.locating import locate
from puna.store.model import CancelledError, Description, Details, Event, Recipe, Report, Source, StoredModel

__all__ = [
    "CancelledError",
    "Description",
    "Details",
    "Event",
    "Recipe",
    "Source",
    "StoredModel",
    "add_blob",
    "copy",
    "create",
    "delete",
    "find",
    "has_blob",
    "locate",
    "models",
    "pull",
    "push",
    "show",
]


def find(name: str) -> StoredModel:
    """The stored model of this name. Nothing is downloaded, and a path is not a name.

    `puna.load` takes the result, and applies its system prompt, parameters, messages, template and draft.
    """
    raise NotImplementedError


def models() -> list[StoredModel]:
    """Every stored model, newest first."""
    raise NotImplementedError


def show(model: StoredModel | str, *, verbose: bool = False) -> Description:
    """Describe a stored model. Long lists in the metadata, such as the vocabulary, are empty unless `verbose`."""
    raise NotImplementedError


def pull(
    name: str,
    *,
    progress: Report | None = None,
    cancel: threading.Event | None = None,
    insecure: bool = False,
    any_host: bool = False,
) -> StoredModel:
    """Download a model, or bring it up to date.

    Unless `any_host` is set, which a server must never do, the name may lead only to Hugging Face, the default
    registry or a host in PUNA_ALLOWED_REGISTRIES. `insecure` speaks plain HTTP to a named host.
    """
    raise NotImplementedError


def push(
    name: str,
    *,
    progress: Report | None = None,
    cancel: threading.Event | None = None,
    insecure: bool = False,
    any_host: bool = False,
) -> None:
    """Upload a stored model to the registry in its name. The keywords are those of `pull`."""
    raise NotImplementedError


def create(
    name: str, recipe: Recipe, *, progress: Report | None = None, cancel: threading.Event | None = None
) -> StoredModel:
    """Make a model, replacing any of that name. Nothing is downloaded: the recipe's base must be stored already."""
    raise NotImplementedError


def copy(source: str, destination: str) -> StoredModel:
    """Give a stored model a second name."""
    raise NotImplementedError


def delete(name: str) -> None:
    """Remove a model and the files that no other uses. One in another program's folder is a RequestError."""
    raise NotImplementedError


def has_blob(digest: str) -> bool:
    """Whether a recipe can use the blob `sha256:HEX`."""
    raise NotImplementedError


def add_blob(digest: str, chunks: Iterable[bytes]) -> None:
    """Store a blob. If its bytes do not have this digest, nothing is kept and it is a RequestError."""
    raise NotImplementedError
