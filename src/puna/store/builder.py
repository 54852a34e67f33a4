"""Builds the weight layers of a new model from files or from another model, and assembles its manifest."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import mkdtemp
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from puna import gguf
from puna.errors import ModelFileError, ModelNotFoundError, PunaError, RequestError
from puna.models.model_file import read_model
from puna.store import blobs, manifest, manifest_store, model_directives, names, weights
from puna.store.blobs import PendingLayer
from puna.store.manifest import Layer, Manifest
from puna.store.model import Directives, StoredModel
from puna.store.names import Name
from puna.store.permissions import make_private
from puna.store.progress import ProgressEvent, Report

log = logging.getLogger(__name__)

_NOT_ON_WINDOWS = re.compile(r'[<>:"|?*%]')  # The percent sign is what the others are escaped with.
_MAX_FILE_NAME = 1024
_NAMED_BY_DIGEST = re.compile(r"(?:sha256-)?([0-9a-f]{64})")


def from_model(model: StoredModel, scratch: Path, type: str, report: Report) -> list[PendingLayer]:
    """The weight layers of a stored model. Its blobs are shared, unless `type` asks for quantization."""
    main = read_model(model.path)
    parts = _quantized(main, scratch, type, report)
    files = {
        manifest.MODEL: () if parts else main.paths,
        manifest.DRAFT: _draft_files(model),
        manifest.PROJECTOR: model.projectors,
        manifest.ADAPTER: model.adapters,
    }
    for media_type, paths in files.items():
        for path in paths:
            named = _NAMED_BY_DIGEST.fullmatch(path.resolve().name)
            digest = f"sha256:{named[1]}" if named else blobs.file_digest(path, report)
            parts.append(blobs.linked(Layer(media_type, digest, path.stat().st_size, model.name), path))
    return parts


def _draft_files(model: StoredModel) -> Sequence[Path]:
    try:
        return read_model(model.draft).paths if model.draft else ()
    except PunaError as error:
        log.warning("the draft of %s is left out: %s", model.name, error)
        return ()


def from_path(path: Path, scratch: Path, type: str, name: str, report: Report) -> list[PendingLayer]:
    """The weights in a GGUF file, a folder of them, or a checkpoint. What is in `scratch` need not be copied."""
    if _is_checkpoint(path):
        return converted(path, scratch, type or None, name, report)
    parts = []
    for file in _gguf_files(path):
        if made := _quantized(file, scratch, type, report):
            parts += made
            continue
        for shard in file.paths:
            layer = Layer(weights.media_type(file), blobs.file_digest(shard, report), shard.stat().st_size)
            parts.append(blobs.linked(layer, shard) if scratch in shard.parents else blobs.copied(layer, shard, report))
    return parts


def files_of(path: Path) -> dict[str, Path]:
    """The files that `from_path` reads, by their names."""
    from puna.workshop.convert import adapter, peft
    from puna.workshop.convert.folder import sources

    if peft.is_adapter(path):
        return {file.name: file for file in adapter.sources(path)}
    if _is_checkpoint(path):
        return {file.relative_to(path).as_posix(): file for file in sources(path)}
    return {shard.name: shard for file in _gguf_files(path) for shard in file.paths}


def first_shard(path: Path) -> Path:
    """The first shard of the model that a file belongs to. Any other file or folder is returned as it is."""
    return gguf.read(os.path.abspath(path)).path if path.is_file() else path


def _is_checkpoint(path: Path) -> bool:
    return path.is_dir() and any(path.glob("*.safetensors"))


def _gguf_files(path: Path) -> list[gguf.ModelFile]:
    candidates = [path] if not path.is_dir() else [file for file in sorted(path.iterdir()) if _is_gguf(file)]
    if not candidates:
        raise ModelNotFoundError("the files hold neither GGUF nor safetensors weights")
    return list({file.path: file for file in map(read_model, candidates)}.values())


def _is_gguf(file: Path) -> bool:
    return file.is_file() and next(blobs.read(file), b"").startswith(b"GGUF")


def laid_out(files: Mapping[str, str], folder: Path) -> Path:
    """A folder in which blobs have the names that they had on the sender's machine."""
    if len(files) > manifest.MAX_LAYERS:
        raise RequestError(f"a model is made from at most {manifest.MAX_LAYERS} files")
    paths = {name: _relative_path(name) for name in files}
    if len(set(paths.values())) < len(paths):
        raise RequestError("two of the model's files have the same path; rename one")
    for name, digest in files.items():
        if not (blob := blobs.path(names.checked_digest(digest))).is_file():
            raise ModelNotFoundError(f"there is no blob {digest} for {name}; upload it first")
        blobs.link(blob, folder / paths[name])
    return folder / os.path.commonpath([path.parent for path in paths.values()])


def _relative_path(name: str) -> Path:
    """A sender's name for a file, as a path that stays within a folder on every system."""
    parts = name.replace("\\", "/").removeprefix("./").split("/")
    too_long = len(name) > _MAX_FILE_NAME
    if too_long or re.search(r"[\x00-\x1f\ud800-\udfff]", name) or not all(part.strip(". ") for part in parts):
        raise RequestError(f"{name[:200]!r} is not the plain name of a model's file")
    return Path(*(_NOT_ON_WINDOWS.sub(lambda found: quote(found[0]), part) for part in parts))


def converted(checkpoint: Path, scratch: Path, type: str | None, name: str, report: Report) -> list[PendingLayer]:
    """Convert a checkpoint. Returns the layers of the model, and of its projector if it has one."""
    from puna.workshop.convert.api import convert

    out = Path(mkdtemp(dir=scratch)) / "model.gguf"
    made = convert(
        checkpoint, out, type, lambda done, of: report(ProgressEvent("converting model", "", of, done)), name=name
    )
    return [_written(media_type, path, report) for media_type, path in zip((manifest.MODEL, manifest.PROJECTOR), made)]


def _quantized(file: gguf.ModelFile, scratch: Path, type: str, report: Report) -> list[PendingLayer]:
    """The layer of a language model quantized to `type`, or none if the file can stay as it is."""
    if not type or weights.media_type(file) != manifest.MODEL:
        return []

    from puna.workshop.quantize import mixes, quantizer

    mix = mixes.find_mix(type)
    out = Path(mkdtemp(dir=scratch)) / "model.gguf"
    if mix.file_type == file.metadata.integer("general.file_type", None):
        return []
    quantizer.quantize(
        file,
        out,
        quantizer.QuantizeOptions(mix=mix),
        lambda done, of: report(ProgressEvent("quantizing model", "", of, done)),
    )
    return [_written(manifest.MODEL, out, report)]


def _written(media_type: str, path: Path, report: Report) -> PendingLayer:
    make_private(path)
    return blobs.linked(Layer(media_type, blobs.file_digest(path, report), path.stat().st_size), path)


def with_draft(parts: list[PendingLayer], draft: list[PendingLayer]) -> list[PendingLayer]:
    if not draft:
        return parts
    models = [part for part in draft if part.layer.media_type == manifest.MODEL]
    if not models:
        raise RequestError("the DRAFT is not a language model")
    kept = [part for part in parts if part.layer.media_type != manifest.DRAFT]
    return kept + [PendingLayer(replace(layer, media_type=manifest.DRAFT), supply) for layer, supply in models]


def with_adapter(
    parts: list[PendingLayer], path: Path, scratch: Path, report: Report, search: bool
) -> list[PendingLayer]:
    """Adds the LoRA adapters in a GGUF file, a folder of them or a PEFT folder, once they are known to fit.

    With `search`, a PEFT folder may name where its model's settings are.
    """
    from puna.gguf.adapters import Lora, read_adapter
    from puna.models.trace import trace
    from puna.nn.weights import TensorBinder
    from puna.workshop.convert.adapter import convert_adapter

    model = read_model(_only_model(parts))
    if _is_checkpoint(path):
        report(ProgressEvent("converting adapter"))
        (path,) = convert_adapter(path, Path(mkdtemp(dir=scratch)) / "adapter.gguf", base=model.path, search=search)
    adapters = [read_adapter(file.path) for file in _gguf_files(path)]
    if not all(isinstance(adapter, Lora) for adapter in adapters):
        raise RequestError("an ADAPTER cannot be a control vector; give that to the model as it is loaded")
    trace(model.metadata, TensorBinder(model.tensors), adapters=adapters)
    return parts + from_path(path, scratch, "", "", report)


def assemble(
    name: Name, parts: list[PendingLayer], directives: Directives, report: Report, converted_from: str = ""
) -> StoredModel:
    """Store these weight layers and the directives, and publish their manifest."""
    kinds = [part.layer.media_type for part in parts]
    texts = model_directives.parts(directives)
    model = _only_model(parts)
    for part in parts:
        part.stored()
    if isinstance(num_ctx := directives.parameters.get("num_ctx"), int):
        weights.held_context(num_ctx, gguf.read_metadata(model))  # This warns now of a num_ctx that cannot be met.
    config = replace(
        weights.describe(model, manifest.PROJECTOR in kinds),
        renderer=directives.renderer,
        parser=directives.parser,
        requires=directives.requires.removeprefix("v"),
        converted_from=converted_from,
    )
    described = blobs.from_bytes(manifest.CONFIG, msgspec.json.encode(config))
    listed = Manifest(config=described.layer, layers=[part.layer for part in parts + texts])
    listed.require_runnable(name)
    report(ProgressEvent("writing manifest"))
    return manifest_store.publish(name, msgspec.json.encode(listed), [*parts, *texts, described])


def _only_model(parts: list[PendingLayer]) -> Path:
    """Store the shards of the one model among the layers, and return its path."""
    shards = [part for part in parts if part.layer.media_type == manifest.MODEL]
    if not shards:
        raise RequestError("the files hold a projector or an adapter, but no model; add the model's own file")
    for shard in shards:
        shard.stored()
    path = manifest_store.weights_path([shard.layer for shard in shards], blobs.root())
    if len(shards) > 1 and len(gguf.read(path).paths) != len(shards):
        raise ModelFileError("the files hold more than one model; name just one, with its projector if it has one")
    return path
