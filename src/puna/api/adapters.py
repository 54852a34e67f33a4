"""The adapters that a model is loaded with, and the scales that a call gives them."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from puna.engine.messages import AdapterScales
from puna.errors import RequestError
from puna.gguf.adapters import AdapterFile, ControlVector, read_adapter
from puna.store import ModelSource, locate_adapter
from puna.store.locating import Progress
from puna.validation import Count, check_path, checked

MAX_ADAPTERS = 256
Scale = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, as a GGUF file or a PEFT folder, or a control vector.

    `name` defaults to the file's. `layers` are the first and the last to which a control vector applies. Loading
    fills in `kind`.
    """

    path: Any
    scale: Scale = 1
    name: str | None = None
    layers: tuple[Count, Count] | None = None
    kind: Literal["lora", "control vector"] | None = None


One = str | os.PathLike[str] | Adapter | Mapping[str, Any]
Adapters = One | Sequence[One] | None
Choice = str | int | Sequence[str | int] | Mapping[Any, float]


def located(
    given: Adapters, model: str | os.PathLike[str] | ModelSource, progress: Progress | None = None
) -> list[Adapter]:
    """Each with its name, and the absolute path of a GGUF file. A PEFT folder is converted once for this model."""
    several = isinstance(given, Sequence) and not isinstance(given, str)
    adapters = list(map(_adapter, given if several else [] if given is None else [given]))  # type: ignore[arg-type]
    if len(adapters) > MAX_ADAPTERS:
        raise RequestError(f"a model takes up to {MAX_ADAPTERS} adapters, not {len(adapters)}")

    def locate(adapter: Adapter) -> Adapter:
        path = Path(os.path.abspath(os.path.expanduser(adapter.path)))
        name = adapter.name or (path.name if path.is_dir() else path.stem)
        return replace(adapter, path=str(locate_adapter(path, model, progress)), name=name)

    return list(map(locate, adapters))


def stored_with(source: ModelSource) -> list[Adapter]:
    return [Adapter(os.path.abspath(path), name=f"stored-{number}") for number, path in enumerate(source.adapters)]


def opened(adapter: Adapter) -> AdapterFile:
    """Given one that is located."""
    file = read_adapter(Path(adapter.path))
    if not adapter.layers:
        return file
    if not isinstance(file, ControlVector):
        raise RequestError(f"only a control vector takes layers, and {adapter.name} is a LoRA adapter")
    return file.within(*adapter.layers)


def _adapter(given: One) -> Adapter:
    fields = asdict(given) if isinstance(given, Adapter) else given if isinstance(given, Mapping) else {"path": given}
    if unknown := fields.keys() - Adapter.__dataclass_fields__.keys():
        raise RequestError(f"an adapter has no {min(map(str, unknown))[:80]!r}; it has a path, scale, name and layers")
    if not isinstance(path := fields.get("path"), str | os.PathLike):
        raise RequestError(f"an adapter is given by its path, not {type(path).__name__}")
    check_path(path, "an adapter's path")
    return checked({**fields, "path": os.fspath(path)}, Adapter, "adapter")


class AdapterSet:
    """Turns a choice among a model's adapters into what the engine needs."""

    def __init__(self, adapters: Sequence[Adapter], files: Sequence[AdapterFile]) -> None:
        self.adapters = [
            replace(adapter, kind="control vector" if isinstance(file, ControlVector) else "lora")
            for adapter, file in zip(adapters, files)
        ]
        self._digests = [file.digest for file in files]

    def adapter_scales(self, choice: Choice | None = None) -> AdapterScales:
        """With no choice, the scales that they were loaded with."""
        given = [adapter.scale for adapter in self.adapters] if choice is None else self._scales(choice)
        scales = np.array(given, np.float32)
        used = b"".join(digest + scale.tobytes() for digest, scale in zip(self._digests, scales) if scale)
        return AdapterScales(tuple(scales.tolist()), hashlib.sha256(used).digest() if used else b"")

    def _scales(self, choice: Choice) -> list[float]:
        keys = list(choice) if isinstance(choice, Mapping) else [choice] if isinstance(choice, str | int) else choice
        places = [self._place(key) for key in checked(keys, list[str | int], "choice of adapters")]
        if len(set(places)) < len(places):
            raise RequestError("an adapter is chosen twice; name each once")
        scales = list(choice.values()) if isinstance(choice, Mapping) else [1] * len(places)
        chosen = dict(zip(places, checked(scales, list[Scale], "scale")))
        return [chosen.get(place, 0) for place in range(len(self.adapters))]

    def _place(self, key: str | int) -> int:
        places = [place for place, adapter in enumerate(self.adapters) if key in (place, adapter.name)]
        if len(places) > 1:
            raise RequestError(f"several adapters are named {key!r}; choose by number, or load them under other names")
        if not places:
            known = ", ".join(f"{place}: {adapter.name}" for place, adapter in enumerate(self.adapters)) or "none"
            raise RequestError(f"there is no adapter {str(key)[:80]!r}; the model was loaded with {known}")
        return places[0]
