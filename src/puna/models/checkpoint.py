"""A Hugging Face checkpoint on its way to GGUF: its settings, and lazy tensors that a family rewrites."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from puna.errors import ModelFileError
from puna.gguf.lazy_tensor import Array, Codes, LazyTensor
from puna.models.settings import JsonConfig

Change = Callable[[Array], Array]


@dataclass
class Checkpoint:
    """What a family's converter works on.

    It fills `metadata` with GGUF keys, less the architecture's prefix, and rewrites `tensors` until the gguf
    package's name map knows every name. Patterns are regular expressions, searched for in tensor names.
    """

    folder: Path
    config: JsonConfig
    tensors: dict[str, LazyTensor]
    metadata: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    architecture: str | None = None  # if it is not the one that the class is registered under

    def matching(self, pattern: str) -> list[str]:
        return list(filter(re.compile(pattern).search, self.tensors))

    def tensor(self, name: str) -> LazyTensor:
        if name not in self.tensors:
            raise ModelFileError(f"{self.folder} lacks the tensor {name}")
        return self.tensors[name]

    def add(self, name: str, tensor: LazyTensor) -> None:
        if name in self.tensors:
            raise ModelFileError(f"{self.folder} holds the tensor {name} twice")
        self.tensors[name] = tensor

    def drop(self, pattern: str) -> None:
        for name in self.matching(pattern):
            del self.tensors[name]

    def rename(self, pattern: str, replacement: str) -> None:
        for name in self.matching(pattern):
            self.add(re.sub(pattern, replacement, name), self.tensors.pop(name))

    def compute(self, pattern: str, change: Change) -> None:
        """Change values, in float32, and keep the shape."""
        for name in self.matching(pattern):
            tensor = self.tensors[name]
            self.tensors[name] = LazyTensor(tensor.shape, partial(_computed, tensor, change))

    def rearrange(self, pattern: str, move: Change) -> None:
        """Reshape, slice or reorder values. `move` must do no arithmetic."""
        self.split(pattern, {r"\g<0>": move})

    def split(self, pattern: str, parts: dict[str, Change]) -> None:
        """Replace a tensor by parts of it. Each key replaces the pattern in the name."""
        for name in self.matching(pattern):
            whole = self.tensors.pop(name)
            for replacement, move in parts.items():
                shape = self._shape_after(name, whole, move)
                part = LazyTensor(shape, partial(_moved, whole, move), codes=_moved_codes(whole, move, shape))
                self.add(re.sub(pattern, replacement, name), part)

    def stack_experts(self, count: int) -> None:
        """Join `experts.0.NAME`, `experts.1.NAME` and so on into one tensor, `experts.NAME`."""
        pattern = r"\.experts\.(\d+)\."
        groups: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
        for name in self.matching(pattern):
            groups[re.sub(pattern, ".experts.", name)][re.findall(pattern, name)[0]] = self.tensors.pop(name)
        for name, group in groups.items():
            experts = [group[str(i)] for i in range(len(group)) if str(i) in group]
            if not len(experts) == len(group) == count or len({expert.shape for expert in experts}) > 1:
                raise ModelFileError(f"{self.folder} does not hold {count} experts of one shape for {name}")
            self.add(name, stacked(experts))

    def _shape_after(self, name: str, tensor: LazyTensor, move: Change) -> tuple[int, ...]:
        try:
            return move(np.empty(tensor.shape, dtype=[])).shape  # Items of no size make this free.
        except (ValueError, IndexError) as error:
            raise ModelFileError(f"{name} has the shape {tensor.shape}, against {self.config.path}") from error


def stacked(tensors: list[LazyTensor]) -> LazyTensor:
    """Tensors of one shape, along a new first axis."""
    return LazyTensor((len(tensors), *tensors[0].shape), partial(_stacked, tensors), codes=_stacked_codes(tensors))


def _computed(tensor: LazyTensor, change: Change) -> Array:
    return change(tensor.load().astype(np.float32, copy=False))


def _moved(tensor: LazyTensor | Codes, move: Change) -> Array:
    return move(tensor.load())


def _moved_codes(whole: LazyTensor, move: Change, shape: tuple[int, ...]) -> Codes | None:
    """The codes after `move`, or None if it splits a group of weights or mixes matrices."""
    codes = whole.codes
    if not codes or shape[-1] % codes.group or (shape[:-2], len(shape)) != (whole.shape[:-2], len(whole.shape)):
        return None
    places = np.tile(np.arange(codes.group, dtype=np.uint8), whole.shape[-1] // codes.group)
    moved = move(np.broadcast_to(places, whole.shape)).reshape(-1, codes.group)
    return replace(codes, load=partial(_moved, codes, move)) if (moved == places[: codes.group]).all() else None


def _stacked(tensors: Sequence[LazyTensor | Codes]) -> Array:
    return np.stack([tensor.load() for tensor in tensors])


def _stacked_codes(experts: list[LazyTensor]) -> Codes | None:
    parts = [expert.codes for expert in experts if expert.codes]
    if len(parts) < len(experts) or len({(part.format, *part.factors) for part in parts}) > 1:
        return None
    factors = {
        ending: LazyTensor((len(parts),), partial(_stacked, [part.factors[ending] for part in parts]))
        for ending in parts[0].factors
    }
    return replace(parts[0], load=partial(_stacked, parts), factors=factors)
