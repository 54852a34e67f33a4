"""Creates models: from a recipe of blobs, from a Modelfile of paths, or as a copy."""

import glob
import os
import threading
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from puna.errors import ModelNotFoundError, RequestError
from puna.store import blobs, catalog, locating, manifest_store, names
from puna.store.blobs import PendingLayer
from puna.store.model import Directives, Recipe, StoredModel
from puna.store.progress import SUCCESS, Report, reporter


def create(
    name: str, recipe: Recipe, *, progress: Report | None = None, cancel: threading.Event | None = None
) -> StoredModel:
    """Make a model, replacing any of that name. Nothing is downloaded: the recipe's base must be stored already."""
    from puna.store import builder, model_directives

    target = names.parse(name)
    report = reporter(progress, cancel)
    if bool(recipe.base) == bool(recipe.files):
        raise RequestError("a model is made either from another model or from files; give one of the two")
    _check_draft(recipe.draft_quantize, bool(recipe.draft_files))
    directives = model_directives.checked(recipe)
    with blobs.scratch() as scratch:
        if recipe.base:
            base = catalog.find(recipe.base)
            parts = builder.from_model(base, scratch, recipe.quantize, report)
            directives = model_directives.inherited(base, directives)
        else:
            folder = builder.laid_out(recipe.files, scratch / "model")
            parts = builder.from_path(folder, scratch, recipe.quantize, target.model, report)
        if recipe.draft_files:
            folder = builder.laid_out(recipe.draft_files, scratch / "draft")
            parts = builder.with_draft(
                parts, builder.from_path(folder, scratch, recipe.draft_quantize, target.model, report)
            )
        if recipe.adapters:
            folder = builder.laid_out(recipe.adapters, scratch / "adapter")
            parts = builder.with_adapter(parts, folder, scratch, report, search=False)
        model = builder.assemble(target, parts, directives, report)
    manifest_store.release(
        map(names.checked_digest, [*recipe.files.values(), *recipe.draft_files.values(), *recipe.adapters.values()])
    )
    report(SUCCESS)
    return model


def create_from_modelfile(
    name: str, text: str, folder: Path, *, quantize: str = "", draft_quantize: str = "", progress: Report | None = None
) -> StoredModel:
    """Make a model as a Modelfile says. Its paths start from `folder`, and absent models are pulled."""
    from puna.store import builder, model_directives, modelfile

    target = names.parse(name)
    report = reporter(progress, None)
    stated = modelfile.parse(text)
    _check_draft(draft_quantize, bool(stated.draft))
    directives = model_directives.checked(stated)
    base = Directives()
    with blobs.scratch() as scratch:

        def weights(source: Path | str, type: str) -> tuple[list[PendingLayer], Directives]:
            if isinstance(source, Path):
                return builder.from_path(source, scratch, type, target.model, report), Directives()
            model = locating.obtain(source, report)
            return builder.from_model(model, scratch, type, report), model

        parts: list[PendingLayer] = []
        for source in _sources(stated.sources, folder):
            more, inherited = weights(source, quantize)
            parts = parts + more
            base = model_directives.inherited(base, inherited)
        if stated.draft:
            parts = builder.with_draft(parts, weights(_path(stated.draft, folder) or stated.draft, draft_quantize)[0])
        for adapter in stated.adapters:
            if not (path := _path(adapter, folder)):
                raise ModelNotFoundError(f"there is nothing at the ADAPTER {adapter[:200]!r}; give a file or a folder")
            parts = builder.with_adapter(parts, path, scratch, report, search=True)
        model = builder.assemble(target, parts, model_directives.inherited(base, directives), report)
    report(SUCCESS)
    return model


def recipe_of_modelfile(text: str, folder: Path, upload: Callable[[Path, str], None], progress: Report) -> Recipe:
    """What a Modelfile says, for a server to create. `upload` is called with each of its files and the digest."""
    from puna.store import builder, modelfile

    def uploaded(sources: list[str]) -> dict[str, str]:
        digests: dict[str, str] = {}
        for source in _sources(sources, folder):
            if isinstance(source, str):
                raise RequestError(f"a server takes {source[:200]!r} only as a file, or as the only FROM")
            for name, file in builder.files_of(source).items():
                digest = blobs.file_digest(file, progress)
                # A file's name may hold bytes that are not text, which JSON cannot carry.
                if digests.setdefault(name.encode(errors="replace").decode(), digest) != digest:
                    raise RequestError(f"the Modelfile has two files that are named {name}; rename one")
                upload(file, digest)
        return digests

    stated = modelfile.parse(text)
    named = _sources(stated.sources, folder) == stated.sources[:1]
    return Recipe(
        **{name: value for name, value in asdict(stated).items() if name in Directives.__dataclass_fields__},
        base=stated.sources[0] if named else "",
        files={} if named else uploaded(stated.sources),
        draft_files=uploaded([stated.draft] if stated.draft else []),
        adapters=uploaded(stated.adapters),
    )


def _sources(written: list[str], folder: Path) -> list[Path | str]:
    """The paths and model names in some Modelfile lines. A split model counts once, whichever shards are named."""
    from puna.store.builder import first_shard

    found: list[Path | str] = []
    for source in written:
        if matches := _matches(source, folder):
            found += matches
        else:
            found.append(_path(source, folder) or source)
    return list(dict.fromkeys(first_shard(each) if isinstance(each, Path) else each for each in found))


def _matches(source: str, folder: Path) -> list[Path]:
    """The files that a pattern such as model-*.gguf stands for."""
    pattern = os.path.expanduser(source)
    if "*" not in pattern or os.path.exists(folder / pattern):
        return []
    return [folder / match for match in sorted(glob.glob(pattern, root_dir=folder))]


def _path(source: str, folder: Path) -> Path | None:
    """The path that a Modelfile's source names, or None if it is a model's name."""
    if os.path.exists(path := folder / os.path.expanduser(source)):
        return path
    if not locating.is_name(source):
        raise ModelNotFoundError(f"the Modelfile names {source[:200]!r}, but there is nothing at {path}")
    return None


def _check_draft(type: str, has_draft: bool) -> None:
    if type and not has_draft:
        raise RequestError("draft_quantize needs the files of a DRAFT; leave it out")


def copy(source: str, destination: str) -> StoredModel:
    """Give a stored model a second name."""
    target = names.parse(destination)
    if entry := catalog.entry(source):
        return manifest_store.publish(target, entry.text(), entry.parts())
    return create(destination, Recipe(base=source))
