"""The three ways to a new name: a recipe of blobs, a Modelfile of paths, and a copy."""

import os
import threading
from pathlib import Path

from puna.errors import ModelNotFoundError, RequestError, UnsupportedError
from puna.store import blobs, catalog, locating, names, shelf
from puna.store.blobs import Part
from puna.store.model import SUCCESS, Customs, Recipe, Report, StoredModel, reporter


def create(
    name: str, recipe: Recipe, *, progress: Report | None = None, cancel: threading.Event | None = None
) -> StoredModel:
    """Make a model, replacing any of that name. Nothing is downloaded: the recipe's base must be stored already."""
    from puna.store import making

    target, report = names.parse(name), reporter(progress, cancel)
    if bool(recipe.base) == bool(recipe.files):
        raise RequestError("a model is made either from another model or from files; give one of the two")
    customs = making.checked(recipe, recipe.adapters)
    with blobs.scratch() as scratch:
        if recipe.base:
            base = catalog.find(recipe.base)
            parts, customs = _shared(base, recipe.quantize, report), making.inherited(base, customs)
        else:
            folder = making.laid_out(recipe.files, scratch / "model")
            parts = making.from_path(folder, scratch, recipe.quantize, target.model, report)
        if recipe.draft_files:
            folder = making.laid_out(recipe.draft_files, scratch / "draft")
            parts = making.with_draft(parts, making.from_path(folder, scratch, "", target.model, report))
        model = making.assemble(target, parts, customs, report)
    shelf.release(map(names.checked_digest, [*recipe.files.values(), *recipe.draft_files.values()]))
    report(SUCCESS)
    return model


def create_from_modelfile(
    name: str, text: str, folder: Path, *, quantize: str = "", progress: Report | None = None
) -> StoredModel:
    """Make a model as a Modelfile says. Its paths start from `folder`, and absent models are pulled."""
    from puna.store import making, modelfile

    target, report, stated = names.parse(name), reporter(progress, None), modelfile.parse(text)
    customs, base = making.checked(stated, stated.adapters), Customs()
    with blobs.scratch() as scratch:

        def weights(source: str, type: str) -> tuple[list[Part], Customs]:
            if os.path.exists(path := folder / os.path.expanduser(source)):
                return making.from_path(path, scratch, type, target.model, report), Customs()
            if not locating.is_name(source):
                raise ModelNotFoundError(f"the Modelfile names {source[:200]!r}, but there is nothing at {path}")
            model = locating.obtain(source, report)
            return _shared(model, type, report), model

        parts: list[Part] = []
        for number, source in enumerate(stated.sources):
            more, inherited = weights(source, "" if number else quantize)
            parts, base = parts + more, making.inherited(base, inherited)
        parts = making.with_draft(parts, weights(stated.draft, "")[0] if stated.draft else [])
        model = making.assemble(target, parts, making.inherited(base, customs), report)
    report(SUCCESS)
    return model


def copy(source: str, destination: str) -> StoredModel:
    """Give a stored model a second name."""
    target = names.parse(destination)
    if entry := catalog.entry(source):
        return shelf.publish(target, entry.text(), entry.parts())
    return create(destination, Recipe(base=source))


def _shared(base: StoredModel, type: str, report: Report) -> list[Part]:
    from puna.store import making

    if type and type.upper() != base.details.quantization_level:
        raise UnsupportedError(f"cannot quantize {base.name} to {type}; only safetensors are quantized by create")
    return making.parts_of(base, report)
