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
from puna.graph.kv_encoding import hadamard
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
class OpContext:
    """What an operation needs besides its inputs."""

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
            state = np.zeros(shape) if run["slot"] == NONE else self.memory.state_slots[run["slot"], part].astype(float)
            for row in self.rows_of(run):
                yield row, state.reshape(shape)
                if (save := self.tokens["save"][row]) != NONE:
                    self.memory.state_slots[save, part] = state.ravel()


def softmax(x: Array) -> Array:
    powers: Array = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _decode(tensor: Tensor, rows: Any = slice(None)) -> Array:
    stored = tensor.data.reshape(*tensor.shape[:-1] or (1,), -1)
    return tensor.format.decode(stored[rows])


@singledispatch
def compute(op: Op, context: OpContext, *inputs: Any) -> Array:
    raise NotImplementedError(type(op).__name__)


@compute.register
def _constant(op: Constant, context: OpContext) -> Array:
    return op.row[None]


@compute.register
def _elementwise(op: Elementwise, context: OpContext, *inputs: Array) -> Array:
    return np.asarray(evaluate(op.formula, inputs, FUNCTIONS))


@compute.register
def _columns(op: Columns, context: OpContext, x: Array) -> Array:
    return x[:, op.indices]


@compute.register
def _embed(op: ops.Embed, context: OpContext) -> Array:
    return _decode(op.table, np.minimum(context.tokens[op.field], math.prod(op.table.shape[:-1]) - 1))


@compute.register
def _matmul(op: ops.MatMul, context: OpContext, x: Array) -> Array:
    return x @ _decode(op.weight).T


@compute.register
def _expert_matmul(op: ops.ExpertMatMul, context: OpContext, x: Array, choices: Array) -> Array:
    depth = op.weight.shape[-1]
    parts = x.reshape(len(x), x.shape[1] // depth, depth, 1)
    return np.matmul(_decode(op.weight)[choices.astype(int)], parts).reshape(len(x), context.width)


@compute.register
def _norm(op: ops.Norm, context: OpContext, x: Array) -> Array:
    groups = x.reshape(-1, op.group)
    if op.centred:
        groups = groups - groups.mean(1, keepdims=True)
    return np.reshape(groups / np.sqrt(np.square(groups).mean(1, keepdims=True) + op.epsilon), x.shape)


@compute.register
def _hadamard(op: ops.Hadamard, context: OpContext, x: Array) -> Array:
    return hadamard(x, op.size)


@compute.register
def _concat(op: ops.Concat, context: OpContext, *parts: Array) -> Array:
    return np.hstack(parts)


@compute.register
def _softmax(op: ops.Softmax, context: OpContext, x: Array) -> Array:
    return softmax(x)


@compute.register
def _top_k(op: ops.TopK, context: OpContext, x: Array) -> Array:
    return np.argsort(-x, axis=1, kind="stable")[:, : context.width]


@compute.register
def _gather(op: ops.Gather, context: OpContext, x: Array, numbers: Array) -> Array:
    width = context.width // numbers.shape[1]
    parts = x.reshape(len(x), x.shape[1] // width, width)
    return np.take_along_axis(parts, numbers.astype(int)[..., None], axis=1).reshape(len(numbers), context.width)


@compute.register
def _weighted_sum(op: ops.WeightedSum, context: OpContext, parts: Array, weights: Array) -> Array:
    return np.asarray((parts.reshape(len(parts), weights.shape[1], context.width) * weights[..., None]).sum(1))


@compute.register
def _rope_angles(op: ops.RopeAngles, context: OpContext) -> Array:
    tokens = context.tokens[:, None]
    offsets = 0 if op.axes is None else np.choose(op.axes, [0, tokens["mrope_height"], tokens["mrope_width"]])
    angles = ((tokens["position"] + offsets).astype(np.float32) * op.frequencies).astype(float)
    return np.hstack([np.cos(angles), np.sin(angles)]) * op.magnitude


@compute.register
def _position_lookup(op: ops.PositionLookup, context: OpContext) -> Array:
    return op.table.take((context.tokens["position"][:, None] + op.offset) // op.period, mode="clip")


@compute.register
def _apply_rope(op: ops.ApplyRope, context: OpContext, x: Array, angles: Array) -> Array:
    cosine, sine = np.split(angles[:, None], 2, axis=-1)
    turned = angles.shape[1]
    first, second = (np.s_[0:turned:2], np.s_[1:turned:2]) if op.interleaved else np.split(np.arange(turned), 2)
    heads = x.reshape(len(x), x.shape[1] // op.head_width, op.head_width).copy()
    a = heads[..., first].copy()  # a slice would be a view, which the first store changes
    b = heads[..., second]
    heads[..., first] = a * cosine - b * sine
    heads[..., second] = a * sine + b * cosine
    return heads.reshape(x.shape)


@compute.register
def _select_outputs(op: ops.SelectOutputs, context: OpContext, x: Array) -> Array:
    return x[context.outputs["token"]]


@compute.register
def _input_embeddings(op: ops.InputEmbeddings, context: OpContext, others: Array | float = 0) -> Array:
    rows = context.step.input_embeddings[: len(context.tokens), op.first : op.first + context.width]
    return np.where(context.tokens["has_embeddings"][:, None], rows, others)


@compute.register
def _graph_input(op: ops.GraphInput, context: OpContext) -> Array:
    count = len(context.outputs if context.rows is RowKind.OUTPUTS else context.tokens)
    rows: Array = getattr(context.step, op.array)
    return rows[:count, op.column : op.column + context.width]


@compute.register
def _graph_output(op: ops.GraphOutput, context: OpContext, x: Array) -> Array:
    context.step.states[: len(x), op.column : op.column + x.shape[1]] = x
    return x[:, :0]
