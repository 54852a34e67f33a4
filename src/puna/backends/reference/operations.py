"""Every operation but sampling, in NumPy."""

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
from puna.graph.layout import KV_GROUP, PAGE, Region
from puna.graph.step import NONE, Step
from puna.graph.value import Columns, Constant, Map, Op, evaluate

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
def _map(op: Map, scene: Scene, *inputs: Array) -> Array:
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
def _join(op: ops.Join, scene: Scene, *parts: Array) -> Array:
    return np.hstack(parts)


@compute.register
def _softmax(op: ops.Softmax, scene: Scene, x: Array) -> Array:
    return softmax(x)


@compute.register
def _top_k(op: ops.TopK, scene: Scene, x: Array) -> Array:
    return np.argsort(-x, axis=1, kind="stable")[:, : scene.width]


@compute.register
def _take(op: ops.Take, scene: Scene, x: Array, columns: Array) -> Array:
    return np.take_along_axis(x, columns.astype(int), axis=1)


@compute.register
def _mix(op: ops.Mix, scene: Scene, parts: Array, weights: Array) -> Array:
    return np.asarray((parts.reshape(*weights.shape, scene.width) * weights[..., None]).sum(1))


@compute.register
def _angles(op: ops.Angles, scene: Scene) -> Array:
    angles = (scene.tokens["position"].astype(np.float32)[:, None] * op.frequencies).astype(float)
    return np.hstack([np.cos(angles), np.sin(angles)]) * op.magnitude


@compute.register
def _rotate(op: ops.Rotate, scene: Scene, x: Array, angles: Array) -> Array:
    cosine, sine = np.split(angles[:, None], 2, axis=-1)
    turned = angles.shape[1]
    first, second = (np.s_[0:turned:2], np.s_[1:turned:2]) if op.neighbours else np.split(np.arange(turned), 2)
    heads = x.reshape(len(x), x.shape[1] // op.head_width, op.head_width).copy()
    a, b = heads[..., first], heads[..., second]
    heads[..., first], heads[..., second] = a * cosine - b * sine, a * sine + b * cosine
    return heads.reshape(x.shape)


def _write(planes: dict[str, Array], name: str, at: int, x: Array, bits: int) -> None:
    largest = np.finfo(np.float16).max
    x = x.clip(-largest, largest)
    if bits == 16:
        planes[name][at] = x
        return
    groups = x.reshape(len(x), -1, KV_GROUP)
    extreme = np.where(groups.max(-1) >= -groups.min(-1), groups.max(-1), groups.min(-1))
    scales = (extreme / np.float32(-(2 ** (bits - 1)))).astype(np.float16)
    inverse = np.divide(1, scales, out=np.zeros(scales.shape, np.float32), where=scales != 0, dtype=np.float32)
    codes = np.rint(groups * inverse[..., None]).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).astype(int)
    if bits == 4:
        codes = codes[..., : KV_GROUP // 2] + 8 | codes[..., KV_GROUP // 2 :] + 8 << 4
    planes[name][at], planes[f"{name} scales"][at] = codes.reshape(len(x), -1).astype(np.uint8), scales


def _read(planes: dict[str, Array], name: str, bits: int) -> Array:
    if bits == 16:
        return planes[name].astype(np.float32)
    scales = planes[f"{name} scales"].astype(np.float32)
    stored = planes[name].reshape(*scales.shape, -1)
    codes = stored.astype(np.int8) if bits == 8 else np.concatenate([stored & 15, stored >> 4], -1).astype(np.int8) - 8
    with np.errstate(invalid="ignore"):  # the unused end of a page may hold anything
        return np.reshape(codes * scales[..., None], (*scales.shape[:2], -1))


@compute.register
def _store(op: ops.Store, scene: Scene, keys: Array, values: Array) -> Array:
    for token, key, value in zip(scene.tokens, keys, values):
        planes = scene.cached(op.region, token["run"], token["index"] // PAGE)
        for name, x in (("keys", key), ("values", value)):
            _write(planes, name, token["index"] % PAGE, x.reshape(op.region.heads, -1), op.region.head.bits)
    return keys[:, :0]


def _visible(visibility: ops.Visibility, scene: Scene, token: Any) -> Array:
    run = scene.step.runs[token["run"]]
    last = scene.tokens[scene.rows_of(run)[-1]]
    ends = {"earlier": token["index"] + 1, "all": last["index"] + 1, "source": run["source_length"]}
    indices = np.arange(ends[visibility.keys])
    return indices[abs(indices - token["index"]) < (visibility.window or math.inf)]


@compute.register
def _attention(op: ops.Attention, scene: Scene, queries: Array, *stored: Array) -> Array:
    region, result = op.region, np.zeros((len(queries), scene.width))
    for row, token in enumerate(scene.tokens):
        indices = _visible(op.visibility, scene, token)
        pages = [scene.cached(region, token["run"], page) for page in np.unique(indices // PAGE)]
        keys, values = (
            np.concatenate([_read(page, name, region.head.bits) for page in pages])[indices - indices[0] // PAGE * PAGE]
            for name in ("keys", "values")
        )
        scores = np.einsum("hgd,thd->hgt", queries[row].reshape(region.heads, -1, keys.shape[-1]), keys) * op.scale
        if op.softcap:
            scores = np.tanh(scores / op.softcap) * op.softcap
        if op.relative_bias is not None:
            reach = op.relative_bias.shape[1] // 2
            scores += op.relative_bias[:, (indices - token["index"]).clip(-reach, reach) + reach].reshape(scores.shape)
        result[row] = np.einsum("hgt,thd->hgd", softmax(scores), values).ravel()
    return result


@compute.register
def _convolve(op: ops.Convolve, scene: Scene, x: Array) -> Array:
    result = np.zeros(x.shape)
    for row, earlier in scene.recurrent(op.slot_offset, len(op.taps) - 1, scene.width):
        window = np.vstack([earlier, x[row]])
        result[row], earlier[:] = (window * op.taps).sum(0), window[1:]
    return result


@compute.register
def _recur(op: ops.Recur, scene: Scene, q: Array, k: Array, v: Array, decays: Array, strengths: Array) -> Array:
    heads, result = decays.shape[1], np.zeros(v.shape)
    for row, state in scene.recurrent(op.slot_offset, heads, op.key_width, scene.width // heads):
        query, key = (x[row].reshape(-1, 1, op.key_width).repeat(heads * op.key_width // x.shape[1], 0) for x in (q, k))
        state *= decays[row].reshape(-1, 1, 1)
        news = v[row].reshape(heads, 1, -1) - (key @ state if op.delta else 0)
        state += key.mT @ (news * strengths[row].reshape(-1, 1, 1))
        result[row] = (query @ state).ravel()
    return result


@compute.register
def _select(op: ops.Select, scene: Scene, x: Array) -> Array:
    return x[scene.outputs["token"]]
