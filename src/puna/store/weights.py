"""What GGUF files say about themselves."""

import logging
import math
from functools import lru_cache
from pathlib import Path

from puna import gguf
from puna.gguf.header import stated_architecture
from puna.store import manifest
from puna.store.manifest import ModelConfig
from puna.workshop.quantize.mixes import MIXES

log = logging.getLogger(__name__)


def describe(path: Path, has_projector: bool) -> ModelConfig:
    family, size, file_type = _summary(path, path.stat().st_mtime_ns)
    families = [family, "clip"] if has_projector else [family]
    return ModelConfig(
        model_format="gguf", model_family=family, model_families=families, model_type=size, file_type=file_type
    )


def media_type(file: gguf.ModelFile) -> str:
    kind, architecture = (file.metadata.text(f"general.{key}", "") for key in ("type", "architecture"))
    if kind == "adapter":
        return manifest.ADAPTER
    return manifest.PROJECTOR if kind in ("projector", "mmproj") or architecture == "clip" else manifest.MODEL


def check_architecture(architecture: str) -> None:
    """Refuse a model that no family runs."""
    from puna.models.registry import draft_forward, forward, translator

    if not translator(architecture) and not draft_forward(architecture):
        forward(architecture)


def check_start(start: bytes) -> None:
    """Refuse a model by the first bytes of its file, so that the rest need not be downloaded."""
    if architecture := stated_architecture(start):
        check_architecture(architecture)


def held_context(num_ctx: int, metadata: gguf.Metadata) -> int:
    """`num_ctx`, limited to the model's trained context. Ollama's models may state more than that."""
    trained = metadata.integer(f"{metadata.text('general.architecture')}.context_length", num_ctx)
    if trained < num_ctx:
        log.warning("num_ctx is %d, but the model was trained on %d tokens, so that is its context", num_ctx, trained)
    return min(num_ctx, trained)


def parameter_count(file: gguf.ModelFile) -> int:
    return sum(math.prod(tensor.shape) for tensor in file.tensors.values())


@lru_cache(1024)  # a server lists the Hugging Face cache again and again
def _summary(path: Path, modified: int) -> tuple[str, str, str]:
    from puna.models.model_file import read_model

    file = read_model(path)
    types = {mix.file_type: name for name, mix in MIXES.items()}
    file_type = types.get(file.metadata.integer("general.file_type", -1)) or "unknown"
    return file.metadata.text("general.architecture"), _rounded(parameter_count(file)), file_type


def _rounded(count: int) -> str:
    for unit, size, digits in (("B", 10**9, 1), ("M", 10**6, 2), ("K", 10**3, 0)):
        if count >= size:
            return f"{count / size:.{digits if count % size else 0}f}{unit}"
    return str(count)
