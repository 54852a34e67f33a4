"""Ollama's manifests: a model as a list of layers, each a blob named by its digest."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec

from puna.errors import ModelFileError, UnsupportedError
from puna.store.names import Digest

T = TypeVar("T")

MEDIA_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
LIST = "application/vnd.ollama.manifest.list.v2+json"
CONFIG = "application/vnd.docker.container.image.v1+json"
_LAYER = "application/vnd.ollama.image."
MODEL = _LAYER + "model"
PROJECTOR = _LAYER + "projector"
ADAPTER = _LAYER + "adapter"
DRAFT = _LAYER + "draft"
TEMPLATE = _LAYER + "template"
OLD_TEMPLATE = _LAYER + "prompt"
SYSTEM = _LAYER + "system"
PARAMETERS = _LAYER + "params"
MESSAGES = _LAYER + "messages"
LICENSE = _LAYER + "license"
WEIGHTS = (MODEL, PROJECTOR, ADAPTER, DRAFT)
MAX_TEXT = 1 << 22  # bytes in a manifest, a Modelfile or any layer but weights
MAX_LAYERS = 4096

_RUNNERS = ("llamacpp", "ggml")  # Ollama's runners that read GGUF, in its order of preference


class Layer(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    media_type: str
    digest: Digest
    size: Annotated[int, msgspec.Meta(ge=0, le=1 << 50)]
    parent: str = msgspec.field(default="", name="from")


class Manifest(msgspec.Struct, frozen=True, rename="camel", kw_only=True):
    schema_version: int = 2
    media_type: str = MEDIA_TYPE
    config: Layer
    layers: Annotated[list[Layer], msgspec.Meta(max_length=MAX_LAYERS)] | None = None

    @property
    def blobs(self) -> list[Layer]:
        return [*(self.layers or []), self.config]

    def of(self, *media_types: str) -> list[Layer]:
        return [layer for layer in self.blobs if layer.media_type in media_types]

    def require_runnable(self, name: object) -> None:
        if not self.of(MODEL):
            raise UnsupportedError(
                f"{name} has no GGUF weights, as with Ollama's cloud and MLX models; use another tag"
            )
        if any(layer.size > MAX_TEXT for layer in self.blobs if layer.media_type not in WEIGHTS):
            raise UnsupportedError(f"{name} has a layer of more than {MAX_TEXT} bytes that is not GGUF weights")


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    model_format: str = ""
    model_family: str = ""
    model_families: list[str] | None = None
    model_type: str = ""  # the parameter size
    file_type: str = ""
    renderer: str = ""
    parser: str = ""
    requires: str = ""
    converted_from: str = ""  # puna's own: it lets a later pull see that a checkpoint has not changed


class _Variant(msgspec.Struct):
    """An entry of a manifest list: the digest of a manifest's blob, or else the manifest itself."""

    digest: Digest | None = None
    runner: str = ""
    format: str = ""

    @property
    def rank(self) -> int:
        return _RUNNERS.index(self.runner.lower()) if self.runner.lower() in _RUNNERS else len(_RUNNERS)

    @property
    def is_gguf(self) -> bool:
        return self.format.lower() in ("", "gguf") and self.runner.lower() != "mlx"


class _List(msgspec.Struct, rename="camel"):
    media_type: str = ""
    manifests: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_LAYERS)] | None = None


def gguf_variant(text: bytes, name: object, read: Callable[[str], bytes | None]) -> bytes:
    """A manifest itself, or the best GGUF variant of a manifest list.

    `read` gives the blob of a digest, or None if there is none: Ollama downloads only the variant that it runs.
    """
    what = f"the manifest of {name}"
    listed = decode(text, _List, what)
    if listed.media_type != LIST:
        return text
    entries = [(decode(bytes(raw), _Variant, what), bytes(raw)) for raw in listed.manifests or []]
    for variant, inline in sorted(entries, key=lambda entry: entry[0].rank):
        if variant.is_gguf and (found := read(variant.digest) if variant.digest else inline):
            return found
    raise UnsupportedError(f"{name} has no GGUF weights here, as with Ollama's MLX models; pull it, or use another tag")


def decode(data: bytes, kind: type[T], what: Any) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{what} is damaged ({error}); pull or create the model again") from error
