"""Chooses where a name is pulled from or pushed to, and whether it may be."""

import os
import threading

from puna.errors import ModelNotFoundError, RequestError
from puna.store import catalog, names
from puna.store.model import StoredModel
from puna.store.names import Name
from puna.store.progress import SUCCESS, Report, reporter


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
    from puna.store.hub import NoRepositoryError

    report = reporter(progress, cancel)
    stored = catalog.entry(name)
    *others, first = [stored.name] if stored else names.meanings(name)
    try:
        model = fetch(_allowed(first, any_host), report, insecure)
    except NoRepositoryError as absent:
        if not others:
            raise
        try:
            model = fetch(others[0], report)
        except ModelNotFoundError as error:
            raise ModelNotFoundError(
                f"{first.repository} is not on Hugging Face, or needs HF_TOKEN; {error}"
            ) from absent
    report(SUCCESS)
    return model


def push(
    name: str,
    *,
    progress: Report | None = None,
    cancel: threading.Event | None = None,
    insecure: bool = False,
    any_host: bool = False,
) -> None:
    """Upload a stored model to the registry in its name. The keywords are those of `pull`."""
    from puna.store.registry import Registry

    report = reporter(progress, cancel)
    entry = catalog.entry(name)
    if entry is None or entry.name.host == names.HUB:
        raise RequestError(f"{catalog.find(name).name} is not a name on an Ollama registry; copy the model to one")
    Registry(_allowed(entry.name, any_host), insecure, report).push(entry)
    report(SUCCESS)


def fetch(name: Name, report: Report, insecure: bool = False) -> StoredModel:
    from puna.store import hub
    from puna.store.registry import Registry

    return hub.pull(name, report) if name.host == names.HUB else Registry(name, insecure, report).pull()


def _allowed(name: Name, any_host: bool) -> Name:
    listed = os.environ.get("PUNA_ALLOWED_REGISTRIES", "").lower().replace(",", " ").split()
    if not any_host and name.host not in (names.REGISTRY, names.HUB, *listed):
        raise RequestError(f"the registry {name.host} is not allowed; add it to the server's PUNA_ALLOWED_REGISTRIES")
    return name
