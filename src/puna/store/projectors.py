"""Finds the projector that lies beside a model's file."""

import os
import re
from contextlib import suppress
from pathlib import Path

from puna.errors import PunaError
from puna.store import tags

# What a file's name may hold besides the model's: its role, its shard and its precision.
_NOT_THE_NAME = re.compile(
    r"(?<![a-z0-9])(mmproj|model|ggml|gguf|ud|\d{5}-of-\d{5}|b?fp?(16|32)|mxfp4|[it]?q\d(_[a-z0-9]{1,3})*)(?![a-z0-9])"
)


def _name(file: str) -> str:
    return re.sub(r"[\W_]", "", _NOT_THE_NAME.sub("", file.lower()))


def beside(model: Path) -> list[Path]:
    """The projector named after the model, or else a compatible one with no model name, such as mmproj-F16.gguf."""
    try:
        files = os.listdir(model.parent)
    except OSError:
        return []
    name = _name(model.name)
    named = {file: _name(file) for file in tags.projectors(files) if file != model.name}
    if (made_together := f"mmproj-{model.name}") in named:
        return [model.with_name(made_together)]
    if found := [file for file, own in named.items() if own and own in name]:
        return [model.with_name(max(found, key=lambda file: len(named[file])))]
    alone = {_name(other) for other in tags.gguf_models(files)} <= {name}
    nameless = [model.with_name(file) for file, own in named.items() if not own]
    return next(([path] for path in nameless if alone or _fits(path, model)), [])


def _fits(projector: Path, model: Path) -> bool:
    from puna import gguf

    with suppress(PunaError):
        metadata = gguf.read_metadata(model)
        width = metadata.integer(f"{metadata.text('general.architecture')}.embedding_length")
        return gguf.read_metadata(projector).integer("clip.vision.projection_dim") == width
    return False
