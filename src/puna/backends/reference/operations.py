"""The operations that keep no state, in NumPy."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.backends import Memory
from puna.gguf import Tensor
from puna.graph import ops
from puna.graph.layout import Region
from puna.graph.step import NONE, Step
from puna.graph.value import Columns, Constant, Elementwise, Op, RowKind, evaluate

Array = NDArray[Any]

FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "exp": np.exp,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[float]),
}


@dataclass
class Scene:
    """What an operation sees besides its inputs."""

    step: Step
    memory: Memory
    width: int  # of its result
    rows: RowKind

    @property
    def tokens(self) -> Array:
        return self.step.tokens[: self.step.token_count[0]]

    @property
    def outputs(self) -> Array:
        return self.step.outputs[: self.step.output_count[0]]

    def rows_of(self, run: Any) -> range:
        return range(run["first"], run["first"] + run["length"])

    def cached(self, region: Region, run: int, page: int) -> dict[str, Array]:
        return region.view(self.memory.pages[region.cache][self.step.pages[region.cache][run, page]])

    def recurrent(self, offset: int, *shape: int) -> Iterator[tuple[int, Array]]:
        """Each row in turn, with the state that the caller is to update in place."""
        part = slice(offset, offset + math.prod(shape))
        for run in self.step.runs[: self.step.run_count[0]]:
            state = np.zeros(shape) if run["slot"] == NONE else self.memory.slots[run["slot"], part].astype(float)
            for row in self.rows_of(run):
                yield row, state.reshape(shape)
                if (save := self.tokens["save"][row]) != NONE:
                    self.memory.slots[save, part] = state.ravel()


def softmax(x: Array) -> Array:
    powers: Array = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _decode(tensor: Tensor, rows: Any = slice(None)) -> Array:
    stored = tensor.data.reshape(*tensor.shape[:-1] or (1,), -1)
    return tensor.format.decode(stored[rows])


@singledispatch
def compute(op: Op, scene: Scene, *inputs: Any) -> Array:
    raise NotImplementedError(type(op).__name__)


@compute.register
def _constant(op: Constant, scene: Scene) -> Array:
    return op.row[None]


@compute.register
def _map(op: Elementwise, scene: Scene, *inputs: Array) -> Array:
    return np.asarray(evaluate(op.formula, inputs, FUNCTIONS))


@compute.register
def _columns(op: Columns, scene: Scene, x: Array) -> Array:
    return x[:, op.indices]


@compute.register
def _embed(op: ops.Embed, scene: Scene) -> Array:
    return _decode(op.table, np.minimum(scene.tokens[op.field], math.prod(op.table.shape[:-1]) - 1))


@compute.register
def _matmul(op: ops.MatMul, scene: Scene, x: Array) -> Array:
    return x @ _decode(op.weight).T


@compute.register
def _expert_matmul(op: ops.ExpertMatMul, scene: Scene, x: Array, choices: Array) -> Array:
    depth = op.weight.shape[-1]
    parts = x.reshape(len(x), x.shape[1] // depth, depth, 1)
    return np.matmul(_decode(op.weight)[choices.astype(int)], parts).reshape(len(x), scene.width)


@compute.register
def _norm(op: ops.Norm, scene: Scene, x: Array) -> Array:
    groups = x.reshape(-1, op.group)
    if op.centred:
        groups = groups - groups.mean(1, keepdims=True)
    return np.reshape(groups / np.sqrt(np.square(groups).mean(1, keepdims=True) + op.epsilon), x.shape)


@compute.register
def _join(op: ops.Concat, scene: Scene, *parts: Array) -> Array:
    return np.hstack(parts)


@compute.register
def _softmax(op: ops.Softmax, scene: Scene, x: Array) -> Array:
    return softmax(x)


@compute.register
def _top_k(op: ops.TopK, scene: Scene, x: Array) -> Array:
    return np.argsort(-x, axis=1, kind="stable")[:, : scene.width]


@compute.register
def _take(op: ops.Gather, scene: Scene, x: Array, numbers: Array) -> Array:
    width = scene.width // numbers.shape[1]
    parts = x.reshape(len(x), x.shape[1] // width, width)
    return np.take_along_axis(parts, numbers.astype(int)[..., None], axis=1).reshape(len(numbers), scene.width)


@compute.register
def _mix(op: ops.WeightedSum, scene: Scene, parts: Array, weights: Array) -> Array:
    return np.asarray((parts.reshape(len(parts), weights.shape[1], scene.width) * weights[..., None]).sum(1))


@compute.register
def _angles(op: ops.RopeAngles, scene: Scene) -> Array:
    tokens = scene.tokens[:, None]
    offsets = 0 if op.axes is None else np.choose(op.axes, [0, tokens["mrope_height"], tokens["mrope_width"]])
    angles = ((tokens["position"] + offsets).astype(np.float32) * op.frequencies).astype(float)
    return np.hstack([np.cos(angles), np.sin(angles)]) * op.magnitude


@compute.register
def _by_position(op: ops.PositionLookup, scene: Scene) -> Array:
    return op.table.take((scene.tokens["position"][:, None] + op.offset) // op.period, mode="clip")


@compute.register
def _rotate(op: ops.ApplyRope, scene: Scene, x: Array, angles: Array) -> Array:
    cosine, sine = np.split(angles[:, None], 2, axis=-1)
    turned = angles.shape[1]
    first, second = (np.s_[0:turned:2], np.s_[1:turned:2]) if op.interleaved else np.split(np.arange(turned), 2)
    heads = x.reshape(len(x), x.shape[1] // op.head_width, op.head_width).copy()
    a = heads[..., first]
    b = heads[..., second]
    heads[..., first] = a * cosine - b * sine
    heads[..., second] = a * sine + b * cosine
    return heads.reshape(x.shape)


@compute.register
def _select(op: ops.SelectOutputs, scene: Scene, x: Array) -> Array:
    return x[scene.outputs["token"]]


@compute.register
def _input_embeddings(op: ops.InputEmbeddings, scene: Scene, others: Array | float = 0) -> Array:
    rows = scene.step.input_embeddings[: len(scene.tokens), op.first : op.first + scene.width]
    return np.where(scene.tokens["has_embeddings"][:, None], rows, others)


@compute.register
def _given(op: ops.GraphInput, scene: Scene) -> Array:
    count = len(scene.outputs if scene.rows is RowKind.OUTPUTS else scene.tokens)
    rows: Array = getattr(scene.step, op.array)
    return rows[:count, op.column : op.column + scene.width]


@compute.register
def _keep(op: ops.GraphOutput, scene: Scene, x: Array) -> Array:
    scene.step.states[: len(x), op.column : op.column + x.shape[1]] = x
    return x[:, :0]
