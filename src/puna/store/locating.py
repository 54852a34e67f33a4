"""Resolves a model's name or path to its files, downloading and converting once where needed."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from puna.errors import ModelNotFoundError, RequestError
from puna.store import catalog, conversions, hf_cache, names, remote, sidecars
from puna.store.model import ModelSource, StoredModel
from puna.store.progress import ProgressEvent, Report
from puna.validation import check_callback, check_path

Progress = Callable[[int, int], None]


def resolve(name: str | os.PathLike[str], progress: Progress | None = None) -> ModelSource:
    """A GGUF file, a Hugging Face folder, or a model's name; the last two may end in `:tag`.

    While something is downloaded or converted, `progress` is called with the bytes done and their total.
    """
    check_path(name, "the model's name")
    check_callback(progress)
    name = os.fspath(name)
    if os.path.isfile(path := os.path.expanduser(name)):
        return _with_sidecars(Path(path))
    folder, tag = names.folder_and_tag(path)
    if tag == names.LATEST and os.path.isfile(folder):
        return _with_sidecars(Path(folder))
    # A Modelfile is often kept in a folder that has its model's name.
    if os.path.isdir(folder) and (os.path.exists(os.path.join(folder, "config.json")) or not _is_stored(name)):
        return _with_sidecars(_from_folder(Path(folder), tag, progress))
    if not is_name(name) and not _is_stored(name):
        raise ModelNotFoundError(f"there is no file or folder {name!r}; check the path, or give a model's name")

    def report(event: ProgressEvent) -> None:
        if progress and event.total and not event.status.startswith("hashing"):
            progress(event.completed, event.total)

    return obtain(name, report)


def locate(name: str | os.PathLike[str], progress: Progress | None = None) -> Path:
    """The GGUF file alone of what `resolve` finds."""
    return resolve(name, progress).path


def locate_adapter(path: Path, model: str | os.PathLike[str] | ModelSource, progress: Progress | None = None) -> Path:
    """The GGUF file of an adapter. A PEFT folder is converted once for each model."""
    if not path.is_dir():
        return path

    from puna.workshop.convert.adapter import convert_adapter, sources

    if isinstance(model, ModelSource):
        base = model.path
    else:
        base = Path(model) if os.path.isfile(Path(model, "config.json")) else locate(model, progress)
    make = partial(convert_adapter, path, progress=progress, base=base)
    return conversions.converted(path, conversions.digest(base.resolve()), sources(path, base), make)


def as_stored(name: str) -> StoredModel:
    """What `resolve` finds, as a `StoredModel`. A file or folder outside the store is given this name."""
    source = resolve(name)
    if isinstance(source, StoredModel):
        return source
    projectors = [path.absolute() for path in source.projectors]
    draft = source.draft and source.draft.absolute()
    return replace(hf_cache.model_of(name, [source.path.absolute()], projectors, draft), origin="file")


def is_name(text: str) -> bool:
    """Whether the text could be a model's name. What looks like a file name is never sent to a registry."""
    try:
        return not names.parse(text).model.lower().endswith((".gguf", ".safetensors", ".bin"))
    except RequestError:
        return False


def obtain(text: str, report: Report) -> StoredModel:
    """The stored model, pulled first if need be. Only `pull` tries a second source for owner/model."""
    if model := catalog.lookup(text):
        return model

    from puna.store import hub
    from puna.store.transfer import NetworkError

    name = names.meanings(text)[-1]
    try:
        return remote.fetch(name, report)
    except ModelNotFoundError as error:
        offline = isinstance(error, NetworkError) and name.host == names.HUB
        if offline and (model := hub.convert_cached(name, report) or hf_cache.find(name, offline=True)):
            return model
        raise type(error)(f"{error}{catalog.nearest(text)}") from error


def _with_sidecars(path: Path) -> ModelSource:
    return ModelSource(path=path, projectors=sidecars.projectors(path), draft=sidecars.draft(path))


def _is_stored(text: str) -> bool:
    try:
        return catalog.entry(text) is not None
    except RequestError:
        return False


def _from_folder(folder: Path, tag: str, progress: Progress | None) -> Path:
    from puna.workshop.convert.folder import sources

    def make(out: Path) -> list[Path]:
        from puna.workshop.convert.api import convert

        return convert(folder, out, None if tag == names.LATEST else tag, progress)

    return conversions.converted(folder, tag, sources(folder), make)
