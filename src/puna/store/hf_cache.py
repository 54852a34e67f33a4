"""GGUF models in the user's Hugging Face cache, which puna only reads."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from puna.errors import RequestError
from puna.store import manifest_store, names, repository_template, tags
from puna.store.blobs import disk
from puna.store.model import StoredModel
from puna.store.names import Name


def root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def folder(repository: str) -> Path | None:
    wanted = f"models--{repository.replace('/', '--')}".lower()
    return next((path for path in root().glob("models--*") if path.name.lower() == wanted), None)


def snapshots(repository: Path | None) -> list[Path]:
    """A repository's snapshots: the main branch's first, and then the newest."""
    if repository is None:
        return []
    reference = repository / "refs" / "main"
    main = reference.read_bytes().strip() if reference.is_file() else b""
    found = repository.glob("snapshots/*")
    return sorted(found, key=lambda path: (path.name.encode() == main, path.stat().st_mtime), reverse=True)


def files(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def listed() -> list[Name]:
    found = []
    with disk():
        for repository in root().glob("models--*--*"):
            models = list(_models(repository))
            for tag in filter(None, (tags.shortest(models, model) for model in models)):
                with suppress(RequestError):  # a file's name that no tag can spell
                    found.append(names.parse(f"{names.HUB}/{repository.name[8:].replace('--', '/', 1)}:{tag}"))
    return found


def find(name: Name, offline: bool = False) -> StoredModel | None:
    """The cached model of this name.

    The cache may hold only some of a repository's files, so without a tag anything but the usual default is accepted
    only when `offline`.
    """
    with disk():
        models = _models(folder(name.repository))
        if name.tag.lower() != names.LATEST:
            chosen = tags.choose(list(models), name.tag)
        else:
            chosen = tags.default(list(models)) if offline else tags.choose(list(models), tags.DEFAULTS[0])
        if len(chosen) != 1:
            return None
        model = model_of(str(name), *models[chosen[0]])
        snapshot = model.path.parents[chosen[0].count("/")]
        if repository_template.needed_files(model.path, files(snapshot)):
            return replace(model, template=repository_template.read(snapshot))
        return model


def _models(repository: Path | None) -> dict[str, tuple[list[Path], list[Path], Path | None]]:
    """Each model's shards, projectors and draft."""
    models: dict[str, tuple[list[Path], list[Path], Path | None]] = {}
    for snapshot in snapshots(repository):
        present = {file: (snapshot / file).stat().st_size for file in files(snapshot)}
        projectors = [snapshot / file for file in tags.projector(present)]
        for model, shards in tags.gguf_models(present).items():
            draft = tags.draft(present, shards)
            paths = [snapshot / shard for shard in shards]
            models.setdefault(model, (paths, projectors, snapshot / draft if draft else None))
    return models


def model_of(name: str, shards: list[Path], projectors: list[Path], draft: Path | None) -> StoredModel:
    from puna.store.weights import describe

    stats = {path.resolve(): path.stat() for path in filter(None, [*shards, *projectors, draft])}
    state = [(path, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()]
    return StoredModel(
        name=name,
        digest=hashlib.sha256(ascii(state).encode()).hexdigest(),
        size=sum(stat.st_size for stat in stats.values()),
        modified=datetime.fromtimestamp(max(stat.st_mtime for stat in stats.values()), UTC),
        details=manifest_store.details(describe(shards[0], bool(projectors))),
        origin="huggingface",
        path=shards[0],
        projectors=projectors,
        draft=draft,
    )
