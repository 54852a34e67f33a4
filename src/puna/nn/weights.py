"""Strict binding of a file's tensors. Asking for one states its name and shape, and an unused one is an error."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.errors import ModelFileError, UnsupportedError
from puna.gguf import Tensor, fetch
from puna.graph.value import Value, constant, require
from puna.nn.config import Config


@dataclass
class TensorBinder:
    tensors: Mapping[str, Tensor]
    claimed: set[str] = field(default_factory=set)
    applied: dict[str, tuple[Value, Value]] = field(default_factory=dict)  # the first input and output of each prefix

    def has(self, name: str) -> bool:
        return name in self.tensors

    def find(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise ModelFileError(f"the model lacks the tensor {name}; download or convert it again")
        return self.tensors[name]

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Axes of length 1 do not count, since files differ in whether they write them."""
        tensor = self.find(name)
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1] or shape[-1] % tensor.format.block:
            raise ModelFileError(
                f"the tensor {name} has the shape {tensor.shape}, but the model's settings need {shape}"
            )
        self.claimed.add(name)
        return tensor if tensor.shape == shape else replace(tensor, shape=shape)

    def discard(self, prefix: str) -> None:
        self.claimed.update(name for name in self.tensors if name.startswith(prefix))

    def expect(self, prefix: str) -> None:
        self.claimed = {name for name in self.claimed if not name.startswith(prefix)}

    def finish(self) -> None:
        if unclaimed := [name for name in self.tensors if name not in self.claimed]:
            raise UnsupportedError(
                f"puna has no use for the tensor {unclaimed[0]!r} (and {len(unclaimed) - 1} more), "
                "so it does not know this variant of the architecture"
            )


def _decoded(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.format.decode(fetch(tensor.data)).reshape(tensor.shape)


class Weights:
    """The tensors under a prefix. `w.attn_q` is those under `attn_q.`, and is true if there is an `attn_q.weight`."""

    def __init__(self, source: TensorBinder, config: Config, prefix: str = "") -> None:
        self._source = source
        self.config = config
        self._prefix = prefix

    def __getattr__(self, name: str) -> "Weights":
        return self[name]

    def __getitem__(self, name: str) -> "Weights":
        return Weights(self._source, self.config, f"{self._prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self._source.has(self._prefix + name)

    def __bool__(self) -> bool:
        return "weight" in self

    def assuming(self, defaults: dict[str, Any]) -> "Weights":
        return type(self)(self._source, self.config.assuming(defaults), self._prefix)

    def overriding(self, values: dict[str, Any]) -> "Weights":
        return type(self)(self._source, self.config.overriding(values), self._prefix)

    @property
    def layers(self) -> list["Weights"]:
        """The main layers. Any MTP layers after them serve only speculative decoding, and are discarded here."""
        main, drafting = self.stacks()
        for layer in drafting:
            layer.discard()
        return main

    def stacks(self) -> tuple[list["Weights"], list["Weights"]]:
        """The main layers and the MTP layers."""
        stack = self.stack(self.config.blocks)
        return stack[: self.config.depth], stack[self.config.depth :]

    def stack(self, count: int) -> list["Weights"]:
        require(count <= 4096, f"{count} layers")
        return [Weights(self._source, replace(self.config, layer=i), f"{self._prefix}blk.{i}.") for i in range(count)]

    def matrix(self, *shape: int, name: str = "weight") -> Tensor:
        return self._source.take(self._prefix + name, shape)

    def array(self, *shape: int, name: str = "weight") -> NDArray[np.float32]:
        return _decoded(self.matrix(*shape, name=name))

    def lazy_array(self, *shape: int, name: str = "weight") -> Callable[[], NDArray[np.float32]]:
        """An array that is checked now, but read only when it is first wanted."""
        tensor = self.matrix(*shape, name=name)
        return cache(lambda: _decoded(tensor))

    def shape_of(self, name: str = "weight") -> tuple[int, ...]:
        """A tensor's shape, for a size that the metadata does not state."""
        return self._source.find(self._prefix + name).shape

    @property
    def height(self) -> int:
        """The number of rows of a matrix, or of each matrix in a stack."""
        return (1, *self.shape_of())[-2]

    def vector(self, *shape: int, name: str = "weight") -> Value:
        return constant(self.array(*shape, name=name))

    def applied(self, x: Value, result: Value) -> Value:
        """Record the input and output of these weights.

        The hidden states between layers are found from such records.
        """
        self._source.applied.setdefault(self._prefix, (x, result))
        return result

    def discard(self) -> None:
        """Mark these tensors, if there are any, as unused on purpose."""
        self._source.discard(self._prefix)

    def expect(self) -> None:
        """Undo `discard`: each of these tensors must be asked for."""
        self._source.expect(self._prefix)


class HeadWeights(Weights):
    """A model's weights in which `layers` is only the MTP layer that the config names."""

    @property
    def layers(self) -> list[Weights]:
        return [self.stack(self.config.blocks)[self.config.layer]]
