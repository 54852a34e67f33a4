"""Finds the projector and the draft that lie beside a model's file."""

import os
from contextlib import suppress
from pathlib import Path

from puna.errors import PunaError
from puna.store import tags


def projectors(model: Path) -> list[Path]:
    """The projector named after the model, or else a compatible one with no model name, such as mmproj-F16.gguf."""
    try:
        files = os.listdir(model.parent)
    except OSError:
        return []
    name = tags.bare_name(model.name)
    named = {file: tags.bare_name(file) for file in tags.projectors(files) if file != model.name}
    if (made_together := f"mmproj-{model.name}") in named:
        return [model.with_name(made_together)]
    if found := [file for file, own in named.items() if own and own in name]:
        return [model.with_name(max(found, key=lambda file: len(named[file])))]
    alone = {tags.bare_name(other) for other in tags.gguf_models(files)} <= {name}
    nameless = [model.with_name(file) for file, own in named.items() if not own]
    return next(([path] for path in nameless if alone or _fits(path, model)), [])


def draft(model: Path) -> Path | None:
    """The draft in the model's folder, or in its `MTP` folder, that is named after it."""
    with suppress(OSError):
        files = [*model.parent.glob("*.[gG][gG][uU][fF]"), *model.parent.glob("[mM][tT][pP]/*")]
        sizes = {file.relative_to(model.parent).as_posix(): file.stat().st_size for file in files if file.is_file()}
        shards = next((each for each in tags.gguf_models(sizes).values() if model.name in each), None)
        if shards and (found := tags.draft(sizes, shards)):
            return model.parent / found
    return None


def _fits(projector: Path, model: Path) -> bool:
    from puna import gguf

    with suppress(PunaError):
        metadata = gguf.read_metadata(model)
        width = metadata.integer(f"{metadata.text('general.architecture')}.embedding_length")
        return gguf.read_metadata(projector).integer("clip.vision.projection_dim") == width
    return False
