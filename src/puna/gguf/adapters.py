"""llama.cpp's files of LoRA adapters and of control vectors."""

import hashlib
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.errors import RequestError, UnsupportedError
from puna.gguf.header import damaged
from puna.gguf.mapping import fetch
from puna.gguf.reader import ModelFile, Tensor, read

CONTROL_VECTOR = "controlvector"  # in the place of an architecture
EMBEDDINGS = "token_embd.weight"
HEAD = "output.weight"
_MOST_ALPHA = 1e9
_TABLES = (EMBEDDINGS, "position_embd.weight", "token_types.weight")


def is_table(name: str) -> bool:
    """Whether a weight's rows are looked up, rather than multiplied."""
    return name.endswith(_TABLES)


class Pair(NamedTuple):
    """The LoRA matrices of one weight, which gains `factor` * b @ a.

    An embedding table gains `factor` * a @ b.T instead, so that its rows can be looked up in a.
    """

    a: Tensor
    b: Tensor
    factor: float


@dataclass(frozen=True, eq=False)
class Lora:
    path: Path
    architecture: str
    pairs: dict[str, Pair]  # by the name of the weight

    @cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for name, (a, b, factor) in sorted(self.pairs.items()):
            digest.update(f"{name} {a.format.name} {b.format.name} {a.shape} {b.shape} {factor}".encode())
            digest.update(fetch(a.data).data)
            digest.update(fetch(b.data).data)
        return digest.digest()

    def misfit(self, problem: str) -> RequestError:
        return RequestError(f"the adapter {self.path} {problem}; use it with the model that it was made for")

    def misplaced(self, name: str) -> RequestError:
        return self.misfit(f"changes {name!r}, which is not among this model's matrices")

    def check_architecture(self, architecture: str) -> None:
        if self.architecture != architecture:
            raise self.misfit(f"is for a {self.architecture[:80]!r} model, and this is a {architecture!r} one")

    def pair_for(self, name: str, weight: Tensor) -> Pair:
        """The pair, reshaped as this weight needs. Axes of length 1 are ignored, since files differ in those."""
        (a, b, factor) = self.pairs[name]
        stack = weight.shape[:-2]
        rows = weight.rows
        depth = weight.shape[-1]
        rank = b.shape[-1]
        shapes = [(rows, rank), (depth, rank)] if is_table(name) else [(*stack, rank, depth), (*stack, rows, rank)]
        for tensor, shape in zip((a, b), shapes):
            if [n for n in tensor.shape if n > 1] != [n for n in shape if n > 1] or shape[-1] % tensor.format.block:
                raise self.misfit(f"has the shape {tensor.shape} in {tensor.name}, where the model needs {shape}")
        return Pair(replace(a, shape=shapes[0]), replace(b, shape=shapes[1]), factor)


@dataclass(frozen=True, eq=False)
class ControlVector:
    path: Path
    directions: dict[int, NDArray[np.float32]]  # by the index of the layer to whose output each is added

    @cached_property
    def digest(self) -> bytes:
        rows = [f"{layer}:".encode() + row.tobytes() for layer, row in sorted(self.directions.items())]
        return hashlib.sha256(b"".join(rows)).digest()

    def within(self, first: int, last: int) -> "ControlVector":
        directions = {layer: row for layer, row in self.directions.items() if first <= layer <= last}
        if not directions:
            raise RequestError(
                f"{self.path} has nothing for layers {first} to {last};"
                f" choose some from {min(self.directions)} to {max(self.directions)}"
            )
        return ControlVector(self.path, directions)


AdapterFile = Lora | ControlVector


def read_adapter(path: Path) -> AdapterFile:
    file = read(path)
    if file.metadata.text("general.type", "") == "adapter":
        return _lora(file)
    if file.metadata.text("general.architecture", "") == CONTROL_VECTOR:
        return _control_vector(file)
    raise RequestError(f"{path} is neither a LoRA adapter nor a control vector; check the path")


def second_scales(weight: Tensor, tensors: Mapping[str, Tensor]) -> NDArray[np.float32] | None:
    """The extra scale of an NVFP4 matrix, or of each expert's. It must not apply to an adapter's contribution."""
    scales = tensors.get(weight.name.removesuffix("weight") + "scale") if weight.format.name == "NVFP4" else None
    return None if scales is None else scales.format.decode(fetch(scales.data)).ravel()


def _lora(file: ModelFile) -> Lora:
    metadata = file.metadata
    tensors = file.tensors
    if (kind := metadata.text("adapter.type", "lora")) != "lora":
        raise UnsupportedError(f"{file.path} is an adapter of the type {kind[:80]!r}; puna has only LoRA")
    if "adapter.alora.invocation_tokens" in metadata:
        raise UnsupportedError(f"{file.path} is an activated LoRA (aLoRA), which puna does not have")
    if norms := [name for name in tensors if name.endswith("_norm.weight")]:
        logging.getLogger("puna").warning("the %d norms in %s are not used, as in llama.cpp", len(norms), file.path)
    alpha = metadata.number("adapter.lora.alpha", 0, low=-_MOST_ALPHA, high=_MOST_ALPHA)
    pairs = {}
    for name in dict.fromkeys(re.sub(r"\.lora_[ab]$", "", name) for name in tensors if name not in norms):
        a = tensors.get(f"{name}.lora_a")
        b = tensors.get(f"{name}.lora_b")
        if not a or not b or name in tensors:
            raise damaged(file.path, f"{name!r} is not a pair of a lora_a and a lora_b")
        pairs[name] = Pair(a, b, alpha / b.shape[-1] if alpha else 1)
    if not pairs:
        raise damaged(file.path, "it changes no weight")
    return Lora(file.path, metadata.text("general.architecture"), pairs)


def _control_vector(file: ModelFile) -> ControlVector:
    directions = {}
    for name, tensor in file.tensors.items():
        found = re.fullmatch(r"direction\.([1-9][0-9]{0,8})", name)
        row = tensor.format.decode(fetch(tensor.data)).ravel()
        if not found or row.size != tensor.shape[-1] or not np.isfinite(row).all():
            raise damaged(file.path, f"{name!r} is not the direction of a layer from 1 on")
        directions[int(found[1])] = row
    if not directions:
        raise damaged(file.path, "it has no direction")
    return ControlVector(file.path, directions)
