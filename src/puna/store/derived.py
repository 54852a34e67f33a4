"""Derives a stored model from one that is in a store or in the user's files."""

from puna.store import blobs, builder, model_directives, names
from puna.store.model import Directives, StoredModel
from puna.store.progress import Report


def derive(name: str, base: StoredModel, directives: Directives, report: Report) -> StoredModel:
    """Store the weights of `base` with its directives and these. The user's files are copied, since they may change."""
    target = names.parse(name)
    stated = model_directives.inherited(base, model_directives.checked(directives))
    with blobs.scratch() as scratch:
        if base.origin == "file":
            paths = [base.path, *base.projectors]
            parts = [part for path in paths for part in builder.from_path(path, scratch, "", target.model, report)]
        else:
            parts = builder.from_model(base, scratch, "", report)
        return builder.assemble(target, parts, stated, report)
