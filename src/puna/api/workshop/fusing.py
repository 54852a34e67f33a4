"""Making adapters a part of a model."""

from puna import gguf
from puna.api.adapters import Adapters, located, opened, stored_with
from puna.api.loading import Name, Progress
from puna.errors import RequestError
from puna.gguf.adapters import Lora
from puna.store import resolve
from puna.tools import fusing
from puna.tools.arguments import checking_arguments


@checking_arguments
def fuse(model: Name, adapters: Adapters, out: Name, *, progress: Progress | None = None) -> None:
    """Write a copy of a model whose weights include these LoRA adapters, and any that it is stored with."""
    source = resolve(model, progress)
    files = {opened(adapter): adapter for adapter in stored_with(source) + located(adapters, model, progress)}
    scales = {file: adapter.scale for file, adapter in files.items() if isinstance(file, Lora)}
    if len(scales) < len(files):
        raise RequestError("a control vector changes no weight, so it cannot be fused; give it to the model at load")
    if not scales:
        raise RequestError("there is nothing to fuse; give an adapter")
    fusing.fuse(gguf.read(source.path), scales, out, progress)
