"""Control vectors: the direction in each layer along which two kinds of prompt differ."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from puna.api.encoding import Floats
from puna.api.loading import Name, Progress
from puna.api.model import Model, runtime_of
from puna.errors import RequestError, UnsupportedError
from puna.files import check_output, replacing
from puna.gguf.adapters import CONTROL_VECTOR
from puna.gguf.lazy_tensor import LazyTensor
from puna.gguf.writer import write_file
from puna.graph.value import Value
from puna.validation import check_callback, check_each, check_path, checked
from puna.workshop.inference import opened

Method = Literal["pca", "mean"]

_MOST_ITERATIONS = 1000
_SETTLED = 1e-6


def control_vector(
    model: Name | Model,
    positive: Sequence[str],
    negative: Sequence[str],
    out: Name,
    *,
    method: Method = "pca",
    progress: Progress | None = None,
    **settings: Any,
) -> None:
    """Write a vector that leads from each `negative` prompt towards the `positive` one in the same place.

    The prompts get no template, and may spell control tokens. `progress` is called with the pairs and layers done and
    their total. `settings` are those of `load`.
    """
    check_path(out, "out")
    check_each(str, method=method)
    check_callback(progress)
    positive, negative = checked([positive, negative], list[list[str]], "prompts")
    if method not in ("pca", "mean"):
        raise RequestError(f"the method {method[:80]!r} is unknown; use pca or mean")
    if not positive or len(positive) != len(negative):
        raise RequestError(f"there are {len(positive)} positive and {len(negative)} negative prompts; give pairs")
    # The differences can be larger than memory, so they wait in a file on the output's disk.
    with opened(model, settings) as loaded, replacing(Path(out)) as partial:
        check_output(Path(out), runtime_of(loaded).paths)
        inputs = _layer_inputs(loaded)
        pairs = [_padded(loaded, pair) for pair in zip(positive, negative)]
        with tempfile.TemporaryFile(dir=partial.parent) as file:
            report = progress or (lambda done, total: None)
            total = len(pairs) + len(inputs)
            for done, (one, other) in enumerate(pairs, 1):
                file.write((_states(loaded, inputs, one) - _states(loaded, inputs, other)).data)
                report(done, total)
            file.flush()
            differences = np.memmap(file, np.float32, "r").reshape(-1, len(inputs), inputs[0].width)
            tensors = {}
            for layer in range(1, len(inputs) + 1):
                direction = _direction(np.array(differences[:, layer - 1]), method)
                tensors[f"direction.{layer}"] = LazyTensor(direction.shape, direction.view)
                report(len(pairs) + layer, total)
            del differences  # Windows cannot remove a file that is mapped
        stated = {"model_hint": runtime_of(loaded).architecture, "layer_count": np.int32(len(tensors))}
        metadata = {f"{CONTROL_VECTOR}.{key}": value for key, value in stated.items()}
        write_file(partial, {"general.architecture": CONTROL_VECTOR, **metadata}, tensors)


def _layer_inputs(model: Model) -> list[Value]:
    """As in llama.cpp, the direction that is added after a layer comes from what that layer is given."""
    stack, *others = runtime_of(model).unfused.stacks
    if others or len(stack.between) < 3:
        raise UnsupportedError("a control vector is made for one stack of two or more layers, which this model is not")
    return stack.between[1:-1]


def _padded(model: Model, pair: tuple[str, str]) -> list[list[int]]:
    """As in llama.cpp, spaces make the shorter prompt as long as the other."""
    both = [model.tokenize(text, add_special=True, parse_special=True) for text in pair]
    space = model.tokenize(" ")[-1:] or [model.tokenizer.eos or 0]
    return [ids + space * (max(map(len, both)) - len(ids)) for ids in both]


def _states(model: Model, values: list[Value], tokens: list[int]) -> Floats:
    """[token, layer, column]"""
    return np.concatenate([np.stack(rows, 1) for rows in runtime_of(model).activations(values, tokens)])


def _direction(differences: Floats, method: Method) -> Floats:
    """Their mean, or the axis along which they are longest, on the side of the mean. Its length is 1."""
    direction = _unit(differences.sum(0))
    for _ in range(_MOST_ITERATIONS if method == "pca" else 0):
        before = direction
        direction = _unit(differences @ direction @ differences)
        if np.linalg.norm(direction - before) < _SETTLED:
            break
    return direction


def _unit(vector: Floats) -> Floats:
    if not 0 < (length := np.linalg.norm(vector.astype(float))) < np.inf:
        raise RequestError("the prompts show no direction; the two of each pair must differ")
    return (vector / length).astype(np.float32)
