"""Operations with a state of fixed size, in NumPy."""

import numpy as np

from puna.backends.reference.operations import Array, Scene, compute
from puna.graph.recurrent import Convolve, Recur


@compute.register
def _convolve(op: Convolve, scene: Scene, x: Array) -> Array:
    result = np.zeros(x.shape)
    for row, earlier in scene.recurrent(op.slot_offset, len(op.taps) - 1, scene.width):
        window = np.vstack([earlier, x[row]])
        result[row], earlier[:] = (window * op.taps).sum(0), window[1:]
    return result


@compute.register
def _recur(op: Recur, scene: Scene, q: Array, k: Array, v: Array, decays: Array, strengths: Array) -> Array:
    heads, result = decays.shape[1], np.zeros(v.shape)
    for row, state in scene.recurrent(op.slot_offset, heads, op.key_width, scene.width // heads):
        query, key = (x[row].reshape(-1, 1, op.key_width).repeat(heads * op.key_width // x.shape[1], 0) for x in (q, k))
        state *= decays[row].reshape(-1, 1, 1)
        news = v[row].reshape(heads, 1, -1) - (key @ state if op.delta else 0)
        state += key.mT @ (news * strengths[row].reshape(-1, 1, 1))
        result[row] = (query @ state).ravel()
    return result
